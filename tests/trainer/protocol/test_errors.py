"""Every error tells the truth about the call that raised it."""

import contextlib

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_trainer.checkpoint import saving
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores, without_views
from tests.support import column, plain_table, run_ranks

MODES = pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
ONES = np.ones((2, 1))


@contextlib.contextmanager
def failing(client, error, matches=lambda shard, request: shard == 1):
    """Requests that match raise `error`, or get it as their reply."""
    transport, fired = connection_of(client).transport, []

    def before(shard, request):
        if matches(shard, request):
            fired.append(request)
            if isinstance(error, pb.Reply):
                return error
            raise error
        return None

    transport.before = before
    yield
    transport.before = lambda *_: None
    assert fired


@MODES
@pytest.mark.parametrize(
    "cause",
    [
        pserver.ShardUnavailable("no answer"),
        pserver.AccessDenied("the token is wrong"),
        pb.Reply(failure={"code": pb.Failure.DENIED}),
        pb.Reply(failure={"code": pb.Failure.INTERNAL}),
    ],
    ids=["outage", "another token", "now read-only", "internal"],
)
def test_only_the_push_that_is_left_open_is_told_so(job, cause):
    client = connect(new_cores(2), job)
    table = plain_table(client, height=8)
    table.push([0, 4], ONES)
    with failing(client, cause):
        with pytest.raises(pserver.OutcomeUnknown):
            table.push([1, 5], ONES)
        with pytest.raises(pserver.PServerError, match="this call has changed nothing") as second:
            table.push([2, 6], ONES)
    assert not isinstance(second.value, pserver.OutcomeUnknown) and client.step == 2
    table.push([2, 6], ONES)
    assert column(table) == [-1, -1, -1, 0] * 2 and client.step == 3


@MODES
@pytest.mark.parametrize("shard_reached", [0, 1])
def test_a_loop_that_catches_ctrl_c_and_goes_by_the_step_applies_each_batch_once(job, shard_reached):
    client = connect(new_cores(2), job)
    table = plain_table(client, height=8)
    table.push([0, 4], ONES)
    with failing(client, KeyboardInterrupt(), lambda shard, _: shard == shard_reached):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            table.push([1, 5], ONES)
    while (step := client.step) < 4:
        table.push([step, step + 4], ONES)
    assert column(table) == [-1] * 8


@MODES
def test_a_write_that_was_left_open_waits_for_room_and_does_not_prevent_a_save(job, tmp_path):
    cores = new_cores(2)
    client = connect(cores, job)
    table = plain_table(client, height=8, expire_after=100)
    table.push([0, 4], ONES)
    lost = failing(
        client,
        pserver.ShardUnavailable("no answer"),
        lambda _, request: request.part.rows or request.write.promised,
    )
    with lost, pytest.raises(pserver.OutcomeUnknown):
        table.push([1, 5], ONES)
    journal = cores[1].journal = FullJournal()
    for _ in range(2):
        with pytest.raises(pserver.OutOfSpace, match="this call has changed nothing"):
            table.push([2, 6], ONES)
    client.save(tmp_path)
    assert journal.refused
    cores[1].journal = None
    table.push([2, 6], ONES)
    assert column(table) == [-1, -1, -1, 0] * 2 and client.step == 3


class FullJournal:
    """It takes nothing but what is essential."""

    refused = False

    def append(self, record, payload, *, essential):
        if not essential:
            self.refused = True
            raise pserver.OutOfSpace("its disk is full")

    def room(self):
        return 0

    def is_full(self):
        return True

    def disk(self):
        return 1


def test_ctrl_c_in_a_held_save_frees_every_writer_at_once(tmp_path, monkeypatch):
    cores = new_cores(2)
    saver, table = without_views(connect(cores)), plain_table(connect(cores))

    def interrupt(*_):
        assert all(core.leases.in_force(0.0) for core in cores)
        raise KeyboardInterrupt

    monkeypatch.setattr(saving._RowFileWriter, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        saver.save(tmp_path)
    table.push([0, 11], ONES)
    assert table.pull([0, 11]).tolist() == [[-1], [-1]]


def test_a_held_save_that_lost_a_shard_does_not_hold_up_its_own_next_push(tmp_path):
    client = without_views(connect(new_cores(2)))
    table = plain_table(client)
    with failing(client, pserver.ShardUnavailable("no answer"), lambda _, request: request.HasField("scan")):  # noqa: SIM117
        with pytest.raises(pserver.ShardUnavailable):
            client.save(tmp_path)
    table.push([0, 11], ONES)
    assert table.pull([0, 11]).tolist() == [[-1], [-1]]


@pytest.mark.parametrize("mistake", ["table.push with two tables", "load(None)"])
def test_one_ranks_mistake_raises_on_every_rank(shared_cluster, tmp_path, mistake):
    def rank(client):
        table = plain_table(client)
        client.save(tmp_path / str(client.rank))
        with pytest.raises((pserver.PServerError, TypeError)) as caught:
            if mistake == "load(None)":
                client.load(tmp_path / "1" if client.rank else None)
            else:
                client.rank or plain_table(client, "second")
                table.push([0], [[1]])
        return isinstance(caught.value, pserver.StepTimeout)

    assert run_ranks(shared_cluster(2), 2, rank, step_timeout=10) == [False, False]
