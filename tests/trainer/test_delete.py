"""`delete`, `contains` and `state`. The test for sameness compares their results with a model's."""

import os
import signal

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver_proto import shard_pb2 as pb
from pserver_trainer.connection import connection_of
from tests.direct import connect, make_tables, new_cores, open_storage, stored_rows, train
from tests.support import column, plain_table, run_ranks

IDS = np.arange(12)
KINDS = [{"height": 12}, {"height": None}, {"height": None, "expire_after": 9}]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_deleted_id_reads_and_trains_as_new_even_after_a_prefetch(client, kind, tmp_path):
    optimizer = pserver.Adagrad(initial_accumulator_value=0.5)
    table = client.table("t", dim=3, optimizer=optimizer, init=pserver.Normal(seed=1), **kind)
    first, gone = table.pull(IDS), np.isin(IDS, [0, 3, 11])
    table.push(IDS, np.ones((12, 3)))
    once = table.pull(IDS)
    client.prefetch({table: IDS})
    table.push([], np.ones((0, 3)), wait=False).result()  # The prefetch is ahead of this in the queue.
    assert client.stats()["prefetches"]["rows"] == 12
    table.delete([[11, 0], [3, 3]])
    assert np.array_equal(table.pull(IDS), np.where(gone[:, None], first, once))
    assert (client.step, table.steps()) == (2, 2)
    stored = ~gone | bool(kind["height"])
    for _ in range(2):
        assert np.array_equal(table.contains(IDS), stored) and table.count() == stored.sum()
        assert sorted(key for ids, _ in table.scan() for key in ids) == IDS[stored].tolist()
        assert (table.state(IDS)["s"] == np.where(gone, 0.5, 1.5)[:, None]).all()
        assert client.export(table, tmp_path / "t.npy") == stored.sum()
        client.save(tmp_path / "saved")
        client.load(tmp_path / "saved")
    table.push(IDS[gone], np.ones((3, 3)))
    assert np.array_equal(table.pull(IDS), once)


def test_results_have_the_shape_of_the_ids_and_are_exact(client):
    adam = client.table("a", height=None, dim=2, optimizer=pserver.Adam(), wire_dtype="bfloat16")
    rowwise = plain_table(client, "r", dim=2, dtype="complex64", optimizer=pserver.RowwiseAdagrad())
    adam.push([2**63 + 1], np.ones((1, 2)), wait=False)
    assert adam.contains(2**63 + 1).shape == () and adam.contains(2**63 + 1)
    assert (adam.state(2**63 + 1)["m"] == np.float32(1 - 0.9)).all()
    for shape in [(), (0,), (2, 0), (2, 3)]:
        ids = np.ones(shape, np.int32)
        assert (adam.contains(ids).shape, adam.contains(ids).dtype) == (shape, bool)
        assert {k: v.shape for k, v in adam.state(ids).items()} == dict.fromkeys("mv", (*shape, 2))
        assert {k: (v.shape, v.dtype) for k, v in rowwise.state(ids).items()} == {"s": (shape, np.float32)}
    assert plain_table(client).state([1]) == {}


def test_bad_ids_and_stale_handles_are_named(client):
    table = plain_table(client)
    for call in (table.delete, table.contains, table.state):
        with pytest.raises(ValueError, match=r"table 't': ids\[1\] is 12"):
            call([1, 12, 0])
        with pytest.raises(TypeError, match="table 't': ids"):
            call([1.5])
    client.drop_table("t")
    for call in (table.delete, table.contains, table.state):
        with pytest.raises(pserver.TableNotFound):
            call([1])
    plain_table(client, optimizer=pserver.Adam())
    with pytest.raises(pserver.TableConflict, match="another optimizer"):
        table.state([1])


def test_ranks_delete_the_union_of_their_ids_or_nothing(shared_cluster):
    def work(client):
        table, first = plain_table(client, height=4), not client.rank
        table.assign(range(4), np.ones((4, 1)))
        with pytest.raises(pserver.StepRefused, match="a delete was refused" if first else "is 4"):
            table.delete([0, 3] if first else [4])
        with pytest.raises(pserver.StepRefused, match="rank 0 deletes while rank 1 assigns"):
            table.delete([0, 3]) if first else table.assign([1], [[5]])
        with pytest.raises(pserver.StepRefused, match="rank 0 deletes while rank 1 pushes"):
            table.delete([0, 3]) if first else table.push([1], [[5]])
        assert column(table) == [1] * 4
        table.delete([0] if first else [3, 0])
        return column(table), client.step

    assert run_ranks(shared_cluster(2), 2, work) == [([0, 1, 1, 0], 0)] * 2


def test_a_restarted_rank_skips_its_delete_but_takes_no_assign_for_one():
    cores = new_cores(2)
    table = plain_table(connect(cores, "job"), height=4)
    table.delete([3, 0])
    table.assign([1, 2], [[5], [5]])
    table.push(range(4), -np.ones((4, 1)))
    table = connect(cores, "job").table("t")
    table.delete([0, 3])
    table.delete([1, 2])
    assert column(table) == [1, 0, 0, 1]


@pytest.mark.parametrize("killed_after_load", [False, True])
@pytest.mark.parametrize("deleted_at", [0, 1], ids=["set-up", "latest step"])
def test_a_restarted_job_repeats_a_delete_that_its_load_undoes(tmp_path, deleted_at, killed_after_load):
    cores = new_cores(2)
    client = connect(cores, "job")
    table, other = plain_table(client, height=2), plain_table(client, "other", height=1)
    table.assign([0, 1], [[5], [5]])
    other.assign([0], [[5]])
    client.save(tmp_path, tables=[table])
    for step in range(2):
        if step == deleted_at:
            table.delete([0])
        if not step:
            client.push({other: ([0], [[1]])})
    if killed_after_load:
        connect(cores, "job").load(tmp_path)
    client = connect(cores, "job")
    client.load(tmp_path)
    table, other = client.table("t"), client.table("other")
    table.assign([0, 1], [[9], [9]])  # The checkpoint holds this one, and the load leaves the next alone.
    other.assign([0], [[9]])
    table.delete([0])
    assert (column(table), column(other)) == ([0, 5], [4])


def test_a_delete_survives_a_kill_and_readers_may_only_look(tmp_path, monkeypatch):
    monkeypatch.setenv("PSERVER_TOKEN", "may-write")
    monkeypatch.setenv("PSERVER_READ_TOKEN", "may-only-read")
    with pserver.LocalCluster(1, data_dir=tmp_path) as cluster, pserver.connect(cluster.addresses) as client:
        table = plain_table(client, height=None, optimizer=pserver.Adagrad())
        table.push([1, 2], [[3], [3]])
        table.delete([1])
        (pid,) = cluster.pids
        os.kill(pid, signal.SIGKILL)
        cluster.restart(0)
        assert cluster.pids[0] != pid
        for mode, error in [("read", "client is read-only"), ("async", "token is read-only")]:
            with pserver.connect(cluster.addresses, mode=mode, token="may-only-read") as reader:
                seen = reader.table("t")
                with pytest.raises(pserver.PServerError, match=error):
                    seen.delete([2])
                assert seen.contains([1, 2]).tolist() == [False, True]
                assert seen.state([1, 2])["s"].tolist() == [[0], [9]]


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
@pytest.mark.parametrize("admit_after", [1, 3], ids=["rows", "waiting counts"])
def test_a_full_shard_deletes_and_uses_the_slots_again(job, admit_after):
    cores = new_cores(2)
    table = plain_table(connect(cores, job), height=None, admit_after=admit_after)
    old, ones = np.arange(5000), np.ones((5000, 1))
    table.push(old, ones)
    table.count()  # This commits the step.
    used = [core.catalog.budget.used for core in cores]
    for core in cores:
        core.catalog.budget.limit = core.catalog.budget.used
    table = connect(cores, job).table("t")  # The first writer still has memory reserved.
    with pytest.raises(pserver.OutOfSpace):
        table.push(old[:4000] + 5000, ones[:4000])
    table.delete(old)
    assert table.count() == 0 and not any(map(stored_rows, cores))
    table.push(old[:4000] + 5000, ones[:4000])
    table.count()
    assert sum(len(stored_rows(core)) for core in cores) == 4000
    assert [core.catalog.budget.used for core in cores] == used


def test_the_old_numbers_are_overwritten_even_if_the_row_has_expired():
    (core,) = cores = new_cores(1)
    table = plain_table(connect(cores), height=None, optimizer=pserver.Adagrad(), expire_after=5)
    table.push([7, 8], [[2], [2]])
    held, slots, out = core.catalog.get("t"), np.arange(2), np.empty((2, 2, 1), np.float32)

    def numbers_in_memory():
        held.store.gather(slots, slots, out[0])
        held.store.read(slots, None, out[1])
        return np.count_nonzero(out)

    table.delete([7])
    held.steps += 5  # As in a table too large for a step to sweep all of it.
    assert not table.contains(8) and numbers_in_memory() == 2
    table.delete([8])
    assert numbers_in_memory() == 0


def test_a_snapshot_in_progress_holds_the_rows_as_they_were(tmp_path, quick_storage):
    storage = open_storage(tmp_path)
    client = connect([storage.core])
    tables = [*make_tables(client), plain_table(client, height=None, dim=2)]
    train(client, tables, range(4))
    tables[2].delete([0, 1, 2, 3])
    before, writer = stored_rows(storage.core), storage.begin_snapshot()
    for table in tables:
        table.delete(IDS)
    train(client, tables, [9])
    assert writer.view.backlog
    frozen = {}
    while piece := writer.view.take():
        writer.write(piece)
        for records in piece.batches:
            content = pb.Scan.WAITING if "counts" in records else pb.Scan.ROWS
            for i, key in enumerate(records["ids"].tolist()):
                assert (piece[0], content, key) not in frozen
                frozen[piece[0], content, key] = {k: v[i].tobytes() for k, v in records.items()}
    storage.finish_snapshot(writer)
    storage.core.abandon_frozen_view()
    after = stored_rows(storage.core)
    assert frozen == before != after
    storage.close()
    storage = open_storage(tmp_path)
    assert stored_rows(storage.core) == after
    storage.close()


def test_a_delete_waits_for_a_snapshot_whose_copies_would_not_fit(monkeypatch):
    (core,) = cores = new_cores(1)
    client, asked = connect(cores), []
    table = plain_table(client, height=2)
    table.assign([0], [[1]])

    def no_space(size):
        if size:
            raise MemoryError

    def end_snapshot_on_retry(_, request):
        asked.append(request)
        if len(asked) == 2:
            core.abandon_frozen_view()

    core.freeze()
    monkeypatch.setattr(core.catalog.budget, "check_working_space", no_space)
    connection_of(client).transport.before = end_snapshot_on_retry
    table.delete([0])
    assert len(asked) == 2 and column(table) == [0, 0]


async def test_asyncio_has_the_three_calls(shared_cluster):
    async with await pserver.aio.connect(shared_cluster(2)) as client:
        table = await client.table("t", height=None, dim=1, optimizer=pserver.Adagrad())
        await table.push([1, 2], [[3], [3]])
        await table.delete([1])
        assert (await table.contains([1, 2])).tolist() == [False, True]
        assert (await table.state([1, 2]))["s"].tolist() == [[0], [9]]
