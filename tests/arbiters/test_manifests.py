"""A real API server accepts the manifests, and enforces their roles and placement."""

import shutil
from pathlib import Path

import pytest

from pserver.shard.arbiters import ArbiterError
from tests.support import wait_until

from .services import kustomize

DEPLOY = Path(__file__).parents[2] / "deploy"
KUSTOMIZATIONS = ["kubernetes", "kubernetes-standbys"]


def render(folder, tmp_path):
    # All of deploy/ is copied, since an overlay names its base by a relative path.
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("token"))
    (copy / "kubernetes" / "token").write_text("0123456789abcdef" * 4 + "\n")
    return kustomize(copy / folder)


@pytest.mark.parametrize("folder", KUSTOMIZATIONS)
def test_the_manifests_pass_strict_validation(api_server, folder, tmp_path):
    manifests = render(folder, tmp_path)
    applied = api_server.apply(manifests, api_server.new_namespace())
    assert len(applied) == manifests.count("\nkind: ") > 0


def test_a_misspelt_field_is_refused(api_server, tmp_path):
    manifests = render("kubernetes", tmp_path).replace("  serviceName:", "  serviceNam:")
    with pytest.raises(RuntimeError, match=r"unknown field.*serviceNam"):
        api_server.apply(manifests, api_server.new_namespace())


@pytest.fixture(scope="module")
def with_standbys(tmp_path_factory):
    return render("kubernetes-standbys", tmp_path_factory.mktemp("standbys"))


@pytest.fixture
def namespace(api_server, with_standbys):
    namespace = api_server.new_namespace()
    api_server.apply(with_standbys, namespace)
    return namespace


def test_standbys_can_be_added_to_shards_that_exist(api_server, with_standbys, tmp_path):
    namespace = api_server.new_namespace()
    api_server.apply(render("kubernetes", tmp_path), namespace)
    api_server.kubectl("delete", "job", "pserver-trainer", f"--namespace={namespace}", "--cascade=background")
    api_server.apply(with_standbys, namespace)


def test_the_shards_account_may_use_its_lease_and_nothing_else(
    api_server, namespace, with_standbys, open_with
):
    (account,) = {
        api_server.get("statefulset", name, namespace)["spec"]["template"]["spec"]["serviceAccountName"]
        for name in ("pserver-shard", "pserver-shard-b")
    }
    wait_until(lambda: api_server.allows(account, "get", "pserver-arbiter", namespace))
    variables = api_server.environment(account, namespace)
    arbiter = open_with("kubernetes:pserver-arbiter", variables)
    assert arbiter.swap(arbiter.read()[0], "a")
    api_server.apply(with_standbys, namespace)
    assert arbiter.read()[1] == "a"
    for other in ("another", "default/pserver-arbiter"):
        with pytest.raises(ArbiterError, match="403"):
            open_with(f"kubernetes:{other}", variables).read()

    def rights(name):
        user = f"--as=system:serviceaccount:{namespace}:{name}"
        lines = api_server.kubectl("auth", "can-i", "--list", user, f"--namespace={namespace}").splitlines()
        return {" ".join(line.split()) for line in lines}

    # The trainers have the default account, with the few rights that Kubernetes gives to every account.
    assert rights(account) - rights("default") == {
        "leases.coordination.k8s.io [] [pserver-arbiter] [get update]"
    }
    assert not api_server.allows("default", "get", "pserver-arbiter", namespace)


def test_the_scheduler_keeps_a_shards_copies_apart_but_not_different_shards(api_server, namespace):
    def add_node(name):
        room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        api_server.apply(
            [{"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}}]
        )
        api_server.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")

    def add_pod(shards, index):
        """As the StatefulSet's controller would, but with no claim to wait for."""
        pod = api_server.get("statefulset", shards, namespace)["spec"]["template"]
        pod["metadata"]["name"] = f"{shards}-{index}"
        pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = str(index)
        pod["spec"]["volumes"].append({"name": "volume", "emptyDir": {}})
        api_server.apply([pod | {"apiVersion": "v1", "kind": "Pod"}], namespace)
        return lambda: api_server.get("pod", f"{shards}-{index}", namespace)

    def node_of(pod):
        return wait_until(lambda: pod()["spec"].get("nodeName"))

    with api_server.scheduler():
        add_node("one")
        assert node_of(add_pod("pserver-shard", 0)) == node_of(add_pod("pserver-shard-b", 1)) == "one"
        others = [add_pod("pserver-shard-b", 0), add_pod("pserver-shard", 1)]
        for pod in others:
            wait_until(lambda pod=pod: "anti-affinity" in str(pod()["status"].get("conditions")))
        add_node("two")
        assert [node_of(pod) for pod in others] == ["two", "two"]
