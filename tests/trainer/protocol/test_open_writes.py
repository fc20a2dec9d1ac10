"""A write that was left open is applied exactly once, whatever comes between: a full shard, a save, a load, a close."""

import os
import signal

import numpy as np
import pytest

import pserver
from pserver import aio
from tests.direct import connect, new_cores
from tests.support import column, plain_table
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


@MODES
def test_close_finishes_it_and_can_be_called_again_until_it_has(job):
    cores = new_cores(2)
    client = connect(cores, job)
    table = plain_table(client, height=2)
    with outage(client):
        with pytest.raises(pserver.OutcomeUnknown):
            table.push([0, 1], ONES)
        with pytest.raises(pserver.ShardUnavailable, match="has changed nothing"):
            client.close()
    client.close()
    assert column(connect(cores, "next job").table("t")) == [-1, -1]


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


def test_a_rank_that_closes_after_ctrl_c_does_not_wait_and_says_that_it_stays(two_ranks, caplog):
    core, clients, tables = two_ranks
    interrupted_while_waiting(clients[0], lambda: tables[0].push([0], [[1]]))
    clients[0].close()
    assert "stays in its job" in caplog.text and not core.rounds.job.members[0].left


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
