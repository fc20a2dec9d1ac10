"""Real shard processes that are killed."""

import contextlib
import os
import resource
import signal
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver.launch.processes import PSERVER
from pserver_proto.tables.footprint import SEGMENT_BYTES
from pserver_trainer.connection import connection_of
from pserver_trainer.survey import reports
from tests import direct
from tests.direct import make_tables, train
from tests.paths import GRPC, SERVE
from tests.support import wait_until

from .relay import Relay, SocketRelay

ROWS = np.arange(12)


def kill_and_restart(cluster, shard):
    pid = cluster.pids[shard]
    os.kill(pid, signal.SIGKILL)
    cluster.restart(shard)
    assert cluster.pids[shard] != pid


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("durable")


@pytest.fixture(scope="module")
def durable(folder):
    with pserver.LocalCluster(1, data_dir=folder, serve_args=[*SERVE, "--fsync"]) as cluster:
        yield cluster


@pytest.mark.parametrize("restart", [False, True], ids=["same shard", "restarted shard"])
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_push_whose_reply_is_lost_is_applied_once(durable, path, monkeypatch, mode, restart):
    (address,) = durable.addresses
    with (
        contextlib.closing(Relay(address) if path == GRPC else SocketRelay(address, monkeypatch)) as relay,
        path.connect([relay.address], mode=mode, timeout=120) as client,
    ):
        table = client.table(f"{path.name} {mode} {restart}", height=2, dim=1, optimizer=pserver.SGD(lr=1))
        table.push([1], [[1.0]])
        table.pull([1])  # This takes any reply that is still due, so the next is the push's.
        assert path.is_used_by(client)
        relay.drop_next_reply(then=lambda: restart and kill_and_restart(durable, 0))
        table.push([0], [[1.0]])
        assert relay.dropped == 1
        assert table.pull([0, 1]).tolist() == [[-1], [-1]] and client.step == 2


def test_a_client_rides_through_a_restart_in_the_middle_of_a_call(durable, path):
    with path.connect(durable.addresses, timeout=120) as client, ThreadPoolExecutor(1) as pool:
        table = client.table(f"ride {path.name}", height=2, dim=1, optimizer=pserver.SGD(lr=1))
        table.push([0], [[1.0]])
        os.kill(durable.pids[0], signal.SIGKILL)
        push = pool.submit(table.push, [0], [[2.0]])
        with pytest.raises(TimeoutError):
            push.result(0.1)
        durable.restart(0)
        push.result()
        assert table.pull([0]) == -3
        path.reach(client)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_shard_that_cannot_write_refuses_the_push_and_keeps_serving(durable, folder, mode):
    with pserver.connect(durable.addresses, mode=mode) as client:
        table = client.table(f"full {mode}", height=12, dim=1000, optimizer=pserver.SGD(lr=1))
        table.push(ROWS, np.ones((12, 1000)))
        limits = resource.prlimit(durable.pids[0], resource.RLIMIT_FSIZE)
        size = (folder / "shard-0" / "log-00000000").stat().st_size
        resource.prlimit(durable.pids[0], resource.RLIMIT_FSIZE, (size + 5000, limits[1]))
        try:
            with pytest.raises(pserver.OutOfSpace, match="its log cannot be written"):
                table.push(ROWS, np.ones((12, 1000)))
            assert (table.pull(ROWS) == -1).all()
        finally:
            resource.prlimit(durable.pids[0], resource.RLIMIT_FSIZE, limits)
        table.push(ROWS, np.ones((12, 1000)))
        assert (table.pull(ROWS) == -2).all() and client.step == 2


def test_a_second_shard_on_one_folder_stops_with_one_line(durable, folder):
    command = [*PSERVER, "serve", "--listen=127.0.0.1:0", f"--data-dir={folder / 'shard-0'}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"{folder / 'shard-0'}' is in use by another shard" in done.stderr


def large_tables(client, tier):
    common = {"dim": 128, "optimizer": pserver.RowwiseAdam(), "init": pserver.Normal(std=1), "tier": tier}
    return (
        client.table("dense", height=20_000, storage_dtype="bfloat16", **common),
        client.table("sparse", height=None, admit_after=2, expire_after=6, storage_dtype="float16", **common),
    )


@pytest.mark.slow
def test_tables_far_larger_than_the_cache_come_through_kills_with_the_bits_of_tables_in_memory(tmp_path):
    def has_an_increment():
        """Rows that were written before this life are in a snapshot that was begun in it."""
        with contextlib.suppress(FileNotFoundError):
            files = (tmp_path / "shard-0").glob("snapshot-*[0-9]/*.safetensors")
            times = [file.stat().st_mtime_ns for file in files]
            return times and min(times) < born < max(times)

    def bits(tables):
        ids = np.arange(20_000)
        arrays = [[table.pull(ids), table.contains(ids), *table.state(ids).values()] for table in tables]
        return [zlib.crc32(array.tobytes()) for each in arrays for array in each]

    flags = [f"--disk-dir={tmp_path / 'rows'}", "--cache-memory=256K", "--log-limit=1M"]
    with (
        pserver.LocalCluster(1, data_dir=tmp_path, serve_args=flags) as cluster,
        pserver.connect(cluster.addresses, mode="sync", timeout=120) as client,
        direct.connect(direct.new_cores(2), "job") as twin,
    ):
        tables = {client: large_tables(client, "disk"), twin: large_tables(twin, "memory")}
        for each in tables:
            train(each, tables[each], range(5), count=10_000)
        wait_until(lambda: len(list((tmp_path / "shard-0").glob("log-*"))) == 1)
        for life in range(1, 3):
            kill_and_restart(cluster, 0)
            born = time.time_ns()
            for each in tables:
                for table in tables[each]:
                    table.delete(np.arange(life, 2000, 7))
                train(each, tables[each], range(5 * life, 5 * life + 2), count=1000)
            wait_until(has_an_increment)
        kill_and_restart(cluster, 0)
        assert bits(tables[client]) == bits(tables[twin])
        for table in next(reports(cluster.addresses, 60))["tables"]:
            use = table["disk"]
            assert use["misses"] > 10 * use["hits"] and use["file_bytes"] > 2 * SEGMENT_BYTES
        assert len(list((tmp_path / "rows").iterdir())) == 2, "the killed processes' files are gone"


def refuses_everything(client, tables):
    for call in (
        lambda: tables[0].pull(ROWS),
        lambda: train(client, tables, [9]),
        lambda: make_tables(client),
    ):
        with pytest.raises(pserver.ClusterMismatch, match=r"shard 1 \(.*come back without its tables"):
            call()


@pytest.fixture(scope="module")
def forgetful():
    with pserver.LocalCluster(2) as cluster:
        yield cluster


@pytest.mark.parametrize("loader", ["old client", "new client", "sync job"])
def test_a_shard_that_returns_empty_is_named_and_load_is_the_way_back(forgetful, tmp_path, loader):
    def connect(rank):
        seat = {"mode": "sync", "job": "job", "rank": rank, "world_size": 2} if loader == "sync job" else {}
        return pserver.connect(forgetful.addresses, step_timeout=60, **seat)

    def each(work, clients):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work, clients))

    def go_on(client):
        tables = make_tables(client)
        train(client, tables, range(client.step, client.step + 3))
        return tables[0].pull(ROWS).tobytes(), tables[1].pull(np.arange(18)).tobytes()

    clients = each(connect, range(2 if loader == "sync job" else 1))
    each(go_on, clients)
    clients[0].save(tmp_path, extra=b"position")
    expected, tables = each(go_on, clients), make_tables(clients[0])
    kill_and_restart(forgetful, 1)
    refuses_everything(clients[0], tables)
    if loader != "old client":
        connection_of(clients[-1]).transport.close()
        clients[-1] = connect(len(clients) - 1)
        with pytest.raises(pserver.ClusterMismatch, match=r"shard 1 \(.*come back without its tables"):
            make_tables(clients[-1])
    assert each(lambda client: client.load(tmp_path), clients) == [b"position"] * len(clients)
    assert each(go_on, clients) == expected
    each(pserver.Client.close, clients)
