"""Each log replays with the FTRL rule that wrote it. Every release must open these files: never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pserver.shard.storage import log, log_format
from pserver.shard.storage.log_format import RecordReader, StorageError
from pserver_proto.formats import atomic_files
from tests.direct import connect, contents, new_cores, open_storage, recovered, take_snapshot, write_tree
from tests.reference import update_row

from . import ftrl_program as program

pytestmark = pytest.mark.usefixtures("quick_storage")
FIXTURES = Path(__file__).parents[2] / "fixtures"
OLD, NEW = "format-1-ftrl", "format-2"
LATER = range(program.STEPS, program.STEPS + 3)


def copy_of(fixture, folder):
    return shutil.copytree(FIXTURES / fixture / "data" / "shard-0", folder / "data")


def stored_bits(fixture):
    return json.loads((FIXTURES / fixture / "bits.json").read_text())


def reference_bits(old_steps, steps):
    """What NumPy gives if the first `old_steps` follow the rule of format 1."""
    found = {}
    for name, (spec, hyper) in program.TABLES.items():
        rows, state = program.FIRST.astype(spec.get("dtype", "float32")), {}
        for step in range(steps):
            if step in program.ASSIGN_BEFORE:
                rows[1] = program.ASSIGNED
            rule = "FTRL of format 1" if step < old_steps else "FTRL"
            gradient = program.gradient(step).astype(rows.dtype)
            rows = update_row(rule, hyper | {"lr": program.rate(step)}, rows, state, gradient, step + 1)
        found[name] = rows.tobytes().hex()
    return found


def formats(folder):
    readers = [RecordReader(path, may_be_torn=True) for path in sorted(folder.glob("log-*"))]
    return [reader.format for reader in readers if list(reader)]


@pytest.mark.parametrize(("fixture", "old_steps", "logs"), [(OLD, program.STEPS, [1, 2]), (NEW, 0, [2])])
def test_a_log_replays_to_its_own_bits_and_goes_on_with_todays_rule(tmp_path, fixture, old_steps, logs):
    assert stored_bits(OLD) != stored_bits(NEW)
    folder = copy_of(fixture, tmp_path)
    storage = open_storage(folder)
    client = connect([storage.core])
    assert program.bits(client) == stored_bits(fixture) == reference_bits(old_steps, program.STEPS)
    program.run(client, LATER)
    assert program.bits(client) == reference_bits(old_steps, LATER.stop)
    storage.close()
    assert recovered(folder) == contents(storage.core)
    assert formats(folder) == logs

    storage = open_storage(folder)
    take_snapshot(storage)
    storage.close()
    assert recovered(folder) == contents(storage.core) and formats(folder) == [2]


def test_a_checkpoint_of_release_1_trains_on_from_its_weights():
    client = connect(new_cores(2))
    client.load(FIXTURES / OLD / "checkpoint")
    assert program.bits(client) == stored_bits(OLD)
    table = client.table("plain")
    before = table.pull(program.IDS)
    table.push(program.IDS, np.ones_like(before), lr=1e-3)
    moved = before - table.pull(program.IDS)
    assert ((moved > 0) & (moved < 1e-3)).all()


def test_a_reader_of_format_1_refuses_the_folder_once_it_has_been_opened(tmp_path, monkeypatch):
    open_storage(folder := copy_of(OLD, tmp_path)).close()
    monkeypatch.setattr(log_format, "FORMAT", 1)
    with pytest.raises(StorageError, match="log-00000001' has format 2, newer than 1; upgrade pserver"):
        open_storage(folder)


def test_a_crash_at_any_point_of_the_change_of_format_loses_nothing(disk, tmp_path):
    expected = recovered(copy_of(OLD, tmp_path / "undisturbed"))
    folder = copy_of(OLD, disk.root)
    with (folder / "log-00000000").open("ab") as file:
        file.write(b"\x07\0\0")  # The start of a record that was never acknowledged.
    for path in (folder / "log-00000000", folder, disk.root):
        atomic_files.sync_folder(path)
    trees, points = set(), set()

    def note(name):
        points.add(name)
        trees.update(frozenset(tree.items()) for tree in (disk.after_kill(), *disk.after_power_cut()))

    disk.watch = note
    open_storage(folder).close()
    note("end")
    disk.watch = lambda name: None
    assert points >= {"ftruncate", "half a write", "fsync", "replace"}
    for number, tree in enumerate(trees):
        crashed = write_tree(tmp_path / str(number), dict(tree)) / "data"
        assert recovered(crashed) == expected
        assert formats(crashed) == [1, 2] and not list(crashed.glob("*.tmp"))


def test_on_a_full_disk_the_reserve_makes_room_for_the_new_format(disk, monkeypatch):
    monkeypatch.setattr(log, "RESERVE_BYTES", 1 << 20)
    folder = copy_of(OLD, disk.root)
    disk.capacity = disk.used()
    with pytest.raises(StorageError, match="cannot take a log of format 2: No space left"):
        open_storage(folder)
    assert formats(folder) == [1]

    (folder / "reserve").write_bytes(bytes(log.RESERVE_BYTES))
    disk.capacity = disk.used()
    open_storage(folder).close()
    assert formats(folder) == [1, 2]
