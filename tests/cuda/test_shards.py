"""Real shard processes on a GPU, against shards on the CPU. Every comparison is of bits."""

import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from tests.reference import DTYPES, OPTIMIZERS, random_values, same_bits

HEIGHT = 300
PROBE = np.arange(HEIGHT)
SHAPES = [
    {"height": HEIGHT, "dim": 8},
    {"height": HEIGHT, "dim": 3, "placement": "hash"},
    {"height": None, "dim": 4},
    {"height": None, "dim": 5, "admit_after": 2, "expire_after": 2},
]


def open_tables(client):
    """Each optimizer in each dtype, with the kinds of table and of storage in turn."""
    return [
        client.table(
            f"{name}-{k}-{dtype}",
            dtype=dtype,
            optimizer=getattr(pserver, name)(**hyper),
            init=pserver.Normal(std=0.5, seed=k) if k % 2 else pserver.Uniform(-1, 1, seed=k),
            storage_dtype=[None, "float16", "bfloat16"][(k + j) % 3],
            **SHAPES[(k + j) % len(SHAPES)],
        )
        for (k, (name, hyper)), (j, dtype) in itertools.product(enumerate(OPTIMIZERS), enumerate(DTYPES))
    ]


def batch(tables, rank, step):
    rng = np.random.default_rng([rank, step])
    return {table: rng.zipf(1.3, rng.choice([0, 40, 700])) % HEIGHT for table in tables}


def train(client, steps, rank=0, xp=np, look_ahead=False):
    """Gradients depend on pulled rows. Some are empty, and some are complex for a real table."""
    tables = open_tables(client)
    for step in steps:
        rng, gradients = np.random.default_rng([step, rank, 1]), {}
        if look_ahead:
            client.prefetch({table: xp.asarray(ids) for table, ids in batch(tables, rank, step + 1).items()})
        for table, ids in batch(tables, rank, step).items():
            rows = table.pull(xp.asarray(ids))
            assert isinstance(rows, xp.ndarray)
            noise = random_values(rng, rows.shape, rng.choice([rows.dtype, np.dtype("complex64")]))
            gradients[table] = xp.asarray(ids), xp.asarray((rows if xp is np else rows.get()) / 512 + noise)
        client.push(gradients, wait=not look_ahead)
        for table in tables if step % 3 == 1 else ():
            table.delete(xp.asarray(PROBE[rank + step :: 7]))


def contents(cluster):
    with pserver.connect(cluster.addresses) as client:
        return [
            (table.count(), array)
            for table in open_tables(client)
            for array in (table.pull(PROBE), table.contains(PROBE), *table.state(PROBE).values())
        ]


def assert_same(found, expected):
    assert [count for count, _ in found] == [count for count, _ in expected]
    assert [same_bits(a, b) for (_, a), (_, b) in zip(found, expected, strict=True)] == [True] * len(expected)


def train_alone(cluster, steps, xp=np, look_ahead=False):
    with pserver.connect(cluster.addresses) as client:
        train(client, steps, xp=xp, look_ahead=look_ahead)
        stats = client.stats()
        assert (stats["prefetches"]["rows"] > stats["pulls"]["rows"]) == look_ahead


@pytest.fixture(scope="module")
def six_steps_on_the_cpu(gpu):
    with pserver.LocalCluster(1) as cluster:
        train_alone(cluster, range(6))
        return contents(cluster)


def test_a_sync_job_gives_the_bits_of_cpu_shards(gpu):
    def rank(addresses, number):
        with pserver.connect(addresses, mode="sync", job="j", rank=number, world_size=3) as client:
            train(client, range(5), number)

    results = []
    for shards, device in ((2, gpu.name), (3, "cpu")):
        with pserver.LocalCluster(shards, device=device) as cluster, ThreadPoolExecutor(3) as pool:
            list(pool.map(rank, [cluster.addresses] * 3, range(3)))
            results.append(contents(cluster))
    assert_same(*results)


@pytest.mark.parametrize("look_ahead", [False, True])
def test_a_trainer_may_pull_and_push_cupy_arrays(gpu, six_steps_on_the_cpu, look_ahead):
    with gpu.device.current(), pserver.LocalCluster(2, device=gpu.name) as cluster:
        train_alone(cluster, range(6), gpu.xp, look_ahead)
        assert_same(contents(cluster), six_steps_on_the_cpu)


def test_bad_cupy_arrays_are_refused_and_change_nothing(gpu):
    put = gpu.xp.asarray
    with (
        gpu.device.current(),
        pserver.LocalCluster(1) as cluster,
        pserver.connect(cluster.addresses) as client,
    ):
        table = client.table("t", height=9, dim=1, optimizer=pserver.SGD(lr=1), init=pserver.Zeros())
        with pytest.raises(ValueError, match=r"ids\[2\] is 9, outside \[0, 9\)"):
            table.pull(put([4, 4, 9, 1]))
        with pytest.raises(ValueError, match=r"ids\[2\] is 9, outside \[0, 9\)"):
            table.push(put([4, 4, 9]), put(np.ones((3, 1), "float32")))
        for bad in (np.nan, complex(1, np.inf), 1e19):
            with pytest.raises(ValueError, match="table 't'"):
                table.push(put([4, 4]), put(np.full((2, 1), bad)))
        assert not table.to_dense().any()


def has_snapshot(folder, patience):
    """A shard writes its snapshots in the background."""
    deadline = time.monotonic() + patience
    while not (found := any(re.fullmatch(r"snapshot-\d+", path.name) for path in folder.glob("*/*"))):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return found


@pytest.mark.parametrize("log_limit", ["1G", "64K"], ids=["log", "snapshot"])
def test_a_killed_shard_comes_back_from_its_data_directory(gpu, six_steps_on_the_cpu, tmp_path, log_limit):
    flags = [f"--log-limit={log_limit}"]
    with pserver.LocalCluster(1, device=gpu.name, data_dir=tmp_path, serve_args=flags) as cluster:
        train_alone(cluster, range(3))
        assert has_snapshot(tmp_path, patience=60 if log_limit == "64K" else 0) == (log_limit == "64K")
        (killed,) = cluster.pids
        os.kill(killed, signal.SIGKILL)
        cluster.restart(0)
        assert cluster.pids != [killed]
        train_alone(cluster, range(3, 5))
    with pserver.LocalCluster(1, data_dir=tmp_path) as cluster:
        train_alone(cluster, range(5, 6))
        assert_same(contents(cluster), six_steps_on_the_cpu)


def test_a_checkpoint_moves_between_devices(gpu, six_steps_on_the_cpu, tmp_path):
    for stage, (shards, device) in enumerate([(1, "cpu"), (2, gpu.name), (1, "cpu")]):
        with pserver.LocalCluster(shards, device=device) as cluster:
            with pserver.connect(cluster.addresses) as client:
                if stage:
                    client.load(tmp_path / str(stage - 1))
                train(client, range(2 * stage, 2 * stage + 2))
                client.save(tmp_path / str(stage))
            found = contents(cluster)
    assert_same(found, six_steps_on_the_cpu)


def test_a_table_too_large_for_the_gpu_is_refused_and_the_shard_goes_on(gpu):
    spec = {"dim": 64, "optimizer": pserver.Adam(), "init": pserver.Zeros()}
    with pserver.LocalCluster(1, device=gpu.name) as cluster, pserver.connect(cluster.addresses) as client:
        with pytest.raises(pserver.PServerError, match=r"no room for table rows .* use more shards"):
            client.table("t", height=2**29, **spec)
        assert client.table("t", height=9, **spec).count() == 9
