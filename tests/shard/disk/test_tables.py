"""Tables on the disk tier, as their users meet them."""

import errno
import os
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pserver
from pserver.shard.config import Config
from pserver.shard.core.misses import may_miss
from pserver.shard.core.shard import ShardCore
from pserver.shard.disk.folder import Folder
from pserver.shard.disk.reader import Reader
from pserver.shard.tables.catalog import Catalog
from pserver_kernels.cpu.store import CpuStore
from pserver_proto import shard_pb2 as pb
from tests.direct import connect, contents, new_cores, open_storage, small_tier, take_snapshot
from tests.support import free_address

IDS = np.arange(200)
ONES = np.ones((200, 2))


def make(client, name="t", **options):
    spec = {
        "height": 200,
        "dim": 2,
        "optimizer": pserver.Adagrad(0.1),
        "init": pserver.Normal(),
        "tier": "disk",
    }
    return client.table(name, **spec | options)


def by_id(chunks):
    pairs = [
        (key, row.tobytes())
        for ids, values, *_ in chunks
        for key, row in zip(ids.tolist(), values, strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def damage(folder):
    for path in folder.glob("*.rows"):
        path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("placement", ["range", "hash"])
def test_a_dense_table_shows_every_row_but_stores_only_the_written(tmp_path, placement):
    cores = new_cores(2, tmp_path)
    seen = []
    for client, tier in ((connect(cores), "disk"), (connect(new_cores(2)), "memory")):
        table = make(client, tier=tier, placement=placement)
        table.push(IDS[::3], ONES[::3])
        table.delete(IDS[:10])
        first = iter(changes := table.changes())
        chunks = [next(first)]
        table.push(IDS[::2], ONES[::2])
        chunks += first
        state = table.state(IDS)["s"].tobytes()
        later = by_id(table.changes(changes.cursor))
        seen.append(
            (table.count(), table.contains(IDS).all(), by_id(table.scan()), by_id(chunks), later, state)
        )
    assert seen[0] == seen[1]
    assert len(seen[0][3]) == 200
    assert sum(core.catalog.get("t").rows.stored for core in cores) == len({*IDS[::3], *IDS[::2]})


def test_a_billion_rows_take_no_space_until_they_are_written(tmp_path):
    cores = new_cores(1, tmp_path)
    table = make(connect(cores), height=10**9, dim=128)
    (file,) = tmp_path.iterdir()
    assert (table.count(), file.stat().st_size) == (10**9, 0)
    assert cores[0].catalog.budget.used < 5 << 20
    before = table.pull([10**9 - 1])
    table.push([10**9 - 1], np.ones((1, 128)))
    np.testing.assert_allclose(table.pull([10**9 - 1]), before - 0.1, atol=1e-6)
    assert 0 < file.stat().st_size < 1 << 16


def test_a_dropped_table_gives_back_its_file_and_its_cache(tmp_path):
    cores = new_cores(1, tmp_path)
    make(client := connect(cores)).push(IDS, ONES)
    client.drop_table("t")
    assert (list(tmp_path.iterdir()), cores[0].catalog.disk.memory.used) == ([], 0)


def test_a_shard_without_the_tier_says_why(tmp_path):
    with pytest.raises(ValueError, match=r"table 't' has tier='disk'.*--disk-dir"):
        make(connect(new_cores(1)))
    with pytest.raises(ValueError, match=r"table 't' has tier='disk'.*GPU shard"):
        make(connect([ShardCore(Catalog(0, 1, SimpleNamespace(name="cuda:0")), 1)]))
    storage = open_storage(tmp_path / "data", disk=small_tier(tmp_path / "rows"))
    make(connect([storage.core]))
    take_snapshot(storage)
    storage.close()
    with pytest.raises(pserver.PServerError, match=r"table 't' has tier='disk'.*--disk-dir"):
        open_storage(tmp_path / "data")


@pytest.mark.parametrize("job", [None, "sync"])
def test_a_full_disk_refuses_new_rows_on_every_shard_and_old_ones_go_on(tmp_path, monkeypatch, job):
    cores = new_cores(2, tmp_path)
    table = make(connect(cores, job), height=10**6, sections=[1000, 10**6 - 1000])
    old, new = np.array([0, 1000]), np.arange(900, 3000)
    table.push(old, ONES[:2])
    full = cores[1].catalog.get("t").disk.file.path.stat().st_ino
    real = os.posix_fallocate

    def fallocate(descriptor, offset, size):
        if os.fstat(descriptor).st_ino == full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor, offset, size)

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fallocate)
        patch.setattr(cores[1].catalog.disk.folder, "free_bytes", lambda: 0)
        before = table.pull(new)
        with pytest.raises(pserver.OutOfSpace, match=r"table 't' needs .* under --disk-dir: No space left"):
            table.push(new, np.ones((len(new), 2)))
        assert (table.pull(new) == before).all()
        table.push(old, ONES[:2])
    table.push(new, np.ones((len(new), 2)))
    assert table.steps() == 3


def test_damage_refuses_reads_and_writes_and_a_restart_mends_it(tmp_path):
    storage = open_storage(tmp_path / "data", disk=small_tier(tmp_path / "rows"))
    table = make(client := connect([storage.core]))
    table.push(IDS, ONES)
    before = contents(storage.core)
    damage(tmp_path / "rows")
    for call in (
        lambda: table.pull(IDS),
        lambda: table.push(IDS, ONES),
        lambda: table.assign(IDS, ONES),
        lambda: table.state(IDS),
        lambda: list(table.scan()),
        lambda: list(table.changes()),
        lambda: client.save(tmp_path / "saved"),
        lambda: take_snapshot(storage),
    ):
        with pytest.raises(pserver.PServerError, match="has a damaged row"):
            call()
    storage.close()
    again = open_storage(tmp_path / "data", disk=small_tier(tmp_path / "rows"))
    again.close()
    assert contents(again.core) == before


def test_damaged_rows_can_be_deleted_and_no_view_passes_over_them(tmp_path):
    storage = open_storage(tmp_path / "data", disk=small_tier(tmp_path / "rows"))
    table = make(connect([storage.core]), height=None)
    table.push(IDS, ONES)
    writer, changes = storage.begin_snapshot(), table.changes()
    damage(tmp_path / "rows")
    table.delete(IDS)
    assert writer.view.abandoned
    assert table.count() == 0
    with pytest.raises(pserver.CursorExpired, match="has a damaged row"):
        list(changes)
    storage.close()


def test_a_write_that_meets_damage_on_one_shard_is_finished_once_that_is_mended(tmp_path):
    storages = [
        open_storage(tmp_path / f"data{k}", k, 2, small_tier(tmp_path / f"rows{k}")) for k in range(2)
    ]
    cores = [storage.core for storage in storages]
    table, twin = make(connect(cores)), make(connect(new_cores(1)), tier="memory")
    table.push(IDS, ONES)
    damage(tmp_path / "rows1")
    with pytest.raises(pserver.OutcomeUnknown, match="has a damaged row"):
        table.push(IDS, ONES)
    storages[1].close()
    storages[1] = open_storage(tmp_path / "data1", 1, 2, small_tier(tmp_path / "rows1"))
    cores[1] = storages[1].core
    table.push(IDS, ONES)
    for _ in range(3):
        twin.push(IDS, ONES)
    assert table.pull(IDS).tobytes() == twin.pull(IDS).tobytes()
    for storage in storages:
        storage.close()


def test_only_requests_that_may_use_the_disk_leave_the_event_loop(tmp_path):
    (core,) = cores = new_cores(1, tmp_path)
    table = make(connect(cores), height=None)
    table.push(IDS, ONES)
    table.pull([7])

    def misses(operation, key):
        request = pb.Request(**{operation: {"rows": [pb.Rows(table="t", count=1)]}})
        return may_miss(core.catalog, request, np.array([key]).view(np.uint8), ())

    assert [misses("pull", key) for key in (7, 8, 999)] == [False, True, False]
    assert [misses("write", key) for key in (7, 8, 999)] == [False, True, True]


def test_the_misses_of_a_batch_are_read_together(tmp_path, monkeypatch):
    cores = [ShardCore(Catalog(0, 1, new_cores(1)[0].catalog.backend, disk=small_tier(tmp_path, 1 << 14)), 1)]
    table, calls, real = make(connect(cores), height=None), [], Reader.read
    table.push(np.arange(20_000), np.ones((20_000, 2)))
    monkeypatch.setattr(Reader, "read", lambda *arguments: calls.append(arguments) or real(*arguments))
    table.pull(np.arange(0, 19_000, 100))
    # How many blocks that one call reads depends on the CPU, by which NumPy orders the rows that are evicted together.
    assert (cores[0].catalog.get("t").disk.misses, len(calls)) == (190, 1)


@pytest.mark.slow
def test_a_real_shard_warms_its_cache_on_prefetch_and_reports_it(tmp_path):
    metrics = free_address()
    flags = ["--disk-dir", str(tmp_path), "--cache-memory", "1M", "--metrics", metrics]

    def metric(name):
        with urllib.request.urlopen(f"http://{metrics}") as reply:
            (line,) = (
                line for line in reply.read().decode().splitlines() if line.startswith(f"pserver_{name}{{")
            )
        return float(line.split()[-1])

    with pserver.LocalCluster(1, serve_args=flags) as cluster, pserver.connect(cluster.addresses) as client:
        table = make(client, height=None, dim=64, storage_dtype="bfloat16")
        table.push(np.arange(50_000), np.ones((50_000, 64)))
        table.prefetch(IDS)
        deadline = time.monotonic() + 20
        while metric("cache_misses_total") < 200 and time.monotonic() < deadline:
            time.sleep(0.02)
        table.pull(IDS[::-1][:100])
        assert (metric("cache_misses_total"), metric("cache_hits_total")) == (200, 100)
        (file,) = tmp_path.iterdir()
        assert metric("table_disk_bytes") == file.stat().st_size
        assert 0.9 * 2**20 < metric("table_cache_bytes") <= 2**20
        command = [sys.executable, "-m", "pserver", "status", "--addresses", *cluster.addresses]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "float32 as bfloat16" in shown
        assert shown.splitlines()[-1].split()[:4] == ["t", "50000", "30", "MiB"]
        assert shown.split()[-1] == "33.3%"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_pulls_of_both_tiers_see_whole_rows_beside_writes_and_snapshots(tmp_path):
    flags = ["--disk-dir", str(tmp_path / "rows"), "--cache-memory", "256K", "--log-limit", "4M"]
    cluster = pserver.LocalCluster(1, data_dir=tmp_path / "data", serve_args=flags)
    with cluster, pserver.connect(cluster.addresses) as client, ThreadPoolExecutor(2) as pool:
        options = {"height": 40_000, "dim": 32, "optimizer": pserver.SGD(1.0), "init": pserver.Zeros()}
        tables = [make(client, tier, tier=tier, **options) for tier in ("memory", "disk")]
        done, rng = threading.Event(), np.random.default_rng(0)

        def watch(table):
            pulls = 0
            while not done.is_set():
                rows = table.pull(np.arange(pulls % 97, 40_000, 97))
                assert (rows == rows[:, :1]).all()
                pulls += 1
            return pulls

        watchers = [pool.submit(watch, table) for table in tables]
        try:
            for _ in range(60):
                gradient = rng.integers(40_000, size=4000), np.ones((4000, 32))
                client.push(dict.fromkeys(tables, gradient))
        finally:
            done.set()
        assert all(watcher.result() for watcher in watchers)
        assert list((tmp_path / "data").rglob("snapshot-*"))
        cluster.restart(0)
        assert (tables[0].to_dense() == tables[1].to_dense()).all()
        assert tables[1].to_dense().sum() == -60 * 4000 * 32


def test_a_snapshot_is_due_before_a_restart_would_lack_room_for_a_dropped_table(tmp_path, monkeypatch):
    storage = open_storage(tmp_path / "data", disk=(tier := small_tier(tmp_path / "rows")))
    make(client := connect([storage.core])).push(IDS, ONES)
    size = storage.core.catalog.get("t").disk.file.size
    client.drop_table("t")
    assert not storage.wants_snapshot()
    monkeypatch.setattr(tier.folder, "free_bytes", lambda: size)
    assert storage.wants_snapshot()
    take_snapshot(storage)
    assert not storage.wants_snapshot()
    storage.close()


@pytest.mark.parametrize("present", [False, True])
def test_a_load_counts_the_logs_and_the_files_of_all_shards_on_one_disk(tmp_path, monkeypatch, present):
    make(saver := connect(new_cores(1, tmp_path / "other")), dim=1000).push(IDS, np.ones((200, 1000)))
    saver.save(tmp_path / "saved")
    storages = [open_storage(tmp_path / f"data{k}", k, 2, small_tier(tmp_path / "rows")) for k in range(2)]
    client = connect([storage.core for storage in storages])
    if present:
        make(client, dim=1000)
    # The logs take 1.6 MB, and each file 1.25.
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 3_500_000)
    with pytest.raises(pserver.OutOfSpace, match=r"shard 1 .*the load would write"):
        client.load(tmp_path / "saved")
    assert not any(file.stat().st_size for file in (tmp_path / "rows").iterdir())
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 4_500_000)
    client.load(tmp_path / "saved")
    for storage in storages:
        storage.close()


def test_a_first_write_is_refused_if_the_cache_cannot_be_mapped(tmp_path, monkeypatch):
    table = make(connect(new_cores(1, tmp_path)))

    def refuse(*_):
        raise MemoryError("the system will not map it")

    with monkeypatch.context() as patch:
        patch.setattr(CpuStore, "reserve", refuse)
        with pytest.raises(pserver.OutOfSpace, match="will not map"):
            table.push(IDS, ONES)
    table.push(IDS, ONES)
    assert table.steps() == 1


def test_a_cache_that_is_smaller_than_a_step_is_reported_once(tmp_path, caplog):
    table = make(connect(new_cores(1, tmp_path)))
    for _ in range(3):
        table.push(IDS, ONES)
    assert caplog.text.count("table 't': a write has 200 rows, and its cache is sure of only 12") == 1


def test_a_disk_dir_that_is_no_local_folder_is_refused(tmp_path):
    for path in ("s3://bucket/rows", "~/rows"):
        with pytest.raises(ValueError, match="expected a folder on a local disk"):
            Config(0, 1, "127.0.0.1:0", disk_dir=Path(path))
    (tmp_path / "file").touch()
    with pytest.raises(pserver.PServerError, match="cannot be used: Not a directory"):
        small_tier(tmp_path / "file")


@pytest.mark.slow
def test_launch_gives_its_shards_a_disk_tier(tmp_path):
    script = "import pserver; print(pserver.connect().table('t', height=10**12, dim=1, tier='disk').count())"
    launch = [sys.executable, "-m", "pserver", "launch", "--disk-dir", tmp_path, "--cache-memory", "1M"]
    assert str(10**12) in subprocess.check_output([*launch, "--", sys.executable, "-c", script], text=True)
