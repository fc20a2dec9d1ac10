"""A real Ray cluster: a head at 127.0.0.1, and nodes for shards at 127.0.0.2 and 127.0.0.3."""

import os
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import pserver
from deploy import example

from .images import ROOT
from .one_process import last_line
from .pacing import PATIENCE, Pace, wait_until

STEPS = 300
HOSTS = ["127.0.0.2", "127.0.0.3"]


@pytest.fixture(scope="module")
def nodes():
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"], (
        "Ray must see no network but loopback; use `make test-ray`"
    )
    assert "ray" not in sys.modules, "Ray reads its switches as it is imported"
    with tempfile.TemporaryDirectory(prefix="ray") as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Without this it replaces 127.0.0.1 by the machine's outward address.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_worker_niceness", "0")  # On a busy machine its workers would starve.
        patch.setenv("PYTHONPATH", str(ROOT))
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=2,
                include_dashboard=False,
                _system_config={"health_check_period_ms": 1000},
            )
            cluster.by_host = {
                host: cluster.add_node(node_ip_address=host, num_cpus=2, resources={"shards": 2})
                for host in HOSTS
            }
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def ray(nodes):
    return sys.modules["ray"]


@pytest.fixture
def start(ray):
    from pserver.ray import RayCluster

    return lambda shards, **options: RayCluster(shards, **{"resources": {"shards": 1, "CPU": 0}, **options})


@pytest.fixture
def pace(tmp_path):
    pace = Pace(tmp_path)
    pace.reset()
    return pace


def trainer(cluster, pace, rank, timeout=PATIENCE):
    with cluster.connect(mode="sync", job="example", rank=rank, world_size=2, timeout=timeout) as client:
        return pace.train(example, client, STEPS)


def start_trainers(ray, cluster, pace, **options):
    task = ray.remote(trainer).options(resources={"node:127.0.0.1": 0.01}, max_retries=0)
    return [task.remote(cluster, pace, rank, **options) for rank in range(2)]


def shard_process(address):
    """The system may give one port number to listeners on different loopback addresses."""
    listeners = [c for c in psutil.net_connections() if c.status == "LISTEN"]
    (pid,) = {c.pid for c in listeners if f"{c.laddr.ip.removeprefix('::ffff:')}:{c.laddr.port}" == address}
    return psutil.Process(pid)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def host_of(address):
    return address.rpartition(":")[0]


def test_tasks_ride_through_a_killed_actor_and_a_killed_shard(ray, start, pace, tmp_path):
    with start(2, data_dir=tmp_path) as cluster:
        addresses = cluster.addresses
        assert sorted(map(host_of, addresses)) == HOSTS
        results = start_trainers(ray, cluster, pace)
        shards = [shard_process(address) for address in addresses]
        assert "_Shard" in shards[0].parent().cmdline()[0]
        for victim in (shards[0].parent(), shards[1]):
            pace.run_a_stage()
            victim.send_signal(signal.SIGKILL)
        pace.release()
        assert ray.get(results) == [last_line(STEPS)] * 2
        assert cluster.addresses == addresses
        assert all(map(has_ended, shards))
        shards = [shard_process(address) for address in addresses]
    assert all(map(has_ended, shards))
    wait_until(lambda: ray.available_resources().get("shards") == 4, "the resources to be free")


def test_a_restarted_ray_train_worker_resumes(ray, start, pace, tmp_path):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def worker(config):
        rank, crashed = train.get_context().get_world_rank(), tmp_path / "crashed"
        with config["cluster"].connect(mode="sync", job="example", rank=rank, world_size=2) as client:
            if rank == 1 and not crashed.exists():
                for _ in example.train(client, STEPS // 2):
                    pass
                crashed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            (tmp_path / f"rank-{rank}").write_text(f"{client.step} {pace.train(example, client, STEPS)}")

    pace.release()
    with start(2) as cluster:
        DataParallelTrainer(
            worker,
            train_loop_config={"cluster": cluster},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(
                storage_path=str(tmp_path / "runs"), failure_config=train.FailureConfig(max_failures=1)
            ),
        ).fit()
    # The old rank 0 had sent its part of the open step. If the new rank 1 gets there first, that part counts.
    for rank, starts in enumerate([(STEPS // 2, STEPS // 2 + 1), (STEPS // 2,)]):
        assert (tmp_path / f"rank-{rank}").read_text() in [f"{start} {last_line(STEPS)}" for start in starts]


def test_the_deployment_page_runs(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "deployment.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_shards_want_the_token_and_a_copy_cannot_close_them(ray, start):
    with start(1) as cluster:
        with pytest.raises(pserver.PServerError, match="token"):
            pserver.connect(cluster.addresses)
        assert cluster.token not in " ".join(shard_process(cluster.addresses[0]).cmdline())
        ray.get(copy := ray.put(cluster)).close()
        pserver.connect(cluster.addresses, token=cluster.token).close()
    cluster.close()
    with pytest.raises(ValueError, match="has been closed"):
        _ = cluster.addresses
    with pytest.raises(pserver.ShardUnavailable, match=r"shard 0 .* its actor has ended"):
        _ = ray.get(copy).addresses


def test_shards_that_come_back_empty_are_refused(start):
    def empty(shard):
        process = shard_process(cluster.addresses[shard])
        process.parent().kill()
        wait_until(lambda: has_ended(process), "the shard to end with its actor")

    with start(2) as cluster:
        with cluster.connect() as client:
            example.open_tables(client)
        for shard, message in [
            (1, r"shard 1 .* without its tables"),
            (0, "every shard has come back without"),
        ]:
            empty(shard)
            with pytest.raises(pserver.ClusterMismatch, match=message), cluster.connect() as client:
                example.open_tables(client)


def test_a_start_that_fails_says_why_and_leaves_nothing(ray, start):
    with pytest.raises(pserver.ShardUnavailable, match="shard 0 did not start: --fsync needs --data-dir"):
        start(1, serve_args=["--fsync"])
    with pytest.raises(pserver.ShardUnavailable, match="room for 5 shards"):
        start(5, timeout=1)
    with pytest.raises(ValueError, match="shards is 0"):
        start(0)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_shard_whose_node_is_lost_is_found_on_another(ray, nodes, start, pace, tmp_path):
    with start(2, data_dir=tmp_path) as cluster:
        before = cluster.addresses
        results = start_trainers(ray, cluster, pace, timeout=10)
        pace.run_a_stage()
        lost, moved = shard_process(before[1]), f"shard 1 has moved to {host_of(before[0])}:"
        with (
            pytest.raises(pserver.ShardUnavailable, match=moved),
            cluster.connect(mode="read", timeout=5) as reader,
        ):
            nodes.remove_node(nodes.by_host[host_of(before[1])], allow_graceful=False)
            wait_until(lambda: has_ended(lost), "the shard to end with its node")
            pace.release()
            assert cluster.addresses[0] == before[0]
            example.digest(reader)
        for result in results:
            with pytest.raises(
                pserver.ShardUnavailable, match=r"shard 1 .*connect again with cluster.connect"
            ):
                ray.get(result)
        assert 0 < pace.step < STEPS
        assert ray.get(start_trainers(ray, cluster, pace)) == [last_line(STEPS)] * 2
