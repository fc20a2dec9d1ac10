"""`table.changes`, against a copy that is kept up by it alone."""

import numpy as np
import pytest

import pserver
from pserver.shard.core import frozen_view
from pserver.shard.tables import history
from tests.direct import connect, make_tables, new_cores, train, without_views


def stored(table):
    return {int(key): row.tobytes() for ids, rows in table.scan() for key, row in zip(ids, rows, strict=True)}


def follow(copy, changes, between=lambda: None):
    """Apply the changes to `copy`, and return the ids that they name."""
    named = []
    for ids, values, removed in changes:
        named += [*ids.tolist(), *removed.tolist()]
        copy.update(zip(ids.tolist(), map(np.ndarray.tobytes, values), strict=True))
        for key in removed.tolist():
            copy.pop(key, None)
        between()
    assert len(named) == len(set(named))
    return set(named)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("job", [None, "job"])
def test_a_copy_equals_its_table_at_each_cursor_though_writes_go_on_meanwhile(job, seed, monkeypatch):
    monkeypatch.setattr(frozen_view, "ROW_FILE_BYTES", 64)
    rng, cores = np.random.default_rng(seed), new_cores(1 + seed % 3)
    client = connect(cores, job)
    tables = [*make_tables(client), client.table("plain", height=None, dim=2)]
    for table in (table for core in cores for table in core.catalog):
        table.rows_per_piece = 2

    def write():
        table, kind = tables[rng.integers(3)], rng.integers(5)
        ids = rng.integers(0, 12, 3)
        if kind == 0:
            table.delete(ids)
        elif kind == 1:
            table.assign(ids, rng.standard_normal((3, 2)))
        else:
            train(client, tables, [rng.integers(10**6)], count=4)

    copies, cursors = [{} for _ in tables], [None for _ in tables]
    for _ in range(25):
        for _ in range(rng.integers(4)):
            write()
        which = rng.integers(3)
        expected, changes = stored(tables[which]), tables[which].changes(cursors[which])
        follow(copies[which], changes, write)
        cursors[which] = changes.cursor
        assert copies[which] == expected
    assert not any(len(core.views) for core in cores)


def test_changes_name_only_what_was_written_deleted_or_has_expired():
    client = connect(new_cores(2))
    table = client.table("t", height=None, dim=1, expire_after=3)
    table.push(np.arange(1000), np.ones((1000, 1)))
    table.push(np.arange(10, 1000), np.ones((990, 1)))
    copy, first = {}, table.changes()
    assert len(follow(copy, first)) == 1000
    second = table.changes(first.cursor)
    assert follow(copy, second) == set()
    table.delete([500])
    table.push([600], [[1]])
    table.push([2000], [[1]])
    for cursor in (first.cursor, second.cursor):
        assert follow(copy, table.changes(cursor)) == {*range(10), 500, 600, 2000}
    assert copy == stored(table)


def test_a_cursor_that_cannot_be_served_in_full_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "KEPT_REMOVALS", 2)
    client = connect(new_cores(2))
    table, other = (client.table(name, height=None, dim=1) for name in "ab")

    def cursor_of(table):
        follow({}, changes := table.changes())
        return changes.cursor

    table.assign(np.arange(100), np.ones((100, 1)))
    client.save(tmp_path)
    for lose_track in (lambda: client.load(tmp_path), lambda: table.delete(np.arange(100))):
        cursor = cursor_of(table)
        lose_track()
        with pytest.raises(pserver.CursorExpired, match="since=None"):
            table.changes(cursor)
    with pytest.raises(pserver.CursorExpired):
        table.changes(cursor_of(other))


def test_a_view_that_is_lost_midway_gives_no_cursor():
    client = connect(new_cores(1))
    changes = client.table("t", height=4, dim=1).changes()
    client.drop_table("t")
    with pytest.raises(pserver.CursorExpired, match="dropped or loaded"):
        list(changes)
    with pytest.raises(ValueError, match="iterate over all"):
        _ = changes.cursor


def test_changes_that_are_dropped_unread_free_their_view():
    (core,) = cores = new_cores(1)
    changes = connect(cores).table("t", height=4, dim=1).changes()
    assert len(core.views) == 1
    del changes
    assert len(core.views) == 0


@pytest.mark.parametrize(("since", "error"), [("", ValueError), ("é?", ValueError), (7, TypeError)])
def test_what_is_no_cursor_is_refused(since, error):
    with pytest.raises(error, match="table 't': since is"):
        connect(new_cores(1)).table("t", height=4, dim=1).changes(since)


def test_old_shards_are_named_as_the_cause():
    with pytest.raises(pserver.PServerError, match="too old for changes"):
        without_views(connect(new_cores(1))).table("t", height=4, dim=1).changes()
