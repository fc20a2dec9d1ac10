"""A kill, a power cut or an I/O error at every write, sync, rename and removal."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest

import pserver
from pserver.shard.core.shard import ShardBroken
from tests.direct import (
    connect,
    contents,
    make_tables,
    new_cores,
    open_storage,
    recovered,
    stored_rows,
    take_snapshot,
    train,
    write_tree,
)
from tests.disks import Crashes

pytestmark = pytest.mark.usefixtures("quick_storage")


def every_kind_of_change(storage, checkpoint):
    with connect([storage.core]) as client:
        tables = make_tables(client)
        train(client, tables, range(2))
        tables[0].assign([1], np.ones((1, 2)))
        take_snapshot(storage, between=lambda: train(client, tables, [2]))
    with connect([storage.core], "job") as client:
        tables = make_tables(client)
        client.load(checkpoint)
        train(client, tables, [3])
        assert storage.core.rounds.parts
        take_snapshot(storage)
        train(client, tables, [4])
        client.drop_table("dense")


def trained(steps, shards=1):
    cores = new_cores(shards)
    client = connect(cores)
    train(client, make_tables(client), range(steps))
    return client, cores


@pytest.mark.parametrize("fsync", [False, True], ids=["kill", "power cut"])
def test_a_shard_keeps_what_it_acknowledged_and_no_part_of_a_change(disk, tmp_path, fsync):
    trained(3)[0].save(tmp_path / "checkpoint")
    crashes, states = Crashes(disk, power_cuts=fsync), []
    crashes.allowed = {0}
    storage = open_storage(disk.root / "data", fsync=fsync)
    append = storage.log.append

    def watched_append(*arguments, **options):
        states.append(contents(storage.core))
        crashes.allowed = {len(states) - 1, len(states)}
        append(*arguments, **options)
        crashes.allowed = {len(states)}
        crashes.note("acknowledgement")

    storage.log.append = watched_append
    every_kind_of_change(storage, tmp_path / "checkpoint")
    states.append(contents(storage.core))
    storage.close()
    for folder, allowed in crashes.replay(tmp_path / "crashed"):
        found = recovered(folder / "data")
        if 0 in allowed and not found[0].cluster:
            continue  # Nothing has been acknowledged, so the shard may draw another lineage.
        assert any(found == states[number] for number in allowed)
        assert recovered(folder / "data") == found
        assert not list(folder.rglob("*.tmp"))
    assert len(crashes.trees) > 2 * len(states) > 50


def test_a_record_that_a_killed_shard_left_unsynced_is_synced_before_its_repeat_is_acknowledged(
    disk, tmp_path
):
    storage = open_storage(disk.root / "data", fsync=False)
    client = connect([storage.core])
    train(client, make_tables(client), range(2))
    storage.close()
    open_storage(disk.root / "data", fsync=True).close()
    cut = write_tree(tmp_path / "cut", disk.after_power_cut()[0])
    assert recovered(cut / "data") == contents(storage.core)


def test_an_error_at_any_point_of_a_snapshot_loses_nothing(disk):
    for point in itertools.count():
        storage = open_storage(disk.root / "data", fsync=True)
        client = connect([storage.core])
        tables = make_tables(client)
        train(client, tables, range(2))
        fired = disk.fail_at(point)
        with contextlib.suppress(ShardBroken):
            with contextlib.suppress(OSError):
                take_snapshot(storage)
            disk.watch = lambda name: None
            train(client, tables, [2])
        storage.close()
        assert recovered(disk.root / "data") == contents(storage.core)
        shutil.rmtree(disk.root / "data")
        if not fired:
            break
    assert point > 25


def loaded(folder):
    cores = new_cores(1)
    return connect(cores).load(folder), stored_rows(cores[0])


def test_a_save_that_is_cut_off_anywhere_leaves_the_old_checkpoint_or_the_new(disk, tmp_path):
    (old, old_cores), (new, new_cores_) = trained(2), trained(5)
    outcomes = [(b"old", stored_rows(old_cores[0])), (b"new", stored_rows(new_cores_[0]))]
    old.save(disk.root / "saved", extra=b"old")
    crashes = Crashes(disk, power_cuts=True)
    crashes.allowed = {0, 1}
    new.save(disk.root / "saved", extra=b"new")
    crashes.allowed, seen = {1}, set()
    for folder, allowed in crashes.replay(tmp_path / "crashed"):
        seen.add(outcome := outcomes.index(loaded(folder / "saved")))
        assert outcome in allowed
        new.save(folder / "saved")
        assert len(list((folder / "saved").iterdir())) == 3, "the manifest, its lock and one folder of rows"
    assert seen == {0, 1}


def test_a_save_that_fails_anywhere_says_so_and_leaves_a_whole_checkpoint(disk):
    (old, old_cores), (new, new_cores_), folder = trained(2), trained(5), disk.root / "saved"
    outcomes, kept = [(b"old", stored_rows(old_cores[0])), (b"new", stored_rows(new_cores_[0]))], 0
    for point in itertools.count():
        disk.watch = lambda name: None
        old.save(folder, extra=b"old")
        before, fired = sorted(folder.iterdir()), disk.fail_at(point)
        try:
            new.save(folder, extra=b"new")
        except pserver.CheckpointError as error:
            assert str(folder) in str(error)
            if outcomes.index(loaded(folder)) == 0:
                kept += 1
                assert sorted(folder.iterdir()) == before
        else:
            assert loaded(folder) == outcomes[1]
        assert not len(new_cores_[0].views)
        train(new, make_tables(new)[:0], [0])  # Nothing holds up writes, or this would time out.
        if not fired:
            break
    assert kept > 15
