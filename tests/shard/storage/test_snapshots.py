import contextlib
import itertools

import numpy as np
import pytest

import pserver
from pserver.shard.core import frozen_view, shard
from pserver.shard.core.dispatch import handle
from pserver.shard.core.shard import ShardCore
from pserver.shard.storage.progress import Progress
from pserver.shard.storage.snapshots import read_snapshot
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from tests.direct import (
    catalog,
    connect,
    contents,
    make_tables,
    open_storage,
    recovered,
    take_snapshot,
    train,
)

pytestmark = pytest.mark.usefixtures("quick_storage")


@pytest.fixture
def storage(tmp_path, quick_storage):
    opened = open_storage(tmp_path / "data")
    yield opened
    opened.close()


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
def test_a_snapshot_is_exact_while_steps_admission_and_expiry_go_on(storage, tmp_path, monkeypatch, job):
    monkeypatch.setattr(frozen_view, "ROW_FILE_BYTES", 256)
    client, steps = connect([storage.core], job), itertools.count()
    tables = make_tables(client, height=200)
    for table in storage.core.catalog:
        table.rows_per_piece = 5

    def step():
        train(client, tables, [number := next(steps)], count=40)
        if number % 5 == 0:
            tables[1].assign([number, 1000 + number], np.ones((2, 2)))

    for number in range(1, 4):
        for _ in range(6):
            step()
        frozen, first = contents(storage.core), client.step
        take_snapshot(storage, between=step)
        assert client.step > first + 8, "every row that was live at the start has had time to expire"
        alone = ShardCore(catalog(), storage.core.lineage)
        read_snapshot(tmp_path / "data" / f"snapshot-{number:08d}", alone, 0.0, Progress())
        assert contents(alone) == frozen
    assert {key[:2] for key in frozen[-1]} == {("dense", 1), ("sparse", 1), ("sparse", 2)}
    storage.close()
    assert recovered(tmp_path / "data") == contents(storage.core)


def test_snapshots_bound_the_log(tmp_path):
    storage, sizes = open_storage(tmp_path / "data", log_limit=5000), []
    client = connect([storage.core])
    tables = make_tables(client)
    for step in range(150):
        train(client, tables, [step])
        if storage.wants_snapshot():
            take_snapshot(storage)
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "data").glob("log-*")))
    storage.close()
    assert 4000 < max(sizes) <= 5000 and storage.log.written > 8 * 5000
    assert len(list((tmp_path / "data").glob("snapshot-*"))) == 1
    assert recovered(tmp_path / "data") == contents(storage.core)


def test_writes_wait_for_a_slow_disk_rather_than_pile_up_copies(storage, monkeypatch):
    monkeypatch.setattr(shard, "_MAX_BACKLOG", 1000)
    client = connect([storage.core])
    table = client.table("t", height=1000, dim=8, optimizer=pserver.SGD(lr=1))
    writer = storage.begin_snapshot()
    table.push(np.arange(100), np.ones((100, 8)))
    with pytest.raises(pserver.OutcomeUnknown, match="a snapshot is waiting for the disk"):
        table.push(np.arange(100, 200), np.ones((100, 8)))
    assert writer.view.backlog == 100 * (8 + 32) + frozen_view._BATCH_BYTES
    while writer.view.take():
        pass
    client.close()
    assert (table.pull(np.arange(200)) == -1).all()


def test_a_table_that_is_dropped_ends_the_snapshot_and_loses_nothing(storage, tmp_path):
    client = connect([storage.core])
    train(client, make_tables(client), range(3))
    writer = storage.begin_snapshot()
    writer.write(writer.view.take())
    client.drop_table("sparse")
    assert writer.view.abandoned and writer.view.take() is None
    storage.close()
    assert recovered(tmp_path / "data") == contents(storage.core)


def test_a_refused_write_is_not_taken_for_an_applied_one_after_a_snapshot(storage, tmp_path):
    write = pb.Request(write=pb.Write(writer=7, number=1, rows=[pb.Rows(table="missing")]))
    handle(storage.core, pb.Request(register=pb.Register(writer=7)), EMPTY, 0.0)
    assert handle(storage.core, write, EMPTY, 0.0)[0].failure.code == pb.Failure.TABLE_NOT_FOUND
    take_snapshot(storage)
    storage.close()
    restarted = open_storage(tmp_path / "data")
    assert handle(restarted.core, write, EMPTY, 0.0)[0].failure.code == pb.Failure.TABLE_NOT_FOUND
    restarted.close()


def test_a_scan_fails_rather_than_leave_out_rows_that_a_restart_has_moved(storage, tmp_path):
    """A snapshot has no gap where rows were deleted, so the cursor would skip as many."""
    cores = [storage.core]
    table = connect(cores).table("t", height=None, dim=1, optimizer=pserver.SGD(lr=1), init=pserver.Zeros())
    table.assign(np.arange(20), np.ones((20, 1)))
    table.delete([0, 1])
    storage.core.catalog.get("t").rows_per_piece = 5
    take_snapshot(storage)
    next(chunks := table.scan())
    storage.close()
    with contextlib.closing(open_storage(tmp_path / "data")) as restarted:
        cores[0] = restarted.core
        with pytest.raises(pserver.PServerError, match="reordered the rows during the scan"):
            next(chunks)
        assert sorted(np.concatenate([ids for ids, _ in table.scan()])) == list(range(2, 20))
