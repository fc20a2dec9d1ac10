"""Single schedules that are too rare for the simulation to be relied on for them."""

import shutil
import time

import numpy as np
import pytest

import pserver
from pserver.shard.core.dispatch import forget_idle_clients, handle, peek
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import to_failure
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores, open_storage, without_views

BOTH, ONES = [0, 1], np.ones((2, 1))


def table_of(client):
    return client.table("t", height=2, dim=1, optimizer=pserver.SGD(lr=1), reduce="sum")


def once(client, matches, action):
    """Run `action` just before the first request that matches. Returns a list that then holds the request."""
    fired = []

    def before(shard, request):
        if not fired and matches(shard, request):
            fired.append(request)
            action()

    connection_of(client).transport.before = before
    return fired


class Died(BaseException):
    pass


def die():
    raise Died


@pytest.fixture
def durable(tmp_path, quick_storage):
    """Two cores, and a function that restarts one, perhaps from another folder."""
    storages = [open_storage(tmp_path / str(shard), shard, 2) for shard in range(2)]
    cores = [storage.core for storage in storages]

    def restart(shard, folder=None):
        storages[shard].close()
        storages[shard] = open_storage(folder or tmp_path / str(shard), shard, 2)
        cores[shard] = storages[shard].core

    yield cores, restart
    for storage in storages:
        storage.close()


def test_a_held_save_starts_again_if_a_shard_restarts_after_its_last_piece(durable, tmp_path):
    cores, restart = durable
    saver, writer = without_views(connect(cores)), connect(cores)
    table = table_of(writer)
    table.push(BOTH, ONES)

    def at_the_end(shard, request):
        return shard == 1 and request.scan.content == pb.Scan.WAITING

    fired = once(saver, at_the_end, lambda: (restart(0), restart(1), table.push(BOTH, ONES)))
    saver.save(tmp_path / "saved")
    fresh = connect(new_cores(1))
    fresh.load(tmp_path / "saved")
    assert fired and (fresh.table("t").pull(BOTH) == -2).all()


def test_pinned_work_is_done_again_if_a_shard_restarts_after_its_answer(durable):
    (cores, restart), leases = durable, []
    client = connect(cores)

    def work(lease, _):
        yield from connection_of(client).shards.ask(connection_of(client).shards.each(lease=lease))
        leases.append(lease)
        if len(leases) == 1:
            restart(0)

    connection_of(client).write(lambda _: connection_of(client).shards.pinned(work))
    assert len(leases) == 2


@pytest.mark.parametrize("copied", ["in the job", "before the job"])
def test_an_old_copy_of_a_data_directory_is_refused_until_a_load(durable, tmp_path, copied):
    cores, restart = durable
    client = connect(cores, "first")
    table_of(client).push(BOTH, ONES)
    client.save(tmp_path / "saved")
    shutil.copytree(tmp_path / "1", tmp_path / "old")
    client = client if copied == "in the job" else connect(cores, "second", takeover=True)
    for _ in range(3):
        table_of(client).push(BOTH, ONES)
    restart(1, tmp_path / "old")
    client = connect(cores)
    with pytest.raises(pserver.ClusterMismatch, match=r"shard 1 .*old copy of its data directory"):
        table_of(client)
    client.load(tmp_path / "saved")
    table = table_of(connect(cores, "third"))
    table.push(BOTH, ONES)
    assert (table.pull(BOTH) == -2).all()


def test_a_rank_that_is_restarted_after_its_close_leaves_the_job_finished():
    cores = new_cores(2)
    for _ in range(2):
        with connect(cores, "job") as client:
            table = table_of(client)
            table.assign(BOTH, 5 * ONES)
            for _ in range(client.step, 2):
                table.push(BOTH, ONES)
        assert cores[0].rounds.job.round == 4
    table = table_of(connect(cores))
    table.push(BOTH, ONES)
    assert (table.pull(BOTH) == 2).all()


def test_a_late_join_of_a_job_that_has_been_taken_over_does_not_block_the_next():
    cores, old = new_cores(2), pb.Job(run=1, name="old", members=[pb.Member()])
    join = pb.Request(join=pb.Join(job=old, client=1, fence=1 << 40))
    handle(cores[0], join, EMPTY, 0.0)
    late = []

    def the_join_arrives_too(shard, request):
        if shard == 0 and request.HasField("join"):
            late.append(handle(cores[1], join, EMPTY, 0.0))

    table = table_of(connect(cores, "new", takeover=True, before=the_join_arrives_too))
    assert late
    table.push(BOTH, ONES)
    assert (table.pull(BOTH) == -1).all()


def test_a_part_that_a_shard_will_not_read_is_refused_and_the_job_goes_on():
    cores = new_cores(2)
    too_large = pb.Reply(failure=to_failure(pserver.OutOfSpace("it is over the limit")))
    refusals = [too_large]
    client = connect(
        cores,
        "job",
        before=lambda shard, request: shard and request.part.rows and refusals and refusals.pop(),
    )
    table = table_of(client)
    with pytest.raises(pserver.OutOfSpace, match="over the limit"):
        table.push(BOTH, 100 * ONES)
    table.push(BOTH, ONES)
    assert (table.pull(BOTH) == -1).all() and client.step == 1


def test_a_step_that_has_timed_out_names_the_rank_and_is_never_applied():
    cores = new_cores(2)
    ranks = [connect(cores, "job", rank=rank, world_size=2) for rank in range(2)]
    with pytest.raises(pserver.StepTimeout, match="step 0 is waiting for rank 1"):
        table_of(ranks[0]).push(BOTH, 100 * ONES)
    ranks[1].close()
    table_of(ranks[0]).push(BOTH, ONES)
    assert (table_of(ranks[0]).pull(BOTH) == -1).all()


def test_a_load_that_was_cut_off_serves_no_rows_until_it_is_repeated(tmp_path, quick_storage):
    cores = new_cores(2)
    client, loader = connect(cores), connect(cores)
    table = table_of(client)
    table.push(BOTH, ONES)
    client.save(tmp_path)
    table.push(BOTH, ONES)
    once(loader, lambda shard, request: shard == 1 and request.HasField("restore"), die)
    with pytest.raises(Died):
        loader.load(tmp_path)
    with pytest.raises(pserver.StepTimeout, match="a checkpoint is being loaded"):
        table.pull(BOTH)
    for core in cores:
        core.leases.loader_seen(float("-inf"))
    with pytest.raises(pserver.ClusterMismatch, match="a load that did not finish"):
        table.pull(BOTH)
    client.load(tmp_path)
    assert (table.pull(BOTH) == -1).all()


def test_a_writer_that_has_been_forgotten_goes_on_and_gives_up_a_write_that_is_in_doubt(caplog):
    cores = new_cores(2)
    table = table_of(client := connect(cores))
    table.push(BOTH, ONES)
    for core in cores:
        forget_idle_clients(core, float("inf"))
    table.push(BOTH, ONES)

    def time_out(operation):
        next(operation)[0].in_doubt = True
        with pytest.raises(pserver.OutcomeUnknown):
            operation.throw(pserver.ShardUnavailable("no answer"))

    writer = connection_of(client).session.writer
    time_out(writer.write(connection_of(client).shards.each(write=pb.Write()), 0))
    forget_idle_clients(cores[0], float("inf"))
    table.push(BOTH, ONES)
    assert "no longer remembers" in caplog.text and (table.pull(BOTH) == -3).all()


def test_peek_answers_plain_pulls_and_leaves_the_rest_to_handle():
    (core,) = cores = new_cores(1)
    client = connect(cores, "job")
    table_of(client).push(BOTH, ONES)
    pull, ids = pb.Pull(rows=[pb.Rows(table="t", count=1)]), np.zeros(8, np.uint8)
    with_commit = pb.Request(pull=pull, commit=core.rounds.ready)
    for other in (
        with_commit,
        pb.Request(pull=pull, lease=1),
        pb.Request(pull=pull, lineage=1),
        pb.Request(),
    ):
        assert peek(core, other, ids) is None
    assert peek(core, pb.Request(pull=pull), EMPTY) is None
    reply, payload = handle(core, with_commit, ids, 0.0)
    peeked = peek(core, with_commit, ids)
    assert peeked[0] == reply and peeked[1].view(np.float32) == payload.view(np.float32) == -1


def test_an_asynchronous_write_during_a_job_is_refused_at_once_even_under_a_lease():
    cores = new_cores(1)
    writer, job = connect(cores), connect(cores, "job")
    table = table_of(writer)
    handle(cores[0], pb.Request(pin=pb.Pin(lease=1, seconds=600)), EMPTY, time.monotonic())
    with pytest.raises(pserver.JobConflict):
        table.push(BOTH, ONES)
    assert not table_of(job).pull(BOTH).any() and not connection_of(writer).session.writer.pending
