"""Real shards at the limits of their memory, through the public API."""

import contextlib
import json
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pserver
from tests.support import command, plain_table

pytestmark = pytest.mark.slow
MIB = 1 << 20


def limited(shards, limit):
    return pserver.LocalCluster(shards, serve_args=[f"--max-memory={limit}"])


def reported_bytes(cluster):
    status = json.loads(command("status", "--json", "--addresses", ",".join(cluster.addresses)).stdout)
    return sum(shard["bytes"] for shard in status["shards"])


def resident(cluster):
    """Anonymous memory alone: the code and the shared buffers are no table's."""
    memory = psutil.Process(cluster.pids[0]).memory_info()
    return memory.rss - memory.shared


def fill(table, batch, start=0):
    """Push new ids until they are refused, and return how many were taken."""
    with pytest.raises(pserver.OutOfSpace):
        for first in range(start, start + 10**8, batch):
            table.push(np.arange(first, first + batch), np.ones((batch, table.dim), "f4"))
    return first - start


@pytest.mark.parametrize(
    ("tables", "rows", "spec"),
    [
        (200, 16, {"height": None, "dim": 16}),
        (12, 30_000, {"height": None, "dim": 16, "optimizer": pserver.Adagrad()}),
        (1, 1_500_000, {"height": None, "dim": 1}),
        (1, 600_000, {"height": None, "dim": 16, "optimizer": pserver.Adam(), "expire_after": 10**6}),
        (1, 1_000_000, {"height": None, "dim": 16, "admit_after": 5}),
        (30, 0, {"height": 33_000, "dim": 16}),
        pytest.param(1, 0, {"height": 10**6, "dim": 32, "storage_dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=["tiny tables", "small tables", "narrow rows", "ages", "waiting ids", "dense", "16 bits"],
)
def test_the_count_is_near_the_resident_memory_that_it_predicts(tables, rows, spec):
    with pserver.LocalCluster(1) as cluster, pserver.connect(cluster.addresses) as client:
        before = resident(cluster)
        for number in range(tables):
            table = plain_table(client, str(number), **spec)
            for ids in np.array_split(np.arange(rows), rows // 5000 + 1):
                table.push(ids, np.ones((len(ids), table.dim), "f4"))
        counted = reported_bytes(cluster)
        assert 0.6 * counted < resident(cluster) - before < counted + 6 * MIB


@pytest.mark.slow
def test_tables_on_disk_take_what_they_are_charged_and_the_cache(tmp_path):
    flags = ["--disk-dir", str(tmp_path), "--cache-memory=64M"]
    with pserver.LocalCluster(1, serve_args=flags) as cluster, pserver.connect(cluster.addresses) as client:
        before = resident(cluster)
        for name in "abc":  # Each in turn fills the cache, and has to give some back.
            table = plain_table(client, name, height=10**9, dim=64, tier="disk")
            for ids in np.array_split(np.arange(600_000), 120):
                table.push(ids, np.ones((len(ids), table.dim), "f4"))
        counted = reported_bytes(cluster) + 64 * MIB
        assert 0.6 * counted < resident(cluster) - before < counted + 6 * MIB


@pytest.mark.parametrize(
    ("dim", "room", "batch"), [(256, 400, 10_000), (1, 200, 50_000)], ids=["rows", "index"]
)
def test_under_ulimit_new_rows_are_refused_and_the_shard_goes_on(dim, room, batch):
    with pserver.LocalCluster(1) as cluster, pserver.connect(cluster.addresses, timeout=20) as client:
        table, (pid,) = plain_table(client, height=None, dim=dim), cluster.pids
        table.push([-1], np.ones((1, dim)))
        size = psutil.Process(pid).memory_info().vms + room * MIB
        resource.prlimit(pid, resource.RLIMIT_AS, (size, size))
        taken = fill(table, batch)
        assert taken > 100_000 and table.count() == taken + 1
        table.push(np.arange(10_000), np.ones((10_000, dim), "f4"))
        with pserver.connect(cluster.addresses, mode="read") as reader:
            assert reader.table("t").pull([0, taken - 1, taken])[:, 0].tolist() == [-2, -1, 0]


def test_writers_that_reach_the_limit_together_are_refused_whole_and_train_on(tmp_path):
    def write(number):
        with pserver.connect(cluster.addresses) as client:
            table, start = client.table("t"), number * 10**9
            taken = fill(table, 2000, start)
            assert not table.pull(np.arange(start + taken, start + taken + 2000)).any()
            table.push([-1], np.ones((1, 16)))
            client.save(tmp_path / str(number))
            return taken

    with limited(2, "16M") as cluster, pserver.connect(cluster.addresses) as client:
        for _ in range(3):
            table = plain_table(client, height=None, dim=16)
            table.assign([-1], np.zeros((1, 16)))
            with ThreadPoolExecutor(8) as pool:
                taken = sum(pool.map(write, range(8)))
            assert table.count() == taken + 1 > 200_000 and table.pull(-1)[0] == -8
            assert reported_bytes(cluster) <= 32 * MIB
            client.drop_table("t")


def test_a_writer_that_was_idle_while_memory_filled_is_refused_whole():
    with (
        limited(2, "16M") as cluster,
        pserver.connect(cluster.addresses) as idle,
        pserver.connect(cluster.addresses) as busy,
    ):
        table = plain_table(idle, height=2 * 10**8, dim=16, expire_after=10**6)
        table.push([0], np.ones((1, 16)))
        for batch in (5000, 100, 1):
            fill(busy.table("t"), batch, start=10**6 * batch % 10**7 + 10**7 * len(str(batch)))
        both = np.concatenate([np.arange(1, 100), np.arange(1, 100) + 10**8])
        with contextlib.suppress(pserver.OutOfSpace):
            table.push(both, np.ones((198, 16)))
        assert len(np.unique(table.pull(both))) == 1
