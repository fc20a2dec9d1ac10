"""Saving some of the tables, and loading into a table with another spec."""

import copy

import numpy as np
import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores
from tests.reference import same_bits
from tests.support import column, plain_table

SPEC = {"height": 12, "dim": 2, "optimizer": pserver.Adagrad(lr=0.5), "init": pserver.Normal(seed=3)}
ONES = np.ones((3, 2))


def new_table(shards, **changes):
    client = connect(new_cores(shards))
    return client, client.table("t", **SPEC | changes)


@pytest.mark.parametrize("saved", [{}, {"expire_after": 50}, {"placement": "hash"}])
@pytest.mark.parametrize(
    "target",
    [
        {"height": 30},
        {"height": 30, "placement": "hash"},
        {"height": None},
        {"expire_after": 70},
        {"expire_after": None},
        {"height": 30, "expire_after": 70},
    ],
)
def test_a_loaded_table_is_as_if_it_had_had_its_new_spec_from_the_start(tmp_path, monkeypatch, saved, target):
    monkeypatch.setattr("pserver_trainer.checkpoint.first_rows.ROW_FILE_BYTES", 100)
    (saver, before), (loader, loaded), (_, twin) = (
        new_table(2, **saved),
        new_table(3, **target),
        new_table(1, **target),
    )
    ids = np.arange(target.get("height", 12) or 30)
    for table in (before, twin):
        table.push([0, 5, 11], ONES)
    saver.save(tmp_path)
    loaded.push(ids, np.ones((len(ids), 2)))  # The load must undo this, in the rows that it lacks too.
    loader.load(tmp_path)
    for _ in range(2):
        assert same_bits(loaded.pull(ids), twin.pull(ids))
        for table in (loaded, twin):
            table.push(ids, np.full((len(ids), 2), 3))


def test_ages_are_kept_under_another_expiry_and_begin_at_the_load_if_there_were_none(tmp_path):
    def after_loading(saved, steps):
        saver, table = new_table(2, height=None, expire_after=saved)
        for row in range(4):
            table.push([row], ONES[:1])
        saver.save(tmp_path)
        loader, table = new_table(2, height=None, expire_after=2)
        loader.load(tmp_path)
        for _ in range(steps):
            table.push([], ONES[:0])
        return sorted(row for ids, _ in table.scan() for row in ids)

    assert [after_loading(9, steps) for steps in range(3)] == [[2, 3], [3], []]
    assert [after_loading(None, steps) for steps in range(3)] == [[0, 1, 2, 3], [0, 1, 2, 3], []]


def test_the_decay_is_that_of_the_table_that_is_loaded_into(tmp_path):
    saver, table = new_table(1, optimizer=pserver.SGD(lr=1), init=pserver.Zeros())
    table.assign([0], [[8, 8]])
    saver.save(tmp_path)
    loader, table = new_table(1, optimizer=pserver.SGD(lr=1, decay=0.5))
    loader.load(tmp_path)
    table.push([0], [[0, 0]])
    assert table.pull([0]).tolist() == [[4, 4]]


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        ({}, {"height": 11}, "height 11, which cannot hold the saved one, 12"),
        ({"height": None}, {}, "height 12, which cannot hold the saved one, None"),
        ({}, {"height": 30, "admit_after": 2}, "admit_after is 2, not 1"),
        ({"expire_after": 5}, {"init": pserver.Zeros()}, "init is Zeros"),
        ({}, {"optimizer": pserver.Adagrad(eps=1, decay=0.1)}, "optimizer is Adagrad"),
    ],
)
def test_a_table_that_would_not_read_as_the_saved_one_is_refused(tmp_path, saved, target, message):
    new_table(1, **saved)[0].save(tmp_path)
    with pytest.raises(pserver.CheckpointError, match=message):
        new_table(1, **target)[0].load(tmp_path)


def test_a_checkpoint_of_some_tables_rewinds_no_other(client, tmp_path):
    mine, theirs = plain_table(client, "mine"), plain_table(client, "theirs")
    client.save(tmp_path, tables=[mine, "mine"])
    client.push({mine: ([0], [[1]]), theirs: ([0], [[1]])})
    client.load(tmp_path)
    assert (column(mine)[0], column(theirs)[0]) == (0, -1)
    with pytest.raises(pserver.TableNotFound, match="no table 'yours'"):
        client.save(tmp_path, tables="yours")
    with pserver.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.tables() == ["mine"]


def test_late_copies_of_a_loads_rows_do_not_put_first_values_over_saved_ones(tmp_path):
    saver, saved = new_table(1, expire_after=50)
    saved.push([0, 5, 11], ONES)
    saver.save(tmp_path)
    loader, loaded = new_table(1)
    transport, sent = connection_of(loader).transport, []
    ask = transport._ask

    def ask_with_late_copies(shard, message):
        if message.request.HasField("restore"):
            sent.append(copy.deepcopy(message))
        for late in reversed(sent) if message.request.HasField("end_load") else ():
            ask(shard, late)
        return ask(shard, message)

    transport._ask = ask_with_late_copies
    loader.load(tmp_path)
    assert len(sent) == 2 and same_bits(loaded.to_dense(), saved.pull(range(12)))
