"""What a table may cost, and what a shard does when it has no more."""

import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import pserver
from pserver.shard.core.dispatch import handle
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver.shard.tables.table import Gradient
from pserver_kernels.cpu import blocks, index
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.footprint import footprint, most_growth
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores
from tests.support import plain_table

GROWING = [{}, {"expire_after": 3}, {"admit_after": 2}]


def limited(shards, limit):
    cores = new_cores(shards)
    for core in cores:
        core.catalog.budget.limit = limit
    return cores


def push_new(table, first, count):
    table.push(np.arange(first, first + count), np.ones((count, table.dim)))


@pytest.mark.parametrize("fields", GROWING, ids=str)
def test_no_write_adds_more_than_the_bound_that_clients_reserve(fields):
    spec = TableSpec("t", None, 16, "float32", pserver.Adam(), pserver.Zeros(), **fields)
    for held in (0, 1, 40_000, 43_000, 10**6, 10**9):
        for count in (1, 1000, 10**6):
            grown = footprint(spec, held + count, held + count) - footprint(spec, held, held)
            assert 0 < grown <= most_growth(spec, count)


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
@pytest.mark.parametrize("fields", GROWING, ids=str)
def test_applying_allocates_nothing_that_the_table_keeps(monkeypatch, job, fields):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 14)
    (core,) = cores = new_cores(1)
    client, allocated, applying = connect(cores, job), [], []
    table = plain_table(client, height=None, dim=4, **fields)

    def watched(function, note):
        return lambda *arguments: (note(), function(*arguments))[1]

    for module, name in ((blocks, "Pages"), (index, "lasting_bytes")):
        monkeypatch.setattr(
            module, name, watched(getattr(module, name), lambda: allocated.append(bool(applying)))
        )
    step = core.catalog.get("t").step

    def stepping(*arguments, **options):
        applying.append(True)
        step(*arguments, **options)
        applying.clear()

    monkeypatch.setattr(core.catalog.get("t"), "step", stepping)
    for number in range(30):
        push_new(table, 700 * number, 900 if number % 2 else 3000)
    assert table.count() and len(allocated) > 60 and not any(allocated)


@pytest.mark.parametrize("fields", [*GROWING, {"admit_after": 2, "expire_after": 3}], ids=str)
@pytest.mark.parametrize("dim", [1, 64])
def test_a_table_has_room_exactly_when_reserving_allocates_nothing(monkeypatch, fields, dim):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 13)
    (core,) = cores = new_cores(1)
    plain_table(connect(cores), height=None, dim=dim, **fields)
    table, rng, answers = core.catalog.get("t"), np.random.default_rng(0), set()

    def allocated():
        indexes = [slot_map._index for slot_map in (table.rows, table.waiting) if slot_map]
        sizes = [(each._records.capacity, [*map(len, each._entries)]) for each in indexes]
        return table.store.capacity, sizes

    for step in range(300):
        batches = [rng.integers(0, 10_000, rng.integers(step // 3 + 2)) for _ in range(1 + step % 3)]
        before, has_room = allocated(), table.has_room(batches, sum(map(len, batches)))
        table.reserve(batches, batches)
        assert has_room == (allocated() == before)
        answers.add(has_room)
        before, ids = allocated(), np.unique(np.concatenate(batches))
        table.step([Gradient(ids, table.store.stage(np.ones((len(ids), dim), "f4")))], 1, 1)
        assert allocated() == before
    assert answers == {False, True}


def test_a_write_that_allocates_nothing_does_not_map_the_spare():
    (core,) = cores = new_cores(1)
    table = plain_table(connect(cores), height=None)
    push_new(table, 0, 10)
    with mock.patch.object(core.catalog.budget, "keeping_spare") as keeping_spare:
        push_new(table, 10, 10)
        assert not keeping_spare.called
        push_new(table, 20, 10_000)
        assert keeping_spare.called


def test_a_table_that_expiry_has_not_kept_small_is_told_a_remedy_that_works():
    client = connect(limited(1, 1 << 20))
    table = plain_table(client, height=None, dim=16, expire_after=50)
    with pytest.raises(pserver.OutOfSpace, match="push steps with no new ids, even empty ones"):
        for step in range(50):
            push_new(table, 1000 * step, 1000)
    while table.count() > 1000 * (step - 1):
        table.push([], [])
    push_new(table, 10**6, 1000)
    assert (table.pull(np.arange(1000) + 10**6) == -1).all()


def test_refused_writes_sweep_the_table_once_for_each_step():
    (core,) = cores = limited(1, 1 << 20)
    table = plain_table(connect(cores), height=None, dim=16, expire_after=50)
    push_new(table, 0, 1000)
    with mock.patch.object(core.catalog.get("t"), "sweep") as sweep:
        for _ in range(3):
            with pytest.raises(pserver.OutOfSpace):
                push_new(table, 1000, 50_000)
    assert sweep.call_count == 1


def test_growth_stops_before_the_machine_or_the_container_is_full():
    (core,) = cores = new_cores(1)
    budget = core.catalog.budget
    budget._available = lambda: (129 << 20) - budget.used
    table = plain_table(connect(cores), height=None, dim=16)
    with pytest.raises(pserver.OutOfSpace, match="machine, container or ulimit has no more"):
        for step in range(50):
            push_new(table, 1000 * step, 1000)
    push_new(table, 0, 1000)
    budget._available = lambda: 1 << 30
    push_new(table, 10**6, 1000)


def test_memory_that_one_writer_has_been_promised_goes_to_no_other():
    cores = limited(2, 1 << 20)
    first, second, refused = connect(cores), connect(cores), []
    table, other = plain_table(first, height=None, dim=16), second.table("t")

    def fill_up(shard, request):
        if shard == 1 and request.write.promised and not refused:
            with pytest.raises(pserver.OutOfSpace) as caught:
                for step in range(1000):
                    push_new(other, 10**6 + 100 * step, 100)
            refused.append(caught.value)

    connection_of(first).transport.before = fill_up
    push_new(table, 0, 8000)
    assert refused and (table.pull(np.arange(8000)) == -1).all()
    assert all(core.catalog.budget.used <= 1 << 20 for core in cores)


def test_attaching_to_a_table_describes_no_other():
    cores, listed = new_cores(1), []
    client = connect(cores)
    for number in range(20):
        plain_table(client, str(number))

    def count_tables(shard, request):
        if request.HasField("describe"):
            listed.append(len(handle(cores[0], request, EMPTY, 0.0)[0].info.tables))

    connection_of(client).transport.before = count_tables
    client.table("7").count()
    plain_table(client, "new")
    client.drop_table("3")
    assert len(listed) > 3 and max(listed) == 1


def test_a_table_that_is_dropped_after_a_snapshot_in_mid_round_is_freed():
    (core,) = cores = new_cores(1)
    client = connect(cores, "job")
    plain_table(client).push([0], [[1]])
    (_, parts, view, _), table = core.freeze(), weakref.ref(core.catalog.get("t"))
    assert parts
    while view.take():
        pass
    client.drop_table("t")
    gc.collect()
    assert table() is None


async def test_a_pull_is_sized_by_all_its_tables():
    (core,) = cores = new_cores(1)
    client = connect(cores)
    plain_table(client, "narrow", dim=1)
    plain_table(client, "wide", dim=1 << 16)
    runner, threads = Runner(core, None, Stats()), []
    pull = pb.Pull(rows=[pb.Rows(table="narrow", count=1), pb.Rows(table="wide", count=100)])

    def allocate(size):
        threads.append(threading.current_thread())
        return np.empty(size, np.uint8)

    await runner.execute(pb.Request(pull=pull), np.zeros(800, np.uint8), allocate)
    await runner.close()
    assert threads and threading.current_thread() not in threads
