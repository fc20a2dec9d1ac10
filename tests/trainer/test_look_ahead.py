"""A prefetch changes no result, and after it only the rows that have changed travel again."""

import contextlib
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver_trainer.batches.early_rows import EarlyRows
from pserver_trainer.connection import connection_of, router_of
from pserver_trainer.look_ahead import MAX_PER_TABLE, MAX_WRITES
from tests.direct import connect, new_cores
from tests.reference import random_values, same_bits
from tests.support import plain_table, run_ranks, wait_until

ALL = np.arange(12)
TABLES = {
    "dense": {"height": 40, "dim": 3, "optimizer": pserver.Adam(0.1)},
    "one-row": {"height": 1, "dim": 2, "dtype": "float64"},
    "complex": {"height": 40, "dim": 2, "dtype": "complex64", "placement": "hash"},
    "half": {"height": 40, "dim": 5, "wire_dtype": "float16"},
    "complex-half": {"height": None, "dim": 1, "dtype": "complex128", "wire_dtype": "bfloat16"},
    "fleeting": {"height": None, "dim": 4, "admit_after": 2, "expire_after": 2},
}
FORMS = [
    lambda ids: ids,
    lambda ids: ids.reshape(2, 3, 4),
    lambda ids: ids.reshape(4, 6).T,
    lambda ids: ids.astype(np.int32).tolist(),
    lambda ids: ids[0],
    lambda ids: ids[:0].reshape(2, 0),
    lambda ids: pserver.Bags(ids.reshape(6, 4), mode="mean"),
    lambda ids: pserver.Bags(ids, [0, 0, 5, 24], weights=np.linspace(-1, 1, 24)),
    lambda ids: pserver.Bags(ids[:0], [0, 0]),
]


def pulled(client, table, ids):
    """The first column of a pull, and how many rows that call itself has fetched."""
    before = client.stats()["pulls"]["rows"]
    return table.pull(ids)[:, 0].tolist(), client.stats()["pulls"]["rows"] - before


def let_prefetches_end(client):
    connection_of(client)._backlog.add(lambda: None).result()


def prefetched(client, table, ids=ALL):
    client.prefetch({table: ids})
    let_prefetches_end(client)


@contextlib.contextmanager
def stalled(client):
    """A block in which the client's background work makes no progress. Gives what lets it go on sooner."""
    release = threading.Event()
    connection_of(client)._backlog.add(release.wait)
    try:
        yield release.set
    finally:
        release.set()


def early_rows_in_memory(tables):
    gc.collect()
    routers = list(map(router_of, tables))
    return sum(type(thing) is EarlyRows and thing.router in routers for thing in gc.get_objects())


def train(client, *, ahead):
    """Every table meets every form of ids. Gives all that was pulled, and how many rows the pulls have fetched."""
    rng = np.random.default_rng(client.rank)
    tables = [client.table(name, init=pserver.Normal(1, seed=1), **spec) for name, spec in TABLES.items()]
    batches = [{table: rng.integers(table.height or 30, size=24) for table in tables} for _ in FORMS]
    wanted = [
        {table: FORMS[(step + place) % len(FORMS)](batch[table]) for place, table in enumerate(tables)}
        for step, batch in enumerate(batches)
    ]
    seen = []
    for step, batch in enumerate(batches):
        seen += client.pull(wanted[step]).values()
        for later in wanted[step + 1 : step + 3] if ahead and step % 2 == 0 else ():
            client.prefetch(later)
        gradients = {t: (ids[:9], random_values(rng, (9, t.dim), t.dtype)) for t, ids in batch.items()}
        client.push(gradients, wait=not ahead)
    return seen, client.stats()["pulls"]["rows"]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_ranks_that_look_ahead_pull_the_bits_of_a_plain_run(shared_cluster, shared_memory):
    plain = run_ranks(shared_cluster(2), 3, lambda client: train(client, ahead=False))
    ahead = run_ranks(
        shared_cluster(2), 3, lambda client: train(client, ahead=True), shared_memory=shared_memory
    )
    for (expected, all_rows), (found, late_rows) in zip(plain, ahead, strict=True):
        assert [same_bits(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)
        assert late_rows < all_rows / 4


def test_only_the_rows_that_a_push_has_changed_travel_again_and_before_the_pull(client):
    table = plain_table(client)
    prefetched(client, table, [1, 1, 2, 7, 11])
    table.push([1, 5, 11], [[1], [2], [3]])
    assert pulled(client, table, [1, 1, 2, 7, 11]) == ([-1, -1, 0, 0, -3], 0)
    assert client.stats()["prefetches"]["rows"] == 4 + 2
    assert pulled(client, table, [1, 1, 2, 7, 11]) == ([-1, -1, 0, 0, -3], 4)


def test_a_pull_fetches_what_another_client_has_written_since(client):
    addresses = connection_of(client).shards.addresses
    table = plain_table(client)
    with pserver.connect(addresses, mode="read") as reader:
        seen = reader.table("t")
        prefetched(reader, seen, [0, 3, 8, 9])
        table.push([3, 4], [[1], [1]])
        table.assign([9], [[5]])
        assert pulled(reader, seen, [0, 3, 8, 9]) == ([0, -1, 0, 5], 2)


def test_a_pull_shows_the_first_write_to_a_narrow_row_on_disk_and_leaves_unwritten_ones(tmp_path):
    with connect(cores := new_cores(2, tmp_path)) as client:
        table = plain_table(client, init=pserver.Normal(), storage_dtype="bfloat16", tier="disk")
        other = connect(cores).table("t")
        other.push([1, 2], [[1], [1]])
        prefetched(client, table)
        other.push([3], [[1]])
        other.delete([2, 4])
        assert pulled(client, table, ALL) == (other.pull(ALL)[:, 0].tolist(), 2)


def test_a_pull_shows_that_a_row_has_been_admitted_or_has_expired_since_its_prefetch(client):
    table = plain_table(client, height=None, admit_after=2, expire_after=2)
    for _ in range(4):
        prefetched(client, table, [7])
    seen = []
    for ids in ([7], [7], [], []):
        table.push(ids, np.ones((len(ids), 1)))
        seen += pulled(client, table, [7])[0]
    assert seen == [0, -1, -1, 0]
    assert client.stats()["pulls"]["rows"] == 0


def test_a_table_that_is_loaded_or_made_again_is_pulled_afresh(client, tmp_path):
    table = plain_table(client)
    with pserver.connect(connection_of(client).shards.addresses) as other:
        table.assign(ALL, np.full((12, 1), 4))
        client.save(tmp_path / "saved")
        prefetched(client, table)
        other.drop_table("t")
        plain_table(other)
        assert pulled(client, table, ALL) == ([0] * 12, 12)
        prefetched(client, table)
        other.load(tmp_path / "saved")
        assert pulled(client, table, ALL) == ([4] * 12, 12)
        prefetched(client, table)
        other.drop_table("t")
        with pytest.raises(pserver.TableNotFound):
            table.pull(ALL)


def test_the_caller_may_overwrite_its_ids_and_keeps_the_rows_that_it_has_pulled(client):
    table = plain_table(client)
    table.assign(ALL, ALL[:, None])
    ids = np.array([1, 9])
    with stalled(client):
        client.prefetch({table: ids})
        client.prefetch({table: ids})
        ids[:] = [2, 10]
    assert pulled(client, table, ids) == ([2, 10], 2)
    first = table.pull([1, 9])
    first += 100
    table.push([1], [[1]])
    assert pulled(client, table, [1, 9]) == ([0, 9], 0)
    assert first[:, 0].tolist() == [101, 109]


def test_early_rows_serve_only_a_pull_of_the_same_handle_and_kind(client):
    table, half = plain_table(client), plain_table(client, wire_dtype="bfloat16")
    table.assign([1, 9], [[257], [1]])
    prefetched(client, half, [1, 9])
    prefetched(client, table, pserver.Bags([[1, 9]]))
    assert pulled(client, table, [1, 9]) == ([257, 1], 2)
    assert pulled(client, table, pserver.Bags([1, 9], [0, 1], weights=[2, 3])) == ([514, 3], 0)
    assert pulled(client, half, [1, 9]) == ([256, 1], 0)


def test_a_prefetch_refuses_wrong_types_and_leaves_wrong_ids_to_its_pull(client):
    table = plain_table(client)
    for wrong, text in [([table], "expected a dict"), ({"t": [1]}, "not a table"), ({table: [0.5]}, "ids")]:
        with pytest.raises(TypeError, match=text):
            client.prefetch(wrong)
    client.prefetch({})
    assert client.stats()["prefetches"]["calls"] == 0
    with stalled(client):
        client.prefetch({table: [12]})
        client.prefetch({table: [1]})
        table.push([1], [[1]])
    with pytest.raises(ValueError, match="12"):
        table.pull([12])
    assert table.pull([1]).tolist() == [[-1]]
    client.close()
    with pytest.raises(pserver.PServerError, match="closed"):
        client.prefetch({table: [1]})


def test_prefetches_that_are_never_pulled_stay_bounded_and_stop_travelling(client):
    plain_table(client)
    handles = [client.table("t") for _ in range(3 * MAX_PER_TABLE)]
    with stalled(client):
        for table in handles:
            client.prefetch({table: ALL})
        assert early_rows_in_memory(handles) == MAX_PER_TABLE
    for _ in range(MAX_WRITES + 3):
        let_prefetches_end(client)
        table.push([0], [[1]])
    assert client.stats()["prefetches"]["rows"] == MAX_PER_TABLE * (12 + MAX_WRITES)
    assert early_rows_in_memory(handles) == 0


def test_an_interrupt_while_a_refresh_is_queued_leaves_no_rows_that_it_could_still_change(
    client, monkeypatch
):
    table, backlog = plain_table(client), connection_of(client)._backlog
    prefetched(client, table, [1])
    add = backlog.add

    def add_then_interrupt(job):
        add(job)
        raise KeyboardInterrupt

    with stalled(client):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(backlog, "add", add_then_interrupt)
            table.push([1], [[1]])
        rows = table.pull([1])
        table.push([1], [[1]])
    let_prefetches_end(client)
    assert rows.tolist() == [[-1]]


def test_a_prefetch_asks_once_and_takes_no_lease_when_the_shards_are_at_different_steps(client, monkeypatch):
    table, shards, sent = plain_table(client), connection_of(client).shards, []
    ask = shards.ask

    def ask_mid_step(messages, **options):
        sent.extend(message.request.WhichOneof("operation") for message in messages.values())
        answers = yield from ask(messages, **options)
        answers[0].reply.round.number += 1
        return answers

    with monkeypatch.context() as patch:
        patch.setattr(shards, "ask", ask_mid_step)
        prefetched(client, table)
    assert sent == ["pull", "pull"]
    assert pulled(client, table, ALL) == ([0] * 12, 0)


def test_only_the_first_of_the_queued_prefetches_waits_for_an_absent_shard(client, monkeypatch):
    table, all_queued, tries = plain_table(client), threading.Event(), []

    def absent(*_):
        tries.append(all_queued.wait(60))
        raise pserver.ShardUnavailable("shard 0 has not answered")

    table.push(ALL, ALL[:, None])
    monkeypatch.setattr("pserver_trainer.connection.fetch", absent)
    for row in range(4):
        table.prefetch([row])
    all_queued.set()
    assert [table.pull([row]).item() for row in range(4)] == [0, -1, -2, -3]
    assert tries == [True]


def test_threads_that_share_a_client_each_see_their_own_pushes(client):
    table = plain_table(client)

    def work(own):
        seen = []
        for step in range(25):
            client.prefetch({table: ALL})
            table.push([own, own + 6], [[1], [1]], wait=bool(step % 2))
            seen.append(table.pull(ALL))
        return seen

    with ThreadPoolExecutor(3) as pool:
        for own, seen in enumerate(list(pool.map(work, range(3)))):
            assert [rows[[own, own + 6], 0].tolist() for rows in seen] == [[-n, -n] for n in range(1, 26)]
    assert client.stats()["prefetches"]["rows"] > 0


FORKS_DURING_A_PREFETCH = """
import os, signal, sys, threading, pserver
from pserver_trainer.connection import router_of
from tests.support import plain_table

client = pserver.connect(sys.argv[1:])
table = plain_table(client)
table.push([1], [[1]])
router, began, release = router_of(table), threading.Event(), threading.Event()
new_plan = router.new_plan
router.new_plan = lambda ids: (began.set(), release.wait(), new_plan(ids))[-1]
client.prefetch({table: [1]})
table.push([1], [[1]], wait=False)
began.wait()
if not (pid := os.fork()):
    signal.alarm(30)
    for call in (lambda: client.prefetch({table: [1]}), lambda: table.pull([1]), lambda: client.push({}, wait=False)):
        try:
            call()
        except pserver.PServerError as error:
            print("forked" in str(error))
    client.close()
    with pserver.connect(sys.argv[1:], mode="read") as own:
        table = own.table("t")
        own.prefetch({table: [1]})
        print(table.pull([1]).item(), own.stats()["pulls"]["rows"], flush=True)
    os._exit(0)
status = os.waitpid(pid, 0)[1]
release.set()
print(status, table.pull([1]).item())
"""


def test_a_child_that_is_forked_during_background_work_is_refused_and_can_look_ahead_itself(shared_cluster):
    done = subprocess.run(
        [sys.executable, "-c", FORKS_DURING_A_PREFETCH, *shared_cluster(2)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        timeout=200,
    )
    assert done.stdout == "True\nTrue\nTrue\n-1.0 0\n0 -2.0\n", done.stderr


async def test_the_asyncio_client_looks_ahead_with_its_own_copy_of_the_ids(shared_cluster):
    async with await pserver.aio.connect(shared_cluster(2)) as client:
        table = await client.table("t", height=12, dim=1, optimizer=pserver.SGD(1))
        ids = np.array([1, 9])
        await table.prefetch(ids)
        ids[:] = 0
        await table.push([9], [[2]])
        assert (await table.pull([1, 9])).tolist() == [[0], [-2]]
        stats = client.stats()
        assert (stats["prefetches"]["calls"], stats["pulls"]["calls"], stats["pulls"]["rows"]) == (1, 1, 0)
        with pytest.raises(TypeError, match="expected a dict"):
            await client.prefetch([table])


@pytest.mark.parametrize(("shared_memory", "path"), [(True, "shared-memory"), (False, "grpc")])
def test_stats_count_the_distinct_rows_and_their_bytes(shared_cluster, shared_memory, path):
    with pserver.connect(shared_cluster(2), shared_memory=shared_memory) as client:
        table = plain_table(client, dim=16)
        ids, row_bytes = [*range(8), 0, 0], 8 + 16 * 4
        table.pull(ids)
        table.push(ids, np.ones((10, 16)), wait=False)
        prefetched(client, table, ids)
        table.pull(ids)
    stats = client.stats()
    assert stats.pop("transports") == [path, path]
    assert stats.pop("waiting") == {"calls": 0, "seconds": 0}
    assert all(totals.pop("seconds") > 0 for totals in stats.values())
    padding = [totals.pop("bytes") - 8 * row_bytes for totals in stats.values()]
    assert all(0 <= size <= 2 * 64 for size in (padding[0] - 8 * 8, *padding[1:])), padding
    assert stats == {
        "pulls": {"calls": 2, "rows": 8},
        "pushes": {"calls": 1, "rows": 8},
        "prefetches": {"calls": 1, "rows": 8},
    }


def test_stats_count_the_wait_of_the_rank_that_comes_first(shared_cluster):
    def work(client):
        table, connection = plain_table(client), connection_of(client)
        if client.rank == 1:
            wait_until(
                lambda: all(state.waiting_for for state in connection.read(connection.shards.settle()))
            )
        table.push([0], [[1]])
        return client.stats()["waiting"]

    first, last = run_ranks(shared_cluster(2), 2, work)
    assert first["calls"] == 1 and first["seconds"] > 0
    assert last == {"calls": 0, "seconds": 0}
