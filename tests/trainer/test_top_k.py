"""`table.top_k` against plain NumPy, on real shards and on cores in this process."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver.shard.core import ranking
from pserver.shard.net.rankings import Rankings
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY, decode_records
from pserver_trainer.protocol.shards import Shards
from tests.direct import connect, new_cores
from tests.paths import SERVE
from tests.support import plain_table, run_ranks, stub


def reference(ids, rows, queries, k):
    """Every score, summed column by column, and a full sort."""
    wide = np.complex128 if rows.dtype.kind == "c" else np.float64
    rows, queries = (np.array(each, wide, ndmin=2).view(np.float64) for each in (rows, queries))
    scores = np.zeros((len(queries), len(rows)))
    with np.errstate(all="ignore"):
        for column in range(rows.shape[1]):
            scores += queries[:, column, None] * rows[:, column]
    scores[np.isnan(scores)] = np.nan
    order = np.array([np.lexsort((ids, -each))[:k] for each in scores])
    return np.asarray(ids)[order], np.take_along_axis(scores, order, 1)


def check(table, ids, rows, queries, k):
    found, expected = table.top_k(queries, k), reference(ids, rows, queries, k)
    assert found[0].tolist() == expected[0].tolist()
    assert found[1].tobytes() == expected[1].tobytes()


def normal(rng, shape, dtype):
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if "complex" in dtype else values).astype(dtype)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("pserver.shard.tables.table.ROW_FILE_BYTES", 8000)
    monkeypatch.setattr("pserver.shard.core.frozen_view.ROW_FILE_BYTES", 8000)
    monkeypatch.setattr("pserver_kernels.cpu.ranking._TILE", 256)
    monkeypatch.setattr("pserver_proto.limits.MAX_QUERIES", 4)


@pytest.mark.parametrize("shards", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_real_shards_give_the_bits_of_the_reference(shared_cluster, shards):
    rng = np.random.default_rng(0)
    specs = [
        {"dtype": "float32"},
        {"dtype": "float32", "storage_dtype": "bfloat16", "placement": "hash"},
        {"dtype": "float64", "height": None},
        {"dtype": "complex64", "height": None},
        {"dtype": "complex128"},
    ]
    with pserver.connect(shared_cluster(shards)) as client:
        for number, spec in enumerate(specs):
            table = plain_table(client, f"t{number}", **{"height": 500, "dim": 19} | spec)
            ids = np.arange(500) if table.height else rng.integers(-(2**63), 2**63, 500)
            table.assign(ids, normal(rng, (200, 19), spec["dtype"])[rng.integers(0, 200, 500)])
            for k in (1, 10, 10**12):
                check(table, ids, table.pull(ids), normal(rng, (5, 19), spec["dtype"]), k)


def test_many_queries_take_each_path(shared_cluster, path):
    with path.connect(shared_cluster(2, *SERVE)) as client:
        table = plain_table(client, height=40, dim=3, init=pserver.Normal(std=1))
        check(table, np.arange(40), table.to_dense(), np.random.default_rng(0).standard_normal((1100, 3)), 7)


def hard_cases(rng, dtype):
    """Rows and queries on which BLAS alone would go wrong."""
    number, shape = np.finfo(dtype), (700, 8)
    rows, queries = rng.standard_normal(shape), rng.standard_normal((6, 8))
    yield np.zeros(shape), queries
    yield np.ones(shape), queries
    yield rows, np.zeros((2, 8))
    yield rng.integers(-1, 2, shape), rng.integers(-1, 2, (6, 8))
    yield rows[0] * (1 + number.eps * rng.integers(-2, 3, shape)), queries
    cancelling = rows.copy()
    cancelling[:, 0] *= 1 / number.eps
    cancelling[:, 5] = -cancelling[:, 0]
    yield cancelling, np.ones((1, 8))
    yield rows * float(number.smallest_subnormal) * 4, queries
    yield rows * float(number.tiny) ** 0.5, queries * float(number.tiny) ** 0.5 * float(number.eps)
    yield abs(rows) * float(number.tiny), abs(queries) * float(number.eps) / 4
    yield rows, queries * 1e-320
    yield rows * 1e-30, queries * 1e300
    yield rows * (float(number.max) / 8), queries * 4
    yield rows * 10.0 ** rng.integers(-30, 30, shape), queries * 10.0 ** rng.integers(-30, 30, (6, 8))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_cancellation_underflow_and_overflow_change_nothing(small_pieces, dtype):
    rng = np.random.default_rng(1)
    table = plain_table(connect(new_cores(3)), height=None, dim=8, dtype=dtype)
    ids = rng.integers(-(2**63), 2**63, 700)
    for rows, queries in hard_cases(rng, dtype):
        table.assign(ids, rows.astype(dtype))
        for k in (3, 60, 690):
            check(table, ids, rows.astype(dtype), queries, k)


def test_a_row_that_is_not_finite_hides_no_other():
    (core,) = cores = new_cores(1)
    table = plain_table(connect(cores), height=5)
    rows = np.array([[np.nan], [-np.inf], [1], [np.inf], [0]], np.float32)
    core.catalog.get("t").assign(np.arange(5), rows)
    for k in range(1, 6):
        check(table, np.arange(5), rows, [[1], [0], [-1]], k)


def test_shapes_empty_tables_and_the_order_of_large_ids(client):
    table = plain_table(client, height=None, dim=2)
    assert [each.shape for each in table.top_k(np.ones((4, 2)), 3)] == [(4, 0)] * 2
    table.assign([5, 2**63 + 1, 0, 9], [[1, 0], [1, 0], [1, 0], [2, 0]])
    table.delete([0])
    ids, scores = table.top_k([1, 0], 5)
    assert (ids.tolist(), scores.tolist()) == ([9, 1 - 2**63, 5], [2, 1, 1])
    assert (ids.dtype, scores.dtype) == (np.int64, np.float64)
    assert table.top_k(np.ones((2, 4, 5)).T, 2)[0].shape == (5, 4, 2)
    assert table.top_k(np.ones((0, 2)), 5)[0].shape == (0, 3)
    assert table.top_k([1, 0], 0)[0].shape == (0,)


def test_a_complex_score_conjugates_the_row(client):
    table = plain_table(client, height=2, dtype="complex64")
    table.assign([0, 1], [[1 - 2j], [3 + 4j]])
    assert [each.tolist() for each in table.top_k([5 + 6j], 2)] == [[1, 0], [39, -7]]
    assert table.top_k([2], 2)[1].tolist() == [6, 2]


def test_bad_arguments_are_named():
    client = connect(new_cores(1))
    table = plain_table(client, dim=2)
    for queries, k, kind, message in [
        ([1, 2, 3], 1, ValueError, r"shape \(3,\), expected \(2,\)"),
        (1, 1, ValueError, r"shape \(\)"),
        ([[1, 2], [np.nan, 1]], 1, ValueError, r"queries\[1, 0\] is nan"),
        ([1j, 1], 1, TypeError, "expected real numbers"),
        (["a", "b"], 1, TypeError, "expected numbers"),
        ([1, 2], -1, ValueError, "k is -1"),
        ([1, 2], 1.0, TypeError, "k is 1.0"),
    ]:
        with pytest.raises(kind, match=f"table 't'.*{message}"):
            table.top_k(queries, k)
    client.drop_table("t")
    with pytest.raises(pserver.TableNotFound):
        table.top_k([1, 2], 1)
    plain_table(client, dim=3)
    with pytest.raises(pserver.TableConflict):
        table.top_k([1, 2], 1)


@pytest.mark.parametrize("unknown", [["rank_view"], ["rank_view", "freeze"]])
def test_an_old_shard_is_named(unknown):
    def forget(shard, request):
        for name in unknown if shard == 1 else ():
            request.ClearField(name)

    cores = new_cores(2)
    with pytest.raises(pserver.PServerError, match=r"shard 1 \(direct:1\) is too old for top_k"):
        plain_table(connect(cores, before=forget)).top_k([1], 1)
    assert not any(len(core.views) for core in cores)


def test_steps_between_its_requests_are_not_seen(small_pieces):
    cores, ids = new_cores(2), np.arange(2000)
    table = plain_table(connect(cores, "job"), height=2000, dim=2, init=pserver.Normal(std=1))
    rows, rng = table.to_dense(), np.random.default_rng(0)

    def train(shard, request):
        if request.HasField("rank_view"):
            table.push(rng.integers(0, 2000, 50), rng.standard_normal((50, 2)))

    check(connect(cores, before=train).table("t"), ids, rows, rng.standard_normal((9, 2)), 20)
    assert table.steps() > 10


def test_it_gives_up_if_its_view_is_always_lost():
    def lose(shard, request):
        if request.HasField("rank_view"):
            request.rank_view.key = 1

    with pytest.raises(pserver.PServerError, match="lost its view 3 times"):
        plain_table(connect(new_cores(1), before=lose)).top_k([1], 1)


def test_one_whole_step_is_seen_beside_a_job(shared_cluster):
    addresses, seen, done = shared_cluster(2), set(), threading.Event()

    def train(client):
        table = plain_table(client, height=50)
        while not done.is_set():
            table.push(np.arange(50), -np.ones((50, 1)))

    with pserver.connect(addresses) as client, ThreadPoolExecutor() as pool:
        table = plain_table(client, height=50)
        job = pool.submit(run_ranks, addresses, 1, train)
        try:
            while len(seen) < 10 and not job.done():
                ids, scores = table.top_k([1], 50)
                assert ids.tolist() == list(range(50)) and len(set(scores)) == 1
                seen.add(scores[0])
        finally:
            done.set()
        job.result()
    assert stub(addresses[0]).Call(pb.Request(describe={}), timeout=60).info.views == 0


def test_the_core_is_free_during_the_arithmetic_and_a_repeat_joins_it(monkeypatch):
    (core,) = cores = new_cores(1)
    plain_table(connect(cores), height=3).assign([1], [[2]])
    rank, calls, go_on = ranking.rank, [], threading.Event()
    monkeypatch.setattr(ranking, "rank", lambda *given: calls.append(go_on.wait(60)) or rank(*given))
    monkeypatch.setattr("pserver.shard.net.rankings._limit_blas", lambda: None)

    async def main():
        runner = Runner(core, None, Stats())
        rankings = Rankings(runner)
        frozen, _ = await runner.execute(pb.Request(freeze={"values_only": True}), EMPTY)
        wanted = pb.RankView(key=frozen.view.key, piece=1, k=1, count=1, width=1, floors_at=8)

        async def ask(wait_ms):
            payload = np.array([3, -np.inf]).view(np.uint8)
            return await rankings.execute(pb.Request(rank_view=wanted, wait_ms=wait_ms), payload, None)

        for _ in range(2):
            assert (await ask(20))[0].failure.code == pb.Failure.BUSY
            assert (await runner.execute(pb.Request(describe={}), EMPTY))[0].info.views == 1 and not calls
        go_on.set()
        for count in (1, 2):
            reply, payload = await ask(0)
            found = {name: each.tolist() for name, each in decode_records(reply.records, payload).items()}
            assert found == {"counts": [1], "ids": [1], "scores": [6]} and calls == [True] * count
        wanted.count = 1025
        assert "over the limit of 1024" in (await ask(0))[0].failure.message
        rankings.close()
        await runner.close()

    asyncio.run(main())


def test_aio(shared_cluster):
    async def main():
        async with await pserver.aio.connect(shared_cluster(2)) as client:
            table = await plain_table(client)
            await table.assign([3, 8], [[1], [-1]])
            found = await asyncio.gather(*(table.top_k([sign], 2) for sign in [1, -1] * 4))
            assert [ids.tolist() for ids, _ in found] == [[3, 0], [8, 0]] * 4

    asyncio.run(main())


@pytest.mark.slow
def test_it_starts_again_after_a_restart(tmp_path, monkeypatch, caplog):
    """Each shard has several pieces of the real size."""
    with pserver.LocalCluster(2, data_dir=tmp_path) as cluster, pserver.connect(cluster.addresses) as client:
        table = plain_table(client, height=300_000, dim=32, init=pserver.Normal(std=1))
        ask, restarts = Shards.ask, [1]

        def restart_once(self, messages, **options):
            if restarts and any(each.request.rank_view.piece == 2 for each in messages.values()):
                cluster.restart(restarts.pop())
            return ask(self, messages, **options)

        monkeypatch.setattr(Shards, "ask", restart_once)
        check(table, np.arange(300_000), table.to_dense(), np.random.default_rng(0).random((4, 32)), 100)
        assert not restarts and "starting top_k() again" in caplog.text


@pytest.mark.slow
def test_blas_is_kept_to_the_thread_that_calls_it():
    script = """
import time, numpy as np
from pserver.shard.net.rankings import _limit_blas
_limit_blas()
matrix = np.ones((2000, 2000))
time.sleep(1)  # A new pool's threads spin for a while.
process, thread = time.process_time(), time.thread_time()
matrix @ matrix
assert time.thread_time() - thread > 0.9 * (time.process_time() - process)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OPENBLAS_NUM_THREADS": "2"}, check=True)
