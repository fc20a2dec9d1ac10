"""What only the stand-in can show: a full device, a second device, and the bytes that cross the bus."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver.launch.local_cluster import ended_shards
from pserver_kernels.backend import Contribution
from pserver_kernels.cuda import open_device
from pserver_kernels.devices import get_backend
from pserver_kernels.errors import DeviceError
from pserver_kernels.rules import RowFormat, Rule
from tests.cuda.test_launches import CPU, NORMAL, NUMBERS, assert_same, compute, train
from tests.support import column, plain_table, wait_until

memory = pytest.importorskip("cupy.memory", reason="needs tests/cuda/host on PYTHONPATH")
FORM = RowFormat(np.dtype("float32"), 8, Rule.ROWWISE_ADAGRAD, NORMAL)


def test_a_full_device_still_applies_what_it_has_taken(gpu, monkeypatch):
    slots, values, results = np.arange(200_000), np.ones((200_000, 8), "float32"), []
    for backend in (CPU, gpu):
        store = backend.store(FORM, None)
        store.reserve(len(slots))
        parts = [Contribution(store.stage(values), slots[::-1].copy())] * 2
        monkeypatch.setattr(memory, "capacity", 0 if backend is gpu else memory.capacity)
        store.initialize(slots, slots)
        store.write(slots[:9], values[:9], np.ones((9, 1), "float32"))
        store.update(slots, parts, NUMBERS)
        results.append(np.empty_like(values))
        store.gather(slots, slots, results[-1])
    assert_same(results[:1], results[1:])
    with pytest.raises(MemoryError, match="no room for a gradient"):
        store.stage(values)


def test_growth_that_does_not_fit_changes_nothing(gpu, monkeypatch):
    store, slot, row = gpu.store(FORM, None), np.zeros(1, np.int64), np.ones((1, 8), "float32")
    store.reserve(1)
    store.write(slot, row)
    capacity, found = store.capacity, np.empty_like(row)
    monkeypatch.setattr(memory, "capacity", memory.used(0) + 2 * capacity * FORM.row_bytes)
    with pytest.raises(MemoryError, match="no room for table rows"):
        store.reserve(9 * capacity)
    assert store.capacity == capacity
    store.reserve(2 * capacity)
    store.gather(slot, slot, found)
    assert_same([found], [row])


def test_a_device_too_full_to_start_says_so(monkeypatch):
    monkeypatch.setattr(memory, "capacity", 1000)
    with pytest.raises(DeviceError, match=r"cuda:0 cannot start .*no room.*nvidia-smi"):
        open_device(0).warm_up()


def test_missing_headers_come_with_the_remedy(monkeypatch):
    def fail(**_):
        raise RuntimeError("Failed to find\nCUDA headers")

    monkeypatch.setattr("cupy.RawModule", fail)
    with pytest.raises(DeviceError, match=r"Failed to find CUDA headers.*cupy-cuda12x\[ctk\]"):
        open_device(0).warm_up()


def test_a_cache_that_cannot_be_written_comes_with_the_remedy(monkeypatch):
    def fail(**_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("cupy.RawModule", fail)
    with pytest.raises(DeviceError, match=r"Read-only file system.*CUPY_CACHE_DIR"):
        open_device(0).warm_up()


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """The file by which a test gives a shard a CUDA error. The shard removes it as the error fires."""
    monkeypatch.setenv("HOST_CUPY_FAULT", str(tmp_path / "fault"))
    return tmp_path / "fault"


@pytest.mark.parametrize(("status", "call"), [(700, "pull"), (719, "push"), (700, "large push")])
def test_a_shard_whose_device_has_died_stops_and_a_restart_loses_nothing(
    gpu, fault, tmp_path, capsys, status, call
):
    height = 5000 if call == "large push" else 2
    with (
        pserver.LocalCluster(1, device=gpu.name, data_dir=tmp_path) as cluster,
        pserver.connect(cluster.addresses) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        table = plain_table(client, height=height, dim=1024)
        table.push([0], np.ones((1, 1024)))
        assert table.pull([0])[0, 0] == -1
        fault.write_text(str(status))
        if call == "pull":
            running = pool.submit(table.pull, [0])
        else:
            running = pool.submit(table.push, range(height), np.ones((height, 1024), "float32"))
        wait_until(lambda: ended_shards(cluster) or running.done())
        assert (fault.exists(), ended_shards(cluster)) == (False, {0: 1})
        cluster.restart(0)
        running.result()
        assert table.pull([0])[0, 0] == (-1 if call == "pull" else -2)
    assert f"device cuda:0 has failed (CUDA error {status})" in capsys.readouterr().err


def test_a_cuda_error_that_passes_fails_one_call_only(gpu, fault):
    with pserver.LocalCluster(1, device=gpu.name) as cluster, pserver.connect(cluster.addresses) as client:
        table = plain_table(client, height=2)
        assert column(table) == [0, 0]
        fault.write_text("1")
        with pytest.raises(pserver.PServerError, match="CUDA error 1"):
            table.pull([0])
        assert column(table) == [0, 0]


async def test_an_asyncio_clients_threads_keep_to_the_callers_gpu_and_stream(shared_cluster):
    xp = get_backend("cuda:1").xp
    xp.cuda.runtime.contexts.clear()  # Earlier tests have had threads of the same names.
    async with await pserver.aio.connect(shared_cluster(1)) as client:
        table = await plain_table(client)
        with xp.cuda.Device(1), xp.cuda.Stream(non_blocking=True) as stream:
            ids, ones = xp.asarray([3, 3]), xp.asarray(np.ones((2, 1), "float32"))
            await table.assign(ids[:1], ones[:1])
            await table.push(ids, ones)
            await client.push({table: (ids, ones)})
            rows = await table.pull(ids)
            assert rows.get().tolist() == [[-3], [-3]]
    opened = {device for name, device in xp.cuda.runtime.contexts if name.startswith("pserver-")}
    assert (opened, memory.streams[rows.data.ptr]) == ({1}, stream)


class EachCallInANewThread:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        def call(*arguments):
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(getattr(self.target, name), *arguments).result()
            return EachCallInANewThread(result) if name == "store" else result

        return call


def test_any_thread_may_use_the_second_device():
    second = get_backend("cuda:1")
    found = train(EachCallInANewThread(second), "float32", 4, Rule.FTRL, 50, grow=True)
    assert_same(found, train(CPU, "float32", 4, Rule.FTRL, 50))
    assert memory.used(1)
    with second.device.current():
        assert_same(compute(second, "float32", 4, 300), compute(CPU, "float32", 4, 300))


def test_only_distinct_rows_cross_the_bus(gpu):
    from pserver_trainer.batches.gpu import merged_gradient, pull_ids

    ids, values = gpu.xp.asarray(np.arange(5000) % 10), gpu.xp.asarray(np.ones((5000, 8), "float32"))
    traffic = gpu.xp.cuda.runtime.traffic
    traffic.clear()
    _, sums = merged_gradient(ids, values)
    assert pull_ids(ids)[1](sums).shape == (5000, 8)
    assert 2 * sums.nbytes < traffic.total() < 1000


def test_the_benchmark_times_the_steps_that_a_cpu_shard_takes(gpu):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"))
    rng = np.random.default_rng(0)
    batches, gradient = rng.integers(40, size=(4, 32)), rng.standard_normal((32, script["DIM"]), np.float32)
    _, rows = script["time_kernels"](gpu, batches, gradient, 40)
    with pserver.LocalCluster(1) as cluster, pserver.connect(cluster.addresses) as client:
        table = client.table(
            "t", height=40, dim=script["DIM"], optimizer=script["ADAM"], init=pserver.Zeros()
        )
        for ids in np.tile(batches, (15, 1)):
            table.push(ids, gradient)
        assert_same([rows], [table.pull(batches[0])])


def test_the_benchmark_times_every_storage_and_optimizer(gpu):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"))
    times = script["time_options"](gpu, np.array([3, 1, 3]), np.ones((3, script["DIM"]), np.float32), 4)
    assert {"gather, float16", "update by RowwiseAdam without m, bfloat16"} < times.keys()
