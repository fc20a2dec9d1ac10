"""deploy/compose.standbys.yaml. The faults are done to one shard, whose copies and etcd the tests share."""

import contextlib
import json
import subprocess

import pytest

from .compose_project import SECOND_COPIES, SHARDS, TRAINERS
from .images import run
from .pacing import wait_until
from .training import assert_same_bits_without_restarts, start_training

COPIES = ["shard-0", "shard-0-b"]


@pytest.fixture(scope="module")
def with_etcd(built):
    built.down()
    built.with_standbys = True
    built.build_etcd()
    yield built
    built.down()


def print_logs(project, services):
    for service in filter(project.container, services):
        print(f"--- {service}\n{project.logs(service)[-3000:]}")


@pytest.fixture
def project(with_etcd):
    """One shard with no tables."""
    with_etcd.configure(shards=1)
    try:
        if not all(map(with_etcd.container, COPIES)):
            with_etcd.compose("up", "--detach", "--no-build", "etcd", *COPIES)
        with_etcd.clear()
        yield with_etcd
    finally:
        print_logs(with_etcd, COPIES + TRAINERS)
        with_etcd.discard(*TRAINERS)


def status(project, asker):
    """`pserver status`, as seen from this service's container."""
    command = ["pserver", "status", "--json", f"--addresses={project.env['ADDRESSES']}"]
    return json.loads(run("docker", "exec", project.container(asker), *command, check=False))


def copies(project, asker="trainer-0"):
    found = [copy for shard in status(project, asker)["shards"] for copy in shard["copies"]]
    return {copy["address"].removesuffix(":7100"): copy for copy in found}


def in_step(project, asker="trainer-0"):
    """Wait until all copies are in step, and return how they stand."""

    def look():
        found = copies(project, asker)
        return all(copy["in_step"] for copy in found.values()) and found

    return wait_until(look, "the copies to be in step")


def roles(project):
    """The primary, the standby and their epoch, once they are in step."""
    found = in_step(project)
    primary, standby = sorted(found, key=lambda name: found[name]["role"] != "primary")
    assert (found[primary]["role"], found[standby]["role"]) == ("primary", "standby")
    return primary, standby, found[primary]["epoch"]


def test_every_standby_gets_in_step_and_the_trainers_list_both_copies(with_etcd):
    project = with_etcd
    project.configure()
    try:
        project.compose("up", "--detach", "--no-build", "etcd", *SHARDS, *SECOND_COPIES, overlay=None)
        project.compose("up", "--no-start", "--no-build", "--no-deps", "trainer-0", overlay=None)
        assert sorted(in_step(project, "shard-0")) == sorted(SHARDS + SECOND_COPIES)
        assert (
            f"PSERVER_ADDRESSES={project.env['ADDRESSES']}" in project.inspect("trainer-0")["Config"]["Env"]
        )
        networks = [project.inspect(name)["NetworkSettings"]["Networks"] for name in ("etcd", "trainer-0")]
        assert not networks[0].keys() & networks[1].keys()
    finally:
        print_logs(project, SHARDS + SECOND_COPIES)
        project.down()
        project.with_standbys = True


def test_training_goes_on_when_a_primary_is_removed_with_its_volume(project):
    start_training(project, shards=1)
    # The second time, the copy that takes over has only what it was sent after it came back empty.
    for _ in range(2):
        primary, standby, epoch = roles(project)
        project.pace.run_a_stage()
        project.discard(primary)
        run("docker", "volume", "rm", f"{project.name}_{primary}")
        project.pace.run_a_stage()
        found = copies(project)
        assert (found[primary]["role"], found[standby]["role"]) == (None, "primary")
        assert found[standby]["epoch"] > epoch
        project.start(primary)
    assert roles(project)[:2] == (standby, primary)
    assert_same_bits_without_restarts(project)


@contextlib.contextmanager
def stubborn_client(project, copy):
    """Gives a function that has the client read or write, and returns what came of it."""
    command = ["docker", "exec", "--interactive", project.container("trainer-0")]
    command += ["python", "/tests/stubborn_client.py", f"{copy}:7100"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:

        def ask(action):
            print(action, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        yield ask


def test_a_primary_that_only_clients_reach_serves_nothing_and_returns_as_the_standby(project):
    start_training(project, shards=1)
    project.pace.run_a_stage()
    primary, standby, epoch = roles(project)
    with contextlib.ExitStack() as cut:
        ask = cut.enter_context(stubborn_client(project, primary))
        assert ask("read") == "served"
        # The standby cannot take over yet, so a step that finished now would be the cut-off primary's doing.
        with project.paused("etcd"):
            cut.enter_context(project.parted(primary, [standby, "etcd"]))
            stuck = project.pace.step
            project.pace.allow_a_stage()
            assert "its standby at" in ask("write")
            assert project.pace.step <= stuck + 1
        project.pace.run_a_stage()
        found = copies(project)
        assert found[primary]["role"] == found[standby]["role"] == "primary"
        assert found[primary]["epoch"] == epoch < found[standby]["epoch"]
        assert "does not answer, and arbiter" in found[primary]["problem"]
        assert "its standby at" in ask("read")
    assert roles(project)[:2] == (standby, primary)
    assert [table["name"] for table in status(project, "trainer-0")["tables"]] == ["items", "users"]
    # The end of the run comes from the copy that was cut off, so what it did alone must have been undone.
    project.discard(standby)
    assert_same_bits_without_restarts(project)
