"""A copy of a request may arrive at any later time, and must then change nothing."""

import numpy as np
import pytest

import pserver
from pserver.shard.core.dispatch import handle
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.connection import connection_of
from tests.direct import connect, contents, make_tables, new_cores, open_storage, take_snapshot, train

CHANGES = ("bind", "create_table", "drop_table", "begin_load", "end_load")


def recorded(cores, copies):
    """A client whose requests of the kinds in CHANGES are added to `copies`."""
    client = connect(cores)

    def record(shard, request):
        if request.WhichOneof("operation") in CHANGES:
            copies.append((shard, request))

    connection_of(client).transport.before = record
    return client


def check_copies_change_nothing(cores, copies):
    assert copies
    for shard, request in copies:
        before = contents(cores[shard])
        handle(cores[shard], request, EMPTY, 0.0)
        assert contents(cores[shard]) == before, request


@pytest.mark.parametrize("recovery", ["log", "snapshot"])
def test_late_creates_and_drops_change_nothing_even_after_a_restart(tmp_path, quick_storage, recovery):
    storages = [open_storage(tmp_path / str(shard), shard, 2) for shard in range(2)]
    cores, copies = [storage.core for storage in storages], []
    client = recorded(cores, copies)
    for action in [
        lambda: client.drop_table("dense"),
        lambda: train(client, make_tables(client), range(2)),
        lambda: client.save(tmp_path / "saved"),
        lambda: client.drop_table("dense"),
        lambda: train(client, make_tables(client, height=20), range(2)),
        lambda: client.drop_table("sparse"),
        lambda: client.drop_table("dense"),
        lambda: client.load(tmp_path / "saved"),
        lambda: client.drop_table("sparse"),
    ]:
        action()
        for shard, storage in enumerate(storages):
            if recovery == "snapshot":
                take_snapshot(storage)
            storage.close()
            storages[shard] = open_storage(tmp_path / str(shard), shard, 2)
            cores[shard] = storages[shard].core
        check_copies_change_nothing(cores, copies)
    assert [[table.spec.name for table in core.catalog] for core in cores] == [["dense"]] * 2
    for storage in storages:
        storage.close()


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
@pytest.mark.parametrize("recovery", ["log", "snapshot"])
def test_a_late_delete_spares_rows_that_were_written_since(tmp_path, quick_storage, recovery, job):
    storage, copies = open_storage(tmp_path), []

    def record(_, request):
        if any(rows.delete for rows in [*request.write.rows, *request.part.rows]):
            copies.append(request)

    client = connect([storage.core], job, before=record)
    ids = np.arange(12)
    for table in make_tables(client):
        table.delete(ids)
        table.assign(ids, np.ones((12, 2)))
        assert table.pull(ids).all()
    if recovery == "snapshot":
        take_snapshot(storage)
    before = contents(storage.core)
    storage.close()
    storage = open_storage(tmp_path)
    assert len(copies) == 2
    for request in copies:
        reply, _ = handle(storage.core, request, ids.view(np.uint8), 0.0)
        storage.core.catch_up()
        assert not reply.HasField("failure") and contents(storage.core) == before
    storage.close()


def test_a_create_that_was_given_up_cannot_arrive_after_a_drop():
    cores, copies = new_cores(2), []

    def unreachable(shard, request):
        if request.HasField("create_table"):
            copies.append((shard, request))
            if shard == 1 and not request.create_table.check_only:
                raise pserver.ShardUnavailable("no answer")

    with pytest.raises(pserver.ShardUnavailable):
        connect(cores, before=unreachable).table("t", height=2, dim=1)
    recorded(cores, copies).drop_table("t")
    check_copies_change_nothing(cores, copies)


@pytest.mark.parametrize("dropped", ["t", "other"])
@pytest.mark.parametrize("position", range(4))
def test_a_create_that_meets_a_drop_still_reaches_every_shard(dropped, position):
    cores, creates = new_cores(2), []
    client, other = connect(cores), connect(cores)
    other.table("other", height=2, dim=1)

    def drop_meanwhile(shard, request):
        if request.HasField("create_table"):
            if len(creates) == position:
                other.drop_table(dropped)
            creates.append(request)

    connection_of(client).transport.before = drop_meanwhile
    connection_of(client).shards.step_timeout = 60  # It bounds the retries, which a busy machine makes slow.
    table = client.table("t", height=2, dim=1)
    assert len(creates) > 4 and np.array_equal(table.pull([0, 1]), [[0], [0]])


def test_a_drop_that_meets_a_drop_and_a_create_leaves_no_part_of_a_table():
    cores, asked = new_cores(2), []
    client, other = connect(cores), connect(cores)
    other.table("t", height=2, dim=1)

    def remake_meanwhile(shard, request):
        if request.HasField("describe") and shard == 1 and not asked:
            asked.append("describe")
            other.drop_table("t")
        elif request.HasField("drop_table") and asked == ["describe"]:
            asked.append("drop")
            other.table("t", height=2, dim=1)

    connection_of(client).transport.before = remake_meanwhile
    client.drop_table("t")
    assert asked == ["describe", "drop"] and [core.catalog.find("t") for core in cores] == [None, None]


def test_a_late_reset_does_not_empty_a_cluster_that_has_been_mended_again(tmp_path):
    cores, copies = new_cores(2), []
    client = recorded(cores, copies)
    train(client, make_tables(client), range(2))
    client.save(tmp_path)
    for _ in range(2):
        cores[1] = new_cores(2)[1]
        client.load(tmp_path)
    assert sum(request.bind.reset for _, request in copies) == 4
    check_copies_change_nothing(cores, copies)
