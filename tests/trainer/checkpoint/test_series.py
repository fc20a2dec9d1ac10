"""A series of checkpoints: increments, chains, pruning, and what a damaged link does."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver_trainer.checkpoint.weights.exporting import export_checkpoint
from pserver_trainer.connection import connection_of
from tests.direct import connect, make_tables, new_cores, stored_rows, train


def rows_of(cores):
    return {key: row for core in cores for key, row in stored_rows(core).items()}


def manifest_of(series, step):
    return json.loads(Path(series.path(step), "manifest.json").read_text())


def grown(root, steps=3, keep=9):
    """A full checkpoint at step 1 and increments after it, of a table whose row 0 is minus the step."""
    client, series = connect(new_cores(2)), pserver.Checkpoints(root, keep=keep)
    table = client.table("t", height=1000, dim=1, optimizer=pserver.SGD(lr=1))
    for step in range(1, steps + 1):
        table.push([0], [[1]])
        series.save(client, extra=b"%d" % step)
    return client, table, series


@pytest.mark.parametrize("in_store", [False, True])
@pytest.mark.parametrize("job", [None, "job"])
def test_every_kept_step_loads_as_it_was_on_any_number_of_shards(job, in_store, tmp_path):
    cores, rng = new_cores(2), np.random.default_rng(0)
    client = connect(cores, job)
    series = pserver.Checkpoints(f"memory://{uuid.uuid4().hex}" if in_store else tmp_path, keep=2)
    tables, expected = make_tables(client, height=200), {}
    for step in range(1, 16):
        train(client, tables, [step])
        tables[step % 2].delete(rng.integers(0, 18, 2))
        tables[0].count()  # This brings the commit of a synchronous delete.
        expected[step] = rows_of(cores)
        future = series.save(client, extra=b"%d" % step, wait=step % 3 > 0)
        assert future is None or future.result() is None
        assert series.steps() == [step - 1, step][step == 1 :]
        for kept in series.steps():
            other = connect(others := new_cores(1 + step % 3))
            assert (series.load(other, kept), other.step) == (b"%d" % kept, kept)
            assert rows_of(others) == expected[kept]


def test_an_increment_holds_only_the_changes_until_the_chain_outgrows_a_full_one(tmp_path):
    client, table, series = grown(tmp_path, steps=1, keep=1)
    sizes = []
    for _ in range(4):
        table.push(np.arange(400), np.ones((400, 1)))
        series.save(client)
        manifest = manifest_of(series, client.step)
        sizes.append((manifest["format"], sum(part["rows"] for part in manifest["tables"][0]["parts"])))
    assert sizes == [(2, 400), (2, 400), (2, 400), (1, 1000)]
    assert [path.name for path in tmp_path.iterdir()] == ["000005-step-5"]


def test_an_increment_opens_and_exports_without_shards(tmp_path):
    client, series = connect(new_cores(2)), pserver.Checkpoints(tmp_path / "series")
    table = client.table("t", height=None, dim=1)
    table.assign(np.arange(50), np.ones((50, 1)))
    series.save(client)
    table.delete([3])
    table.assign([4, 99], [[2], [3]])
    series.save(client)
    assert series.steps() == [0] and manifest_of(series, 0)["format"] == 2
    with pserver.open_checkpoint(series.path(0)) as checkpoint:
        assert checkpoint.table("t").pull([2, 3, 4, 99]).tolist() == [[1], [0], [2], [3]]
    assert export_checkpoint(series.path(0), "t", str(tmp_path / "t.npy"), 1) == 50
    assert sorted(np.load(tmp_path / "t.npy")["ids"]) == [0, 1, 2, *range(4, 50), 99]


def test_an_increment_that_hides_a_whole_file_of_its_base_exports(tmp_path):
    client, table, series = grown(tmp_path / "series", steps=1)
    table.assign(np.arange(1000), np.full((1000, 1), 7))
    series.save(client)
    assert manifest_of(series, 1)["format"] == 2
    assert export_checkpoint(series.path(1), "t", str(tmp_path / "t.npy"), 1) == 1000
    assert (np.load(tmp_path / "t.npy") == 7).all()


def remove_folder(folder):
    shutil.rmtree(folder)


def flip_a_bit(folder):
    file = next(folder.glob("parts-*/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")


def cut_the_manifest(folder):
    (folder / "manifest.json").write_text("{")


def save_over_it(folder):
    client = connect(new_cores(1))
    client.table("t", height=1000, dim=1)
    with pytest.raises(pserver.CheckpointError, match="belongs to a series"):
        client.save(folder)
    shutil.rmtree(folder)
    client.save(folder)


@pytest.mark.parametrize("damage", [remove_folder, flip_a_bit, cut_the_manifest, save_over_it])
def test_a_damaged_link_is_named_before_anything_changes(damage, tmp_path):
    client, table, series = grown(tmp_path)
    table.push([0], [[1]])
    damage(Path(series.path(2)))
    with pytest.raises(pserver.CheckpointError, match="000002-step-2"):
        series.load(client, 3)
    assert table.pull([0]).item() == -4
    if damage is not save_over_it:
        assert (series.load(client), table.pull([0]).item()) == (b"1", -1)


@pytest.mark.parametrize("lose", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:1000])])
def test_a_save_does_not_build_on_a_chain_whose_file_is_missing_or_cut_short(lose, tmp_path):
    client, table, series = grown(tmp_path)
    lose(next(Path(series.path(1)).glob("parts-*/*.safetensors")))
    table.push([0], [[1]])
    series.save(client, extra=b"4")
    assert manifest_of(series, 4)["format"] == 1 and series.load(connect(new_cores(1))) == b"4"


def test_after_a_load_of_an_earlier_step_the_last_save_is_the_newest(tmp_path):
    client, table, series = grown(tmp_path)
    series.load(client, 1)
    table.push([0], [[5]])
    series.save(client, extra=b"again")
    other = connect(new_cores(1))
    assert (series.load(other), other.table("t").pull([0]).item()) == (b"again", -6)
    assert (series.load(other, 3), other.table("t").pull([0]).item()) == (b"3", -3)


def test_new_dropped_and_remade_tables_are_saved_whole_beside_the_changes_of_others(tmp_path):
    client, _, series = grown(tmp_path, steps=1)
    for name in ("dropped", "remade"):
        client.table(name, height=None, dim=1).assign([1], [[1]])
    series.save(client)
    client.drop_table("dropped")
    client.drop_table("remade")
    client.table("remade", height=None, dim=2).assign([2], [[2, 2]])
    series.save(client)
    series.load(other := connect(new_cores(1)))
    assert other.tables() == ["remade", "t"] and other.table("remade").contains([1, 2]).tolist() == [
        False,
        True,
    ]
    assert [table["changes_only"] for table in manifest_of(series, 1)["tables"]] == [False, True]


def test_pruning_spares_a_chain_that_is_open_and_the_users_own_files(tmp_path):
    client, _, series = grown(tmp_path, steps=2, keep=1)
    notes = Path(series.path(2), "notes.txt")
    notes.write_text("mine")
    with pserver.open_checkpoint(series.path(2)) as checkpoint:
        series.load(client)
        series.save(client)
        assert checkpoint.table("t").pull([0]).item() == -2
    series.save(client)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"00000{n}-step-2" for n in (2, 3, 4)]
    assert list(notes.parent.iterdir()) == [notes]


def test_an_onlooker_of_asynchronous_training_keeps_as_many_as_a_trainer_would(tmp_path):
    cores, series = new_cores(2), pserver.Checkpoints(tmp_path, keep=3)
    table = connect(cores).table("t", height=100, dim=1)
    for _ in range(4):
        table.push([0], [[1]])
        series.save(connect(cores))
    assert series.steps() == [2, 3, 4]


def test_of_two_saves_at_once_neither_replaces_the_other(tmp_path):
    client, _, series = grown(tmp_path, steps=1)
    transport = connection_of(client).transport

    def save_first(shard, request):
        if request.HasField("freeze"):
            transport.before = lambda *_: None
            other = connect(transport.cores)
            other.table("t").push([0], [[1]])
            series.save(other, extra=b"first")
            series.save(other, extra=b"built on the first")

    transport.before = save_first
    with pytest.raises(pserver.CheckpointError, match="another save"):
        series.save(client)
    assert series.load(connect(new_cores(1))) == b"built on the first"


def test_a_save_that_starts_again_first_frees_the_space_of_its_earlier_try(tmp_path):
    client, series, tries = connect(cores := new_cores(1)), pserver.Checkpoints(tmp_path), []
    client.table("t", height=4, dim=1)

    def lose_the_first_view(shard, request):
        if request.HasField("read_view"):
            tries.append(len(list(tmp_path.glob("*/parts-*"))))
            if len(tries) == 1:
                cores[0].end_views_of(["t"])

    connection_of(client).transport.before = lose_the_first_view
    series.save(client)
    assert tries == [1, 1] and series.steps() == [0]


def test_shards_that_have_come_back_empty_cannot_push_out_the_real_checkpoints(tmp_path):
    _, _, series = grown(tmp_path, steps=1, keep=1)
    with pytest.raises(pserver.CheckpointError, match="the shards have no tables"):
        series.save(other := connect(new_cores(1)))
    assert series.load(other) == b"1"


def test_neither_a_half_copied_series_nor_a_single_checkpoint_passes_for_a_new_series(tmp_path):
    client, _, series = grown(tmp_path)
    with pytest.raises(pserver.CheckpointError, match="is a series"):
        client.load(tmp_path)
    with pytest.raises(pserver.CheckpointError, match="is a single checkpoint"):
        pserver.Checkpoints(series.path(1)).steps()
    shutil.rmtree(series.path(1))
    with pytest.raises(pserver.CheckpointError, match="lacks a checkpoint that it builds on"):
        series.steps()


def test_an_empty_series_says_so(tmp_path):
    series = pserver.Checkpoints(tmp_path / "new")
    assert series.steps() == []
    with pytest.raises(pserver.CheckpointError, match="no whole checkpoint"):
        series.load(connect(new_cores(1)))
    with pytest.raises(pserver.CheckpointError, match="no checkpoint of step 3; it has none"):
        series.path(3)
