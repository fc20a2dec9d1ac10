"""What a shard does about readers of frozen views that are slow, dead or too many."""

import gc
import time
import weakref

import numpy as np
import pytest

from pserver.shard.core import views
from pserver.shard.core.dispatch import forget_idle_clients, handle
from pserver.shard.tables.budget import SPARE_BYTES
from pserver.shard.tables.table import Table
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY, decode_records
from tests.direct import connect, new_cores

HEIGHT = 1000
ALL, ONES = np.arange(HEIGHT), np.ones((HEIGHT, 8))


@pytest.fixture
def core():
    return new_cores(1)[0]


@pytest.fixture
def table(core):
    return connect([core]).table("t", height=HEIGHT, dim=8)


def freeze(core, reader, now=0.0, **options):
    return handle(core, pb.Request(freeze=pb.Freeze(reader=reader, **options)), EMPTY, now)[0]


def read(core, frozen, piece=1, now=0.0):
    """The values of a piece, or why there are none."""
    request = pb.Request(read_view=pb.ReadView(key=frozen.view.key, piece=piece))
    reply, payload = handle(core, request, EMPTY, now)
    if reply.HasField("failure"):
        assert reply.failure.code == pb.Failure.VIEW_LOST
        return reply.failure.message
    return decode_records(reply.records, payload)["values"]


def test_each_reader_sees_its_own_step_and_may_ask_for_a_piece_again(core, table):
    frozen = []
    for number in (1, 2, 3):
        table.assign(ALL, number * ONES)
        frozen.append(freeze(core, number))
    table.assign(ALL, 9 * ONES)
    for number in (2, 1, 3, 2):
        assert (read(core, frozen[number - 1]) == number * ONES).all()


def test_a_late_copy_of_a_freeze_never_shows_a_later_step_in_place_of_the_first(core, table):
    unread, begun = freeze(core, 1), freeze(core, 2)
    read(core, begun)
    table.assign(ALL, ONES)
    freeze(core, 1), freeze(core, 2)
    assert isinstance(read(core, unread), str) and not read(core, begun).any()


def test_the_reader_with_the_most_copies_loses_its_view_and_no_write_waits(core, table, monkeypatch):
    monkeypatch.setattr(views, "FREE_BYTES", 0)
    core.catalog.budget.limit = core.catalog.budget.used + 2 * 50_000
    slow = freeze(core, 1)
    table.assign(ALL, ONES)
    assert core.views.are_crowded
    later = freeze(core, 2)
    table.assign(ALL[:500], 2 * ONES[:500])
    assert "no memory" in read(core, slow) and (read(core, later) == 1).all()
    assert (table.pull([0, 999]) == [[2], [1]]).all()


def test_a_copy_that_finds_no_memory_costs_the_view_and_not_the_write(core, table, monkeypatch):
    frozen = freeze(core, 1)

    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Table, "records", fail)
    table.assign(ALL, ONES)
    assert "no memory" in read(core, frozen) and (table.pull(ALL) == 1).all()


def test_a_view_gives_way_to_a_change_that_needs_its_memory(core, table, monkeypatch):
    frozen, client = freeze(core, 1), connect([core])
    table.assign(ALL, ONES)
    monkeypatch.setattr(views, "FREE_BYTES", 0)
    monkeypatch.setattr(
        core.catalog.budget, "_available", lambda: SPARE_BYTES + (0 if core.views else 1 << 30)
    )
    client._connection.shards.step_timeout = 60
    client.table("new", height=HEIGHT, dim=8)
    assert "no memory" in read(core, frozen)


def test_silent_readers_lose_their_views_and_so_make_room_for_others(core, table):
    first, *_ = (freeze(core, reader) for reader in range(views.MAX_VIEWS))
    assert freeze(core, 99).failure.code == pb.Failure.BUSY
    assert not freeze(core, 99, now=views.SILENT_SECONDS + 1).HasField("failure")
    assert "asked for nothing" in read(core, first)
    forget_idle_clients(core, 3 * views.SILENT_SECONDS)
    assert not core.views and not core.catalog.get("t").rows.watchers


def test_a_drop_frees_its_table_and_ends_only_the_views_that_need_it(core, table):
    client = connect([core])
    client.table("dropped", height=1, dim=1)
    dropped = weakref.ref(core.catalog.get("dropped"))
    of_all, of_one = freeze(core, 1), freeze(core, 2, tables=["t"])
    client.drop_table("dropped")
    gc.collect()
    assert dropped() is None and "dropped or loaded" in read(core, of_all)
    assert len(read(core, of_one)) == HEIGHT


def test_feeds_that_nobody_reads_leave_views_for_saves(core, table, tmp_path):
    for reader in range(views.MAX_VIEWS):
        freeze(core, reader, now=time.monotonic(), values_only=True, track=True)
    connect([core]).save(tmp_path)
    assert (
        len(core.views) == views.MAX_VIEWS - views.KEPT_FROM_FEEDS and (tmp_path / "manifest.json").exists()
    )
