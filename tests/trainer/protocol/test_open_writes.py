"""A write that was left open is applied exactly once, whatever comes between: a full shard, a save, a load, a close."""

import os
import signal
import threading

import numpy as np
import pytest

import pserver
from pserver import aio
from pserver_proto import shard_pb2 as pb
from pserver_trainer.checkpoint.load import loading
from tests.direct import connect, new_cores
from tests.support import column, plain_table, run_ranks
from tests.trainer.protocol.test_errors import MODES, ONES, FullJournal, failing


def outage(client):
    """Shard 1 gets no write, and everything else."""
    return failing(
        client,
        pserver.ShardUnavailable("no answer"),
        lambda shard, request: shard == 1 and (request.part.rows or request.write.rows or request.join.fence),
    )


def interrupted_while_waiting(client, push):
    """The rank's part stays on the shards, so that one thread can play two ranks."""
    with failing(client, KeyboardInterrupt(), lambda _, request: request.HasField("poll")):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            push()


@pytest.fixture
def two_ranks():
    (core,) = cores = new_cores(1)
    clients = [connect(cores, "job", rank=rank, world_size=2) for rank in range(2)]
    return core, clients, [plain_table(client, height=None) for client in clients]


@pytest.mark.parametrize("shard_is_back", [True, False])
def test_a_rank_that_closes_sends_it_and_can_be_restarted(shard_is_back, caplog):
    cores = new_cores(2)
    client = connect(cores, "job")
    table = plain_table(client, height=2)
    with outage(client):
        with pytest.raises(pserver.OutcomeUnknown):
            table.push([0, 1], ONES)
        if not shard_is_back:
            client.close()
    if shard_is_back:
        client.close()
    assert "stays in its job" in caplog.text and not cores[0].rounds.job.members[0].left
    restarted = connect(cores, "job")
    assert (restarted.step, column(restarted.table("t"))) == ((1, [-1, -1]) if shard_is_back else (0, [0, 0]))


def test_an_asynchronous_close_finishes_it_and_can_be_called_again_until_it_has():
    cores = new_cores(2)
    client = connect(cores)
    table = plain_table(client, height=2)
    with outage(client):
        with pytest.raises(pserver.OutcomeUnknown):
            table.push([0, 1], ONES)
        with pytest.raises(pserver.ShardUnavailable, match="has changed nothing"):
            client.close()
    client.close()
    assert column(connect(cores, "next job").table("t")) == [-1, -1]


def test_an_asynchronous_close_stays_open_while_a_job_keeps_its_write_out():
    cores = new_cores(2)
    client = connect(cores)
    table = plain_table(client, height=2)
    with outage(client), pytest.raises(pserver.OutcomeUnknown):
        table.push([0, 1], ONES)
    closes = []
    client._connection.transport.close = lambda: closes.append(True)
    job = connect(cores, "job")
    with pytest.raises(pserver.JobConflict):
        client.close()
    assert not closes
    job.close()
    client.close()
    assert closes and column(connect(cores).table("t")) == [-1, -1]


@pytest.mark.slow
async def test_so_can_the_close_of_asyncio(tmp_path):
    with pserver.LocalCluster(2, data_dir=tmp_path) as cluster:
        client = await aio.connect(cluster.addresses, timeout=1)
        table = await client.table("t", height=2, dim=1, optimizer=pserver.SGD(lr=1))
        await table.push([0, 1], ONES)
        os.kill(cluster.pids[1], signal.SIGKILL)
        with pytest.raises(pserver.OutcomeUnknown):
            await table.push([0, 1], ONES)
        with pytest.raises(pserver.ShardUnavailable):
            await client.close()
        cluster.restart(1)
        await client.close()
        with pserver.connect(cluster.addresses) as reader:
            assert column(reader.table("t")) == [-2, -2]


def test_a_rank_that_closes_after_ctrl_c_does_not_wait_and_its_part_counts(two_ranks):
    _, clients, tables = two_ranks
    interrupted_while_waiting(clients[0], lambda: tables[0].push([0], [[1]]))
    clients[0].close()
    tables[1].push([0], [[3]])
    assert tables[1].pull([0]) == -2


@MODES
@pytest.mark.parametrize("load", ["refused", "of another table", "of everything"])
def test_only_a_load_that_replaces_its_rows_drops_it(job, load, tmp_path, monkeypatch):
    cores = new_cores(2)
    client = connect(cores, job)
    table, other = plain_table(client, height=2), plain_table(client, "other", height=2)
    client.save(tmp_path)
    with outage(client), pytest.raises(pserver.OutcomeUnknown):
        client.push({table: ([0, 1], ONES), other: ([0, 1], ONES)})
    with monkeypatch.context() as patch:
        patch.setattr(cores[1], "make_room", no_room_for_rows)
        with pytest.raises(pserver.OutOfSpace):
            client.push({})
        if load == "refused":
            with pytest.raises(pserver.CheckpointError):
                client.load(tmp_path / "typo")
        else:
            client.load(tmp_path, tables=[other] if load == "of another table" else None)
    client.push({})
    assert (column(table), client.step) == (([0, 0], 1) if load == "of everything" else ([-1, -1], 2))
    assert len(set(column(other))) == 1


def test_a_load_that_had_to_be_repeated_drops_it_too(tmp_path, monkeypatch):
    cores = new_cores(2)
    client = connect(cores, "job")
    table = plain_table(client, height=2)
    client.save(tmp_path)
    with outage(client), pytest.raises(pserver.OutcomeUnknown):
        table.push([0, 1], ONES)
    with monkeypatch.context() as patch:
        patch.setattr(cores[1], "make_room", no_room_for_rows)
        lost = failing(client, pserver.ShardUnavailable(), lambda _, sent: sent.part.kind == pb.Part.LOADED)
        with lost, pytest.raises(pserver.OutcomeUnknown):
            client.load(tmp_path)
    client.load(tmp_path)
    client.push({})
    assert (client.step, column(table)) == (1, [0, 0])


def test_a_write_that_outlasts_a_load_does_not_lower_the_saved_step(tmp_path, monkeypatch):
    cores = new_cores(2)
    client = connect(cores)
    client.save(tmp_path)
    table = plain_table(client, height=2)
    interrupt = failing(client, KeyboardInterrupt(), lambda _, sent: sent.write.rows)
    with interrupt, pytest.raises(KeyboardInterrupt):
        table.push([0, 1], ONES)
    for core in cores:
        monkeypatch.setattr(core, "make_room", no_room_for_rows)
    client.load(tmp_path)
    client.save(tmp_path)
    assert pserver.open_checkpoint(tmp_path).step == 0


def test_a_load_whose_loader_has_left_is_no_success(shared_cluster, tmp_path, monkeypatch):
    def outage_in_the_loader(*_):
        raise pserver.ShardUnavailable("no answer")

    def rank(client):
        client.save(tmp_path / str(client.rank))
        barrier.wait()
        with pytest.raises(pserver.PServerError) as caught:
            client.load(tmp_path / "0")
        return str(caught.value)

    barrier = threading.Barrier(2)
    monkeypatch.setattr(loading, "_prepare", outage_in_the_loader)
    assert "has left" in run_ranks(shared_cluster(1), 2, rank)[1]


@pytest.mark.parametrize("then", ["restarted", "interrupted"])
def test_nor_does_it_rewind_the_step_or_count_as_made(two_ranks, then, tmp_path):
    core, clients, tables = two_ranks
    clients[1].save(tmp_path)
    interrupted_while_waiting(clients[0], lambda: tables[0].push([0], [[1]]))
    tables[1].push([0], [[1]])
    interrupted_while_waiting(clients[1], lambda: clients[1].load(tmp_path))
    lost = failing(clients[0], pserver.ShardUnavailable(), lambda _, sent: sent.HasField("begin_load"))
    with lost, pytest.raises(pserver.ShardUnavailable):
        clients[0].load(tmp_path)
    survivor = clients[1]
    if then == "interrupted":
        interrupted_while_waiting(survivor, lambda: survivor.load(tmp_path))
    clients[0].close()
    if then == "restarted":
        with pytest.raises(pserver.CheckpointError, match="has left"):
            survivor.load(tmp_path)
        survivor = connect([core], "job", rank=1, world_size=2)
    step = survivor.step
    survivor.load(tmp_path)
    assert (step, survivor.step, survivor.table("t").pull([0])) == (1, 0, 0)


def test_a_rank_that_has_been_replaced_is_not_told_to_connect_again(caplog):
    cores = new_cores(2)
    client = connect(cores, "job")
    table = plain_table(client, height=2)
    with outage(client), pytest.raises(pserver.OutcomeUnknown):
        table.push([0, 1], ONES)
    successor = connect(cores, "job")
    client.close()
    assert "connect again" not in caplog.text
    assert (successor.step, column(successor.table("t"))) == (0, [0, 0])


def no_room_for_rows(updates, *_):
    if updates:
        raise pserver.OutOfSpace("no memory")
    return 0


def test_a_save_does_not_count_a_push_that_no_shard_has_taken(tmp_path):
    (core,) = cores = new_cores(1)
    client = connect(cores)
    table = plain_table(client, height=2)
    table.push([0, 1], ONES)
    with failing(client, KeyboardInterrupt(), lambda *_: True), pytest.raises(KeyboardInterrupt):
        table.push([0, 1], ONES)
    core.journal = FullJournal()
    client.save(tmp_path)
    assert (client.step, pserver.open_checkpoint(tmp_path).step) == (2, 1)


def test_a_rank_whose_open_step_lacked_space_saves_without_the_others(two_ranks, tmp_path):
    core, clients, tables = two_ranks
    core.catalog.budget.limit = core.catalog.budget.used
    interrupted_while_waiting(clients[0], lambda: tables[0].push(np.arange(100), np.ones((100, 1))))
    for table in reversed(tables):
        with pytest.raises(pserver.OutOfSpace):
            table.push([0], [[1]])
    clients[0].save(tmp_path)
    assert (clients[0].step, pserver.open_checkpoint(tmp_path).step) == (1, 0)


def test_an_empty_open_push_keeps_its_step_too(two_ranks):
    core, clients, tables = two_ranks
    core.catalog.budget.limit = core.catalog.budget.used
    interrupted_while_waiting(clients[0], lambda: clients[0].push({}))
    for table in reversed(tables):
        with pytest.raises(pserver.OutOfSpace):
            table.push(np.arange(100), np.ones((100, 1)))
    assert [client.step for client in clients] == [1, 0]


def test_ranks_agree_on_a_full_disk_although_it_is_freed_between_their_looks(two_ranks):
    core, clients, tables = two_ranks
    core.journal = FullJournal()
    interrupted_while_waiting(clients[0], lambda: tables[0].push([0], [[1]]))
    for table in (tables[1], tables[0], tables[0]):
        with pytest.raises(pserver.OutOfSpace):
            table.push([0], [[1]])
    core.journal = None
    with pytest.raises(pserver.OutOfSpace, match="its disk is full"):
        tables[1].push([0], [[1]])
    with pytest.raises(pserver.StepTimeout):
        tables[1].push([0], [[1]])
