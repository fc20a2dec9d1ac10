"""Snapshots of tables on the disk tier, each of which builds on the last: what they write, and what survives."""

import contextlib
import errno
import itertools
import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest

import pserver
from pserver.shard.core import frozen_view
from pserver.shard.core.dispatch import handle
from pserver.shard.core.shard import ShardBroken, ShardCore
from pserver.shard.storage.progress import Progress
from pserver.shard.storage.snapshots import read_snapshot
from pserver.shard.tables import history, table
from pserver_proto import shard_pb2 as pb
from pserver_proto.formats.row_files import read_row_file
from pserver_proto.wire.payload import EMPTY, encode_records
from pserver_trainer.connection import connection_of
from tests.direct import (
    catalog,
    connect,
    contents,
    drop_tables,
    files_of_snapshot,
    new_cores,
    open_storage,
    small_tier,
    stored_rows,
    take_snapshot,
    train,
)
from tests.disks import Crashes

pytestmark = pytest.mark.usefixtures("quick_storage")

SPECS = {
    "dense": {"height": 40, "optimizer": pserver.RowwiseAdam(lr=0.1), "storage_dtype": "bfloat16"},
    "fleeting": {"height": None, "admit_after": 2, "expire_after": 4, "storage_dtype": "float16"},
    "keyed": {"height": None, "optimizer": pserver.Adam(lr=0.1), "admit_after": 2},
    "resident": {"height": 12, "storage_dtype": "bfloat16", "tier": "memory"},
}


def open_table(client, name, **changes):
    common = {"dim": 2, "optimizer": pserver.Adagrad(), "init": pserver.Normal(std=1, seed=1), "tier": "disk"}
    return client.table(name, **common | SPECS[name] | changes)


@pytest.fixture
def tier(tmp_path):
    """All the shards of a test share it, since making one takes longer than a recovery."""
    return small_tier(tmp_path / "rows")


@pytest.fixture
def disk(disk, monkeypatch):
    """The tier's own files are no part of what a crash leaves, and direct I/O cannot write half a block."""
    watched, real = os.pwrite, disk._real["pwrite"]

    def pwrite(file, *rest):
        return (real if os.readlink(f"/proc/self/fd/{file}").endswith(".rows") else watched)(file, *rest)

    monkeypatch.setattr(os, "pwrite", pwrite)
    return disk


def last_contents(core):
    found = contents(core)
    drop_tables(core)
    return found


class Shard:
    """A durable shard with a disk tier, which its client follows through restarts."""

    def __init__(self, folder, tier, job=None, watch=lambda storage: None, **options):
        self.folder, self._tier, self._watch, self._options = folder, tier, watch, options
        self._open()
        self.client = connect([self.core], job)

    def _open(self):
        self.storage = open_storage(self.folder, disk=self._tier, **self._options)
        self.core = self.storage.core
        self._watch(self.storage)

    def restart(self):
        self.storage.close()
        before = last_contents(self.core)
        self._open()
        assert contents(self.core) == before
        connection_of(self.client).transport.cores[0] = self.core

    def _snapshot_files(self):
        """The listed files of the newest snapshot, by what tells a file from a copy."""
        for path in sorted(self.folder.glob("snapshot-*[0-9]"))[-1:]:
            for file in files_of_snapshot(path):
                yield (path / file.name).stat().st_ino, path / file.name, file

    def snapshot(self, between=lambda: None):
        """Returns the tables that have kept earlier files, and the ids in the new files by table and kind."""
        earlier, kept, written = {inode for inode, *_ in self._snapshot_files()}, set(), {}
        take_snapshot(self.storage, between)
        for inode, path, file in self._snapshot_files():
            if inode in earlier:
                kept.add(file.table)
                continue
            records = read_row_file(path, file.checksum)
            waiting = "counts" in records or file.removed == pb.Scan.WAITING
            kind = "removed " * file.HasField("removed") + ("waits" if waiting else "rows")
            written[file.table, kind] = sorted(written.get((file.table, kind), []) + records["ids"].tolist())
        return kept, written

    def bytes_of_snapshots(self):
        return [path.stat().st_size for path in self.folder.glob("snapshot-*/*.safetensors")]


@pytest.fixture
def shard(tmp_path, tier):
    opened = Shard(tmp_path / "data", tier)
    yield opened
    opened.storage.close()


def push(target, ids):
    target.push(np.array(ids, np.int64), np.ones((len(ids), target.dim)))


@pytest.mark.parametrize("restart", [False, True], ids=["one life", "across restarts"])
def test_a_snapshot_writes_only_what_has_changed(shard, restart):
    def snapshot():
        if restart:
            shard.restart()
        return shard.snapshot()

    dense, fleeting = open_table(shard.client, "dense", height=700), open_table(shard.client, "fleeting")
    both = {"dense", "fleeting"}
    push(dense, range(100))
    push(fleeting, range(8))
    push(fleeting, range(4))
    assert snapshot() == (
        set(),
        {
            ("dense", "rows"): list(range(100)),
            ("fleeting", "rows"): [0, 1, 2, 3],
            ("fleeting", "waits"): [4, 5, 6, 7],
        },
    )
    dense.pull(np.arange(200))
    assert snapshot() == (both, {})
    push(dense, [3, 500])
    dense.assign([4], np.ones((1, 2)))
    dense.delete([5, 600])
    push(fleeting, [0, 4, 8])
    fleeting.delete([1, 5])
    assert snapshot() == (
        both,
        {
            ("dense", "rows"): [3, 4, 5, 500],
            ("fleeting", "rows"): [0, 4],
            ("fleeting", "waits"): [8],
            ("fleeting", "removed rows"): [1],
            ("fleeting", "removed waits"): [4, 5],
        },
    )
    shard.restart()


def test_a_table_in_memory_and_one_that_was_loaded_or_made_again_are_written_whole(shard, tmp_path):
    tables = [open_table(shard.client, name, admit_after=1) for name in SPECS]
    for each in tables:
        push(each, [1, 2])
    shard.client.save(tmp_path / "saved")
    for each in tables:
        push(each, [3])
    shard.snapshot()
    shard.client.load(tmp_path / "saved", tables=["keyed"])
    shard.client.drop_table("dense")
    push(open_table(shard.client, "dense"), [7])
    assert shard.snapshot() == (
        {"fleeting"},
        {("keyed", "rows"): [1, 2], ("dense", "rows"): [7], ("resident", "rows"): list(range(12))},
    )
    shard.restart()


@pytest.mark.parametrize(
    ("changed", "turns"), [(1, 30), (150, 12)], ids=["many small files", "a few large files"]
)
def test_the_chain_is_bounded_across_restarts(shard, changed, turns):
    dense, rng = open_table(shard.client, "dense", height=300, dim=16), np.random.default_rng(0)
    push(dense, range(300))
    shard.snapshot()
    whole, built_on = sum(shard.bytes_of_snapshots()), []
    for turn in range(turns):
        push(dense, rng.permutation(300)[:changed])
        built_on.append(bool(shard.snapshot()[0]))
        sizes = shard.bytes_of_snapshots()
        assert sum(sizes) < 4 * whole and len(sizes) <= 16
        if turn % 4 == 3:
            shard.restart()
    assert 2 <= built_on.count(False) <= turns // 3


def test_the_files_of_a_table_that_has_been_emptied_are_given_up(shard):
    keyed = open_table(shard.client, "keyed", admit_after=1, dim=64)
    push(keyed, range(100))
    shard.snapshot()
    keyed.delete(np.arange(1, 100))
    assert shard.snapshot() == (set(), {("keyed", "rows"): [0]})
    shard.restart()


def test_a_file_system_without_hard_links_gets_copies(shard, monkeypatch):
    refused = []

    def link(source, _):
        refused.append(source)
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    dense = open_table(shard.client, "dense")
    for ids in (range(30), [3], [4]):
        push(dense, ids)
        shard.snapshot()
    assert len(refused) == 1 + 2
    shard.restart()


@pytest.mark.parametrize("harm", ["removed", "cut short"])
def test_a_file_that_the_last_snapshot_has_lost_is_not_built_on(shard, harm):
    dense = open_table(shard.client, "dense")
    push(dense, range(30))
    shard.snapshot()
    (file,) = shard.folder.glob("snapshot-*/*.safetensors")
    file.unlink() if harm == "removed" else os.truncate(file, 100)
    push(dense, [3])
    take_snapshot(shard.storage)
    shard.restart()


def test_a_row_that_a_load_replaces_with_an_expired_one_does_not_come_back(shard):
    def send(payload=EMPTY, **operation):
        assert not handle(shard.core, pb.Request(**operation), payload, 0.0)[0].HasField("failure")

    open_table(shard.client, "fleeting")
    info = pb.TableInfo(spec=shard.core.catalog.get("fleeting").spec.to_message(), steps=9)
    send(begin_load=pb.BeginLoad(load=1, tables=[info], job=pb.Job(run=1)))
    for touched in (9, 0):
        row = {"ids": np.array([7]), "values": np.ones((1, 2), np.float16), "touched": np.array([touched])}
        records, payload = encode_records(row)
        send(payload, restore=pb.Restore(load=1, table="fleeting", records=records))
        kept, _ = shard.snapshot()
    send(end_load=pb.EndLoad(load=1))
    assert kept == {"fleeting"} and not stored_rows(shard.core)
    shard.restart()


class History:
    """Random changes to a shard, and to a twin that has its tables in memory and is never disturbed."""

    def __init__(self, seed, shard, job, folder):
        self.random, self.shard, self.folder = random.Random(seed), shard, folder
        self.twin = new_cores(1)
        self.clients = {"disk": shard.client, "memory": connect(self.twin, job)}
        self.change([self.step])
        self.change([self.save])

    def change(self, kinds=None):
        usual = [*[self.step] * 12, *[self.delete] * 4, self.assign, self.assign, self.load, self.drop]
        kind, seed = self.random.choice(kinds or usual), self.random.getrandbits(32)
        for tier, client in self.clients.items():
            moved = {"tier": tier} if tier == "memory" else {}
            tables = [open_table(client, name, **moved) for name in SPECS]
            rng = np.random.default_rng(seed)
            kind(client, tables, tables[rng.integers(len(tables))], rng, self.folder / tier)
        return kind.__name__

    def step(self, client, tables, one, rng, path):
        train(client, tables, [rng.integers(1 << 32)], count=10)

    def delete(self, client, tables, one, rng, path):
        one.delete(rng.integers(0, one.height or 30, 5))

    def assign(self, client, tables, one, rng, path):
        one.assign(rng.permutation(one.height or 30)[:3], rng.standard_normal((3, 2)))

    def save(self, client, tables, one, rng, path):
        client.save(path)

    def load(self, client, tables, one, rng, path):
        client.load(path, tables=[one.name], optimizer_state=bool(rng.integers(2)))

    def drop(self, client, tables, one, rng, path):
        client.drop_table(one.name)


def run_history(seed, folder, tier, monkeypatch):
    job = [None, "job"][seed % 2]
    monkeypatch.setattr(history, "KEPT_REMOVALS", 2 if seed % 4 == 3 else 1000)
    shard, seen, restarted = Shard(folder / "data", tier, job), Counter(), False
    story = History(seed, shard, job, folder)
    for _ in range(12):
        for _ in range(story.random.choice([0, 1, 2, 5])):
            seen[story.change()] += 1
        frozen, during, before = contents(shard.core), [], set(shard.folder.glob("snapshot-*[0-9]"))

        def between():
            if story.random.random() < 0.15:
                during.append(story.change())  # noqa: B023

        kept, written = shard.snapshot(between)
        if new := set(shard.folder.glob("snapshot-*[0-9]")) - before:
            # The log could hide what the snapshot lacks, so it is read by itself.
            alone = ShardCore(catalog(disk=tier), shard.core.lineage)
            read_snapshot(new.pop(), alone, 0.0, Progress())
            assert last_contents(alone) == frozen
            seen.update(f"increment with {kind}" for name, kind in written if name in kept)
            seen.update(f"{kind} during an increment" for kind in during if kept)
            seen["increment after a restart"] += restarted and bool(kept)
        else:
            assert {"load", "drop"} & set(during)
            seen["snapshot abandoned"] += 1
        seen["miss"] += sum(
            each.disk.cache.size < each.rows.stored for each in shard.core.catalog if each.disk
        )
        if restarted := story.random.random() < 0.3:
            shard.restart()
        assert stored_rows(shard.core) == stored_rows(story.twin[0])
    shard.storage.close()
    drop_tables(shard.core)
    return seen


@pytest.mark.parametrize(
    "seeds",
    [
        range(2),
        pytest.param(range(2, 10), marks=pytest.mark.slow),
        pytest.param(range(10, 200), marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_every_snapshot_of_a_random_history_is_exact_and_the_tier_changes_no_bit(
    tmp_path, tier, monkeypatch, seeds
):
    def sweep_seldom(self, size):
        """As in a large table, rows that have expired keep their slots for a while."""
        if self.steps % 5 == 0:
            sweep(self, size)

    sweep = table.Table.sweep
    monkeypatch.setattr(table.Table, "sweep", sweep_seldom)
    monkeypatch.setattr(table, "ROW_FILE_BYTES", 600)
    monkeypatch.setattr(frozen_view, "ROW_FILE_BYTES", 2000)
    seen = sum((run_history(seed, tmp_path / str(seed), tier, monkeypatch) for seed in seeds), Counter())
    wanted = [f"increment with {kind}" for kind in ("rows", "waits", "removed rows", "removed waits")]
    wanted += ["step during an increment", "delete during an increment", "increment after a restart"]
    wanted += ["load", "drop", "snapshot abandoned", "miss"]
    assert [event for event in wanted if not seen[event]] == []


def every_kind_of_increment(shard, checkpoint):
    client = shard.client
    tables = dense, fleeting = open_table(client, "dense"), open_table(client, "fleeting", expire_after=3)

    def steps(*numbers):
        train(client, tables, numbers, count=10)

    def once(change):
        changes = [change]
        return lambda: changes and changes.pop()()

    steps(0, 1)
    fleeting.assign([0], np.ones((1, 2)))
    shard.snapshot()
    steps(2)
    fleeting.delete(np.arange(8))
    dense.pull([0])  # In a job, this ends the round.
    kept, written = shard.snapshot(once(lambda: steps(3)))
    assert kept == {"dense", "fleeting"} and ("fleeting", "removed rows") in written
    assert dense.count() > shard.core.catalog.get("dense").rows.stored > 512 // 24, "the cache overflows"
    shard.restart()
    steps(4)
    shard.snapshot(once(lambda: client.load(checkpoint)))
    assert len(list(shard.folder.glob("log-*"))) == 2, "the load has ended that snapshot"
    assert shard.snapshot(once(lambda: dense.delete(np.arange(8))))[0] == {"dense"}
    client.drop_table("fleeting")
    assert shard.snapshot()[0] == {"dense"}


@pytest.mark.slow
@pytest.mark.parametrize(("fsync", "job"), [(False, None), (True, "job")], ids=["kill", "power cut"])
def test_a_crash_anywhere_in_a_chain_keeps_what_was_acknowledged(disk, tmp_path, tier, fsync, job):
    with connect(new_cores(1, tmp_path / "rows")) as client:
        train(client, [open_table(client, "fleeting", expire_after=3)], range(3))
        client.save(tmp_path / "checkpoint")
    crashes, states = Crashes(disk, power_cuts=fsync), []
    crashes.allowed = {0}

    def watch(storage):
        def watched_append(*arguments, **options):
            states.append(contents(storage.core))
            crashes.allowed = {len(states) - 1, len(states)}
            append(*arguments, **options)
            crashes.allowed = {len(states)}
            crashes.note("acknowledgement")

        append, storage.log.append = storage.log.append, watched_append

    shard = Shard(disk.root / "data", tier, job, watch, fsync=fsync)
    every_kind_of_increment(shard, tmp_path / "checkpoint")
    shard.storage.close()
    states.append(last_contents(shard.core))
    for folder, allowed in crashes.replay(tmp_path / "crashed"):
        storage = open_storage(folder / "data", disk=tier)
        assert not list(folder.rglob("*.tmp"))
        take_snapshot(storage)  # It builds on whatever the crash has left.
        storage.close()
        found = last_contents(storage.core)
        if 0 in allowed and not found[0].cluster:
            continue  # Nothing has been acknowledged, so the shard may draw another lineage.
        assert any(found == states[number] for number in allowed)
        storage = open_storage(folder / "data", disk=tier)
        storage.close()
        assert last_contents(storage.core) == found
    assert crashes.points["link"] > 5 and len(crashes.trees) > 2 * len(states) > 30


@pytest.mark.slow
def test_an_error_at_any_point_of_an_increment_loses_nothing_and_spoils_no_later_one(disk, tier):
    failed = set()
    for point in itertools.count():
        shard = Shard(disk.root / "data", tier, fsync=True)
        keyed = open_table(shard.client, "keyed", admit_after=1)
        push(keyed, range(20))
        shard.snapshot()
        push(keyed, [1])
        keyed.delete([2])
        fired = disk.fail_at(point)
        try:
            with contextlib.suppress(OSError):
                take_snapshot(shard.storage)
            disk.watch = lambda name: None
            push(keyed, [3])
            assert shard.snapshot()[0] == {"keyed"}
        except ShardBroken:
            disk.watch = lambda name: None
        shard.restart()
        shard.storage.close()
        drop_tables(shard.core)
        shutil.rmtree(shard.folder)
        if not fired:
            break
        failed.update(fired)
    assert failed >= {"link", "pwrite", "fsync", "replace", "unlink"}
