import asyncio
import contextlib
import inspect
import os
import signal
import threading

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver_trainer.connection import connection_of
from tests.background_saves import steered

SPEC = {"height": 10, "dim": 1, "optimizer": pserver.SGD(lr=1)}


@pytest.fixture
async def aio(shared_cluster):
    async with await pserver.aio.connect(shared_cluster(2), timeout=20) as connected:
        yield connected


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


@contextlib.contextmanager
def held(owner, method):
    """Calls of a blocking method stop at their start until the block ends. Gives the list of those that began."""
    began, release, original = [], threading.Event(), getattr(owner, method)

    def wait_then_call(*args, **kwargs):
        began.append(args)
        assert release.wait(20)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, wait_then_call)
        try:
            yield began
        finally:
            release.set()


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("name", ["Client", "Table", "Checkpoints"])
def test_every_member_of_the_blocking_client_is_here(name):
    blocking, mine = getattr(pserver, name), getattr(pserver.aio, name)
    for member in (each for each in vars(blocking) if not each.startswith("_")):
        theirs, ours = getattr(blocking, member), getattr(mine, member)
        if callable(theirs) and member != "table":
            wanted = list(inspect.signature(theirs).parameters)
            if member == "push":
                wanted.remove("wait")  # A task does that.
            assert wanted == list(inspect.signature(ours).parameters)


async def test_every_operation_works(aio, tmp_path):
    a, b = await aio.table("a", **SPEC), await aio.table("b", **SPEC | {"height": None})
    assert (a.name, a.height, a.dim, a.dtype, a.optimizer, aio.mode) == (
        "a",
        10,
        1,
        "f4",
        SPEC["optimizer"],
        "async",
    )
    await a.assign([9], [[5.0]])
    await aio.push(
        {a: ([9], [[3.0]]), b: pserver.SelectedRows([-7], [[4.0]], None)}, lr={a: 10}, clip_norm=2.5
    )
    await aio.save(tmp_path, extra=b"position")
    await a.push([9], [[1.0]], lr=2)
    rows = await aio.pull({b: [-7], a: pserver.Bags([[9, 9]])})
    assert (rows[a].item(), rows[b].item(), aio.step, await b.count()) == (-24, -2, 2, 1)
    assert await aio.load(tmp_path, tables=a) == b"position"
    assert (await a.to_dense())[9] == -10
    assert [(ids.tolist(), values.tolist()) async for ids, values in b.scan()] == [([-7], [[-2]])]
    await aio.drop_table("b")
    with pytest.raises(pserver.TableNotFound):
        await aio.table("b")


async def test_bad_input_gets_the_blocking_clients_errors(aio):
    table = await aio.table("t", **SPEC)
    with pytest.raises(ValueError, match=r"ids\[0\] is 10"):
        await table.pull([10])
    with pytest.raises(TypeError, match="expected a dict"):
        await aio.pull(7)
    with pytest.raises(TypeError, match="not a table of this client"):
        await aio.push({"t": ([0], [[1.0]])})
    with pytest.raises(TypeError, match="ids"):
        await table.push((i for i in [0]), [[1.0]])
    with pytest.raises(ValueError, match="mode is 'fast'"):
        await pserver.aio.connect("127.0.0.1:1", mode="fast")


async def test_pulls_run_side_by_side_and_each_gets_its_own_rows(aio):
    table = await aio.table("t", **SPEC)
    await table.assign(np.arange(10), np.arange(10.0)[:, None])
    batches = np.random.default_rng(0).integers(10, size=(100, 5))
    with held(aio._connection, "pull") as began:
        pulls = asyncio.gather(*map(table.pull, batches))
        await until(lambda: len(began) == 8)
    assert np.array_equal(np.stack(await pulls)[..., 0], batches)


async def test_writes_happen_in_the_order_of_their_calls(aio):
    table = await aio.table("t", **SPEC)
    await asyncio.gather(
        *(write([9], [[float(i)]]) for i in range(10) for write in (table.assign, table.push))
    )
    assert (await table.pull(9)).item() == 0 and aio.step == 10


async def test_a_cancelled_push_happens_once_if_it_had_begun_and_otherwise_never(aio):
    table, values = await aio.table("t", **SPEC), np.ones((2, 1))
    with held(aio._connection, "push") as began:
        first, second = (asyncio.create_task(table.push([0, 9], given)) for given in (values, 10 * values))
        await until(lambda: began)
        await cancel(first)
        await cancel(second)
        values[:] = 1000
    await table.push([0, 9], [[100.0], [100.0]])
    assert (await table.pull([0, 9])).tolist() == [[-101], [-101]] and aio.step == 2


async def test_the_failure_of_a_cancelled_write_is_logged(aio, caplog):
    table = await aio.table("t", **SPEC)
    with held(aio._connection, "push") as began:
        task = asyncio.create_task(table.push([0], [[np.nan]]))
        await until(lambda: began)
        await cancel(task)
    await until(lambda: "not finite" in caplog.text)


async def test_calls_that_time_out_on_a_stopped_shard_leave_the_client_usable(shared_cluster, _clusters):
    addresses, pid = shared_cluster(2), _clusters[2, ()].pids[1]
    async with await pserver.aio.connect(addresses) as aio:
        table = await aio.table("t", **SPEC)
        await table.push([0, 9], [[1.0], [1.0]])
        os.kill(pid, signal.SIGSTOP)
        try:
            push = asyncio.create_task(table.push([0, 9], [[1.0], [1.0]]))
            await until(lambda: aio._connection.session.writer.pending)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(table.pull([9]), 0.05)
            await cancel(push)
            assert (await table.pull([1])).item() == 0
        finally:
            os.kill(pid, signal.SIGCONT)
        await table.push([0, 9], [[1.0], [1.0]])
        assert (await table.pull([0, 9])).tolist() == [[-3], [-3]]


async def test_two_ranks_share_a_loop_and_a_waiting_step_holds_up_no_read(shared_cluster):
    addresses = shared_cluster(2)
    ranks = [await pserver.aio.connect(addresses, mode="sync", rank=rank, world_size=2) for rank in range(2)]
    async with ranks[0], ranks[1]:
        mine, theirs = [await rank.table("t", **SPEC) for rank in ranks]
        waiting = asyncio.create_task(mine.push([0], [[2.0]]))
        await until(lambda: ranks[0]._connection.session.member.pending)
        assert (await mine.pull(0)).item() == 0 and not waiting.done()
        await asyncio.gather(waiting, theirs.push([0], [[4.0]]))
        assert (await mine.pull(0)).item() == -3 and (ranks[1].rank, ranks[1].world_size) == (1, 2)


async def test_close_lets_calls_finish_even_when_it_is_cancelled(aio):
    table = await aio.table("t", **SPEC)
    with held(aio._connection, "push") as pushes, held(aio._connection, "pull") as pulls:
        calls = asyncio.gather(table.push([0], [[1.0]]), table.push([0], [[1.0]]), table.pull(9))
        await until(lambda: pushes and pulls)
        closing = asyncio.create_task(aio.close())
        await asyncio.sleep(0)
        await cancel(closing)
        with pytest.raises(pserver.PServerError, match="has been closed"):
            await table.count()
    await aio.close()
    assert (await calls)[2].item() == 0 and aio.step == 2
    await until(lambda: not any(t.is_alive() for t in aio._readers._threads | aio._writer._threads))


async def test_an_exception_ends_a_step_that_is_waiting_and_stays_in_the_job(shared_cluster):
    addresses = shared_cluster(2)
    with pytest.raises(KeyError):
        async with await pserver.aio.connect(addresses, mode="sync", job="j", rank=0, world_size=2) as aio:
            waiting = asyncio.create_task((await aio.table("t", **SPEC)).push([0], [[1.0]]))
            await until(lambda: aio._connection.session.member.pending)
            raise KeyError
    with pytest.raises(pserver.PServerError, match="closed"):
        await asyncio.wait_for(waiting, 20)
    with pytest.raises(pserver.JobConflict):
        await pserver.aio.connect(addresses, mode="sync", job="other")


async def test_a_cancelled_connect_leaves_no_connection(shared_cluster, monkeypatch):
    from pserver_trainer import aio

    addresses, made = shared_cluster(2), []
    monkeypatch.setattr(
        aio, "connect_blocking", lambda *args: (made.append(pserver.connect(*args)), made[0])[1]
    )
    with held(aio, "connect_blocking") as began:
        task = asyncio.create_task(pserver.aio.connect(addresses))
        await until(lambda: began)
        await cancel(task)
    await until(lambda: made and not connection_of(made[0]).transport.usable)


def saved_row(path):
    with pserver.open_checkpoint(path) as checkpoint:
        return checkpoint.table("t").pull(0).item()


@pytest.mark.parametrize("kind", ["save", "export", "series"])
async def test_a_copy_has_the_earlier_writes_and_holds_up_no_later_one(kind, aio, tmp_path):
    table, series = await aio.table("t", **SPEC), pserver.aio.Checkpoints(tmp_path)
    copy = {
        "save": lambda: aio.save(tmp_path),
        "export": lambda: aio.export(table, tmp_path / "t.npy"),
        "series": lambda: series.save(aio),
    }[kind]
    with steered(paused=True):
        calls = [asyncio.create_task(x) for x in (table.push([0], [[1]]), copy(), table.push([0], [[10]]))]
        await asyncio.wait_for(calls[2], 20)
        assert not calls[1].done()
    if kind == "export":
        assert await calls[1] == 10 and np.load(tmp_path / "t.npy")[0] == -1
    else:
        assert await calls[1] is None
        assert saved_row(await series.path(1) if kind == "series" else tmp_path) == -1


async def test_a_save_starts_again_unless_it_is_not_waited_for_and_an_error_comes_once(aio, tmp_path):
    table = await aio.table("t", **SPEC)
    with steered(faults={1: "view", 2: "view", 3: "disk"}):
        await aio.save(tmp_path)
        lost = await aio.save(tmp_path, wait=False)
        outcomes = await asyncio.gather(aio.save(tmp_path), aio.save(tmp_path), return_exceptions=True)
    assert "No space left" in str(outcomes[0]) and outcomes[1] is None
    with pytest.raises(pserver.CheckpointError, match="while it was being read"):
        await lost
    with steered(paused=True):
        saving = await aio.save(tmp_path, wait=False)
        await table.push([0], [[1]])
    await aio.close()
    assert await saving is None and saved_row(tmp_path) == 0


async def test_the_failure_of_a_cancelled_save_is_logged_and_not_raised(aio, tmp_path, caplog):
    await aio.table("t", **SPEC)
    with steered(paused=True, faults={1: "disk"}) as saves:
        task = asyncio.create_task(aio.save(tmp_path))
        await until(lambda: saves.began)
        await cancel(task)
        saves.go.set()
        await until(lambda: "No space left" in caplog.text)
    await aio.close()


async def test_a_series_is_saved_and_loaded_and_refuses_the_other_kind_of_client(aio, tmp_path):
    table, series = await aio.table("t", **SPEC), pserver.aio.Checkpoints(tmp_path, keep=2)
    for step in (1, 2, 3):
        await table.push([0], [[1]])
        await series.save(aio, extra=b"%d" % step, tables=[table])
    assert await series.steps() == [2, 3]
    assert await series.load(aio, 2) == b"2" and (await table.pull(0)).item() == -2
    for call in (pserver.Checkpoints(tmp_path).save, pserver.Checkpoints(tmp_path).load):
        with pytest.raises(TypeError, match=r"takes pserver\.aio\.Checkpoints"):
            call(aio)
    with pytest.raises(TypeError, match=r"takes pserver\.Checkpoints"):
        await series.save(aio._blocking)


async def test_changes_give_a_cursor_only_if_none_was_lost_and_free_their_views(aio):
    table = await aio.table("t", **SPEC)
    changes = table.changes()
    assert sum([len(ids) async for ids, _, _ in changes]) == 10
    assert changes.step == aio._connection.describe()[0].job.step
    await table.push([3], [[1]])
    found = [(ids.tolist(), values.tolist()) async for ids, values, _ in table.changes(changes.cursor)]
    assert found == [([3], [[-1]])]

    def views():
        return sum(info.views for info in aio._connection.describe())

    await anext(dropped := table.changes())
    assert views()
    del dropped
    await until(lambda: not views())
    with held(pserver.Changes, "__next__") as began:
        task = asyncio.ensure_future(anext(changes := table.changes()))
        await until(lambda: began)
        await cancel(task)
    assert [chunk async for chunk in changes] == []
    with pytest.raises(ValueError, match="iterate over all"):
        _ = changes.cursor
    await until(lambda: not views())
