"""Each node in its own container. The tests share the shards; each has its own trainers, job and tables."""

import re
import time
from datetime import datetime

import pytest

from .compose_project import SERVING, SHARDS, TRAINERS
from .images import run
from .one_process import last_line
from .pacing import wait_until
from .training import STEPS, assert_same_bits_without_restarts, start_training

# Longer than the keepalive takes to give up on a connection, so that it has to be made anew.
PARTITION_SECONDS = 11

# Prints the example's last line for the serving tables once they are at a step, and then the follower's metrics.
_SERVED = """
import hashlib, sys, time, urllib.request, pserver
def metrics():
    return urllib.request.urlopen("http://127.0.0.1:9100/metrics").read().decode()
def is_there():
    try:
        return float(metrics().split("\\npserver_follow_step ")[1].split()[0]) >= int(sys.argv[1])
    except OSError:
        return False
deadline = time.monotonic() + 240
while not is_there():
    assert time.monotonic() < deadline, metrics()
    time.sleep(0.1)
with pserver.connect(mode="read") as client:
    rows = b"".join(client.table(name).to_dense().tobytes() for name in ("users", "items"))
print(f"finished at step {sys.argv[1]}  SHA-256 {hashlib.sha256(rows).hexdigest()}")
print(metrics())
"""


@pytest.fixture
def project(built):
    """Three shards with no tables."""
    built.configure()
    if not all(map(built.container, SHARDS)):
        built.compose("up", "--detach", "--no-build", *SHARDS)
    built.clear()
    yield built
    for service in filter(built.container, SHARDS + TRAINERS):
        print(f"--- {service}\n{built.logs(service)[-3000:]}")
    built.discard(*TRAINERS)
    built.remove_extras()


def starts(project, shard):
    return project.logs(shard).count("listening on")


def test_compose_up_trains_and_the_trainers_exit_0(built):
    built.compose("up", "--detach", "--no-build", overlay=None)
    assert built.last_lines() == [last_line(500)] * 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", built.logs("trainer-0"))]
    assert losses[-1] < losses[0] / 10
    assert len({built.address(shard) for shard in SHARDS}) == 3


def test_a_shard_is_healthy_is_not_root_and_wants_the_token(project):
    shard = project.container("shard-0")
    assert run("docker", "exec", shard, "id", "-u") == "10001"
    script = f"import pserver; pserver.connect({project.env['ADDRESSES']!r})"
    answer = run("docker", "exec", "--env=PSERVER_TOKEN_FILE=", shard, "python", "-c", script, check=False)
    assert re.search(r"shard 0 .*token", answer.splitlines()[-1])
    wait_until(lambda: project.inspect("shard-0")["State"]["Health"]["Status"] == "healthy", "its health")


def test_the_image_brings_its_kernels_compiled(project):
    find = ["docker", "exec", project.container("shard-0"), "find", "/var/cache/pserver", "-name", "*.nbc"]
    assert run(*find)
    assert not run(*find, "-newermt", project.inspect("shard-0")["Created"])


def test_the_cuda_overlay_fits_the_compose_file(built):
    merged = built.compose("config", overlay="deploy/compose.cuda.yaml")
    assert merged.count("PSERVER_DEVICE: cuda:0") >= 3
    assert merged.count("driver: nvidia") >= 3


def test_a_killed_shard_is_restarted_and_loses_nothing(project):
    start_training(project)
    project.pace.run_a_stage()
    project.crash("shard-1")
    assert_same_bits_without_restarts(project)


def test_a_shard_that_is_recreated_under_a_new_address_is_found(project):
    start_training(project)
    old = project.address("shard-1")
    project.pace.run_a_stage()
    project.discard("shard-1")
    project.occupy(old)
    project.start("shard-1")
    assert project.address("shard-1") != old
    assert_same_bits_without_restarts(project)


def test_a_killed_trainer_is_restarted_and_resumes(project):
    start_training(project)
    project.pace.run_a_stage()
    project.crash("trainer-1")
    assert project.last_lines() == [last_line(STEPS)] * 2
    first, second = map(int, re.findall(r"joined at step (\d+)", project.logs("trainer-1")))
    assert first == 0 < second < STEPS


def test_training_waits_out_a_partition(project):
    start_training(project)
    project.pace.run_a_stage()
    project.cut_off("shard-2")
    try:
        stuck = project.pace.step
        project.pace.release()
        time.sleep(PARTITION_SECONDS)
        assert project.pace.step <= stuck + 1
    finally:
        project.heal("shard-2")
    assert_same_bits_without_restarts(project)


def test_a_lasting_partition_ends_on_time_in_an_error_that_names_the_shard(project):
    timeout = 10
    start_training(project, timeout=timeout)
    project.pace.run_a_stage()
    before = time.time()
    project.cut_off("shard-2")
    try:
        project.pace.release()
        after = time.time()
        for trainer in TRAINERS:
            wait_until(lambda name=trainer: project.inspect(name)["RestartCount"], f"{trainer} to fail")
            log = run("docker", "logs", "--timestamps", project.container(trainer))
            moment, message = re.search(r"^(\S+) pserver\S+: (.*)", log, re.MULTILINE).groups()
            assert message.startswith(f"shard 2 (shard-2:7100) has not answered for {timeout} s")
            # Under twice the timeout: the deadline was not waited out a second time.
            assert before + timeout - 1 < datetime.fromisoformat(moment).timestamp() < after + 1.9 * timeout
    finally:
        project.heal("shard-2")


def test_training_goes_on_through_a_rolling_restart(project):
    start_training(project)
    before = [starts(project, shard) for shard in SHARDS]
    for shard in SHARDS:
        project.pace.run_a_stage()
        run("docker", "stop", "--time=60", project.container(shard))
        assert project.inspect(shard)["State"]["ExitCode"] == 0
        run("docker", "start", project.container(shard))
    assert_same_bits_without_restarts(project)
    assert [starts(project, shard) for shard in SHARDS] == [count + 1 for count in before]


def test_a_checkpoint_moves_from_3_shards_to_2(project):
    def discard_shards():
        project.discard(*SHARDS)
        run("docker", "volume", "rm", *(f"{project.name}_{shard}" for shard in SHARDS))

    start_training(project, steps=STEPS // 2)
    assert project.last_lines() == [last_line(STEPS // 2)] * 2
    command = ["run", "--rm", "-T", "--no-deps", "trainer-0", "pserver"]
    project.compose(*command, "save", "/checkpoints/half")
    discard_shards()
    try:
        project.configure(shards=2)
        project.start(*SHARDS[:2])
        project.compose(*command, "load", "--timeout=240", "/checkpoints/half")
        start_training(project, shards=2)
        assert_same_bits_without_restarts(project)
        assert f"joined at step {STEPS // 2}\n" in project.logs("trainer-0")
        assert not project.container("shard-2")
    finally:
        discard_shards()


def test_a_follower_keeps_2_serving_shards_at_the_trained_rows_through_kills(built):
    def served(step):
        return run("docker", "exec", built.container("follower"), "python", "-c", _SERVED, str(step))

    built.configure()
    built.with_serving = True
    try:
        # The training shards are made again, since they now take a read-only token too.
        built.compose("up", "--detach", "--no-build", *SHARDS, *SERVING)
        built.clear()
        start_training(built)
        built.pace.run_a_stage()
        served(built.pace.step)
        built.pace.run_a_stage()
        built.crash("follower")
        built.pace.run_a_stage()
        built.crash("serving-1")
        assert_same_bits_without_restarts(built)
        answer = served(STEPS)
        assert last_line(STEPS) in answer
        assert float(re.search(r"^pserver_follow_lag_seconds (\S+)", answer, re.MULTILINE)[1]) < 30
        assert built.inspect("follower")["RestartCount"] == 1
        run("docker", "stop", "--time=60", built.container("follower"))
        assert built.inspect("follower")["State"]["ExitCode"] == 0
    finally:
        for service in filter(built.container, SERVING):
            print(f"--- {service}\n{built.logs(service)[-3000:]}")
        built.discard(*SERVING, "serving-tokens", *TRAINERS, *SHARDS)
        built.with_serving = False
