"""The rendered manifests: against the API's schemas, against each other, and run as plain processes."""

import base64
import contextlib
import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from kubernetes_validate.utils import ValidationError, latest_version

from tests.support import free_address

from .images import ROOT, run
from .one_process import last_line
from .pacing import PATIENCE

OLDEST, OLDEST_WITH_STANDBYS = "1.28", "1.31"
TOKEN = "0123456789abcdef" * 4


def render(folder, **options):
    return run(os.environ.get("KUSTOMIZE", "kustomize"), "build", folder, **options)


def fresh_copy(folder):
    ignore = shutil.ignore_patterns("token")
    return shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=ignore)


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    folder = fresh_copy(tmp_path_factory.mktemp("manifests"))
    (folder / "kubernetes" / "token").write_text(TOKEN + "\n")
    return folder


@pytest.fixture(scope="module")
def objects(deploy):
    return list(yaml.safe_load_all(render(deploy / "kubernetes")))


@pytest.fixture(scope="module")
def with_standbys(deploy):
    return list(yaml.safe_load_all(render(deploy / "kubernetes-standbys")))


def find(objects, kind, name=None):
    (found,) = [each for each in objects if each["kind"] == kind and name in (None, each["metadata"]["name"])]
    return found


def pod_of(objects, kind):
    return find(objects, kind)["spec"]["template"]


def container_of(objects, kind):
    (container,) = pod_of(objects, kind)["spec"]["containers"]
    return container


def environment(objects, kind, index=0):
    """The variables that the pod with this index would get."""
    fields = {
        "StatefulSet": "metadata.labels['apps.kubernetes.io/pod-index']",
        "Job": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    }
    container, values = container_of(objects, kind), {}
    for source in container["envFrom"]:
        values |= find(objects, "ConfigMap", source["configMapRef"]["name"])["data"]
    for entry in container["env"]:
        assert "value" in entry or entry["valueFrom"]["fieldRef"]["fieldPath"] == fields[kind]
        value = entry.get("value", str(index))
        values[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda reference: values[reference[1]], value)
    return values


@pytest.mark.parametrize("version", [OLDEST, latest_version()])
def test_every_object_fits_the_strict_schema(objects, version):
    kinds = {"ConfigMap", "Job", "PodDisruptionBudget", "Secret", "Service", "StatefulSet"}
    assert {each["kind"] for each in objects} == kinds
    for each in objects:
        assert version.startswith(kubernetes_validate.validate(each, version, strict=True))


def test_the_schema_notices_a_misspelt_field(objects):
    broken = copy.deepcopy(objects)
    container_of(broken, "StatefulSet")["livenessProbe"]["grpc"]["servce"] = "liveness"
    with pytest.raises(ValidationError, match="servce"):
        kubernetes_validate.validate(find(broken, "StatefulSet"), OLDEST, strict=True)


def test_there_is_no_default_token(tmp_path):
    assert "token: no such file" in render(fresh_copy(tmp_path) / "kubernetes", check=False)


def test_selectors_pick_the_shards_and_not_the_trainers(objects):
    selectors = [find(objects, "Service")["spec"]["selector"]] + [
        find(objects, kind)["spec"]["selector"]["matchLabels"]
        for kind in ("StatefulSet", "PodDisruptionBudget")
    ]
    for selector in selectors:
        assert selector.items() <= pod_of(objects, "StatefulSet")["metadata"]["labels"].items()
        assert not selector.items() <= pod_of(objects, "Job")["metadata"]["labels"].items()


def test_names_counts_and_ports_agree(objects):
    shards, service, job = (find(objects, kind) for kind in ("StatefulSet", "Service", "Job"))
    shard, trainer = environment(objects, "StatefulSet"), environment(objects, "Job")
    port, domain = int(shard["PSERVER_LISTEN"].rpartition(":")[2]), service["metadata"]["name"]
    assert (service["spec"]["clusterIP"], shards["spec"]["serviceName"]) == ("None", domain)
    assert shards["spec"]["replicas"] == int(shard["PSERVER_SHARDS"])
    assert trainer["PSERVER_ADDRESSES"].split(",") == [
        f"{shards['metadata']['name']}-{i}.{domain}:{port}" for i in range(shards["spec"]["replicas"])
    ]
    assert job["spec"]["completionMode"] == "Indexed"
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(trainer["WORLD_SIZE"])
    container = container_of(objects, "StatefulSet")
    assert {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "liveness", "readiness")} == {
        port
    }


@pytest.mark.parametrize("version", [OLDEST_WITH_STANDBYS, latest_version()])
def test_the_standbys_overlay_fits_the_strict_schema(with_standbys, version):
    for each in with_standbys:
        assert version.startswith(kubernetes_validate.validate(each, version, strict=True))


def sides(objects):
    """The objects as the first copies see them, and as the second do: with one StatefulSet, and its Service."""
    for name in ("pserver-shard", "pserver-shard-b"):
        shards = find(objects, "StatefulSet", name)
        others = [each for each in objects if each["kind"] not in ("StatefulSet", "Service")]
        yield [shards, find(objects, "Service", shards["spec"]["serviceName"]), *others]


def selects(selector, pod):
    labels, expressions = pod["metadata"]["labels"], selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    return selector["matchLabels"].items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def test_the_copies_and_the_trainers_agree_on_names(with_standbys):
    first, second = sides(with_standbys)
    addresses = environment(with_standbys, "Job")["PSERVER_ADDRESSES"].split(",")
    for side in (first, second):
        shards, service = find(side, "StatefulSet"), find(side, "Service")
        assert shards["spec"]["replicas"] == len(addresses)
        assert service["spec"] | {"selector": {}} == find(first, "Service")["spec"] | {"selector": {}}
        assert service["spec"]["publishNotReadyAddresses"]
        for i in range(len(addresses)):
            name = f"{shards['metadata']['name']}-{i}.{service['metadata']['name']}:7100"
            assert environment(side, "StatefulSet", i)["PSERVER_ADVERTISE"] == name
    for i, address in enumerate(addresses):
        a, b = (environment(side, "StatefulSet", i) for side in (first, second))
        assert address == f"{a['PSERVER_ADVERTISE']}|{b.pop('PSERVER_ADVERTISE')}"
        assert b.pop("PSERVER_STANDBY_OF") == a.pop("PSERVER_ADVERTISE")
        assert a == b
        assert a["PSERVER_ARBITER"] == f"kubernetes:{find(with_standbys, 'Lease')['metadata']['name']}"


def test_each_set_of_copies_has_its_own_pods_and_one_budget_covers_both(with_standbys):
    first, second = sides(with_standbys)
    pods = [pod_of(first, "StatefulSet"), pod_of(second, "StatefulSet"), pod_of(with_standbys, "Job")]

    def picks(selector):
        return [selects(selector, pod) for pod in pods]

    for side, expected in [(first, [True, False, False]), (second, [False, True, False])]:
        assert picks(find(side, "StatefulSet")["spec"]["selector"]) == expected
        assert picks({"matchLabels": find(side, "Service")["spec"]["selector"]}) == expected
    assert picks(find(with_standbys, "PodDisruptionBudget")["spec"]["selector"]) == [True, True, False]
    assert [pod["spec"]["automountServiceAccountToken"] for pod in pods] == [True, True, False]


@contextlib.contextmanager
def pod_as_process(objects, kind, index, folder, **addresses):
    """Run a pod's command with its variables, and a folder for each of its mounts."""
    container, values = container_of(objects, kind), environment(objects, kind, index)
    volumes = {volume["name"]: volume for volume in pod_of(objects, kind)["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        place = folder / f"{kind}-{index}" / mount["name"]
        place.mkdir(parents=True)
        if secret := volumes.get(mount["name"], {}).get("secret"):
            for name, data in find(objects, "Secret", secret["secretName"])["data"].items():
                (place / name).write_bytes(base64.b64decode(data))
        for name, value in environment(objects, kind, index).items():
            if value.startswith(mount["mountPath"] + "/"):
                values[name] = str(place) + value.removeprefix(mount["mountPath"])
    assert all(value.startswith(str(folder)) for value in values.values() if value.startswith("/"))
    values.pop("NUMBA_CACHE_DIR", None)  # Each shard would compile the kernels anew.
    program, *arguments = (
        word.replace("/opt/pserver", str(ROOT / "deploy")) for word in container["command"]
    )
    command = [Path(sys.executable).with_name(program), *arguments]
    with subprocess.Popen(
        command, env=os.environ | values | addresses, stdout=subprocess.PIPE, text=True
    ) as pod:
        try:
            yield pod
        finally:
            pod.kill()


def test_the_pods_commands_and_variables_train_and_pass_their_probes(objects, tmp_path):
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    expected, addresses = last_line(500), []
    with contextlib.ExitStack() as stack:

        def start(kind, index, **variables):
            return stack.enter_context(pod_as_process(objects, kind, index, tmp_path, **variables))

        for i in range(3):
            shard = start("StatefulSet", i, PSERVER_LISTEN="127.0.0.1:0", PSERVER_METRICS=free_address())
            addresses.append(shard.stdout.readline().split()[-1])
        trainers = [start("Job", rank, PSERVER_ADDRESSES=",".join(addresses)) for rank in range(2)]
        for trainer in trainers:
            assert trainer.communicate(timeout=PATIENCE)[0].splitlines()[-1] == expected
        assert (tmp_path / "StatefulSet-2" / "volume" / "state").is_dir()
        with grpc.insecure_channel(addresses[0], [("grpc.enable_http_proxy", 0)]) as channel:
            for kind in ("startup", "liveness", "readiness"):
                service = container_of(objects, "StatefulSet")[f"{kind}Probe"]["grpc"].get("service", "")
                request = health_pb2.HealthCheckRequest(service=service)
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE)
                assert reply.status == reply.SERVING
