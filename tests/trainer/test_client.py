"""One asynchronous client on real shards."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.reference import DTYPES, OPTIMIZERS, VECTORS, ReferenceTable, array, random_values, same_bits
from tests.support import column, plain_table


@pytest.mark.parametrize("case", VECTORS["optimizer"], ids=lambda case: case["id"])
def test_optimizers_match_the_recorded_runs(client, case):
    param = array(case["param"])
    optimizer = {"sgd": pserver.SGD, "adagrad": pserver.Adagrad, "adam": pserver.Adam}[case["optimizer"]]
    table = plain_table(
        client, height=len(param), dim=param.shape[1], dtype=param.dtype, optimizer=optimizer(**case["hyper"])
    )
    table.assign(range(len(param)), param)
    for step, after in zip(case["steps"], case["after"], strict=True):
        table.push(step["rows"], array(step["values"]))
        assert table.to_dense().dtype == param.dtype
        np.testing.assert_allclose(table.to_dense(), array(after), rtol=0, atol=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shared_memory", [True, False])
def test_many_tables_in_one_step_match_numpy_bit_for_bit(shared_cluster, dtype, shared_memory):
    rng, references = np.random.default_rng(0), {}
    with pserver.connect(shared_cluster(3), shared_memory=shared_memory) as client:
        for k, (name, hyper) in enumerate(OPTIMIZERS):
            spec = {"optimizer": getattr(pserver, name)(**hyper), "placement": ["range", "hash"][k % 2]}
            table = plain_table(
                client, f"t{k}", height=20, dim=5, dtype=dtype, init=pserver.Normal(1, k), **spec
            )
            references[table] = ReferenceTable(name, hyper, table.to_dense().__getitem__)
        for count in (30, 0, 3, 30):
            step = {
                table: (rng.integers(20, size=count), random_values(rng, (count, 5), dtype))
                for table in references
            }
            client.push(step)
            for table, reference in references.items():
                reference.step([step[table]])
        for table, rows in client.pull(dict.fromkeys(references, range(20))).items():
            assert same_bits(rows, references[table].pull(range(20)))
        assert client.step == 4


def test_repeats_are_summed_before_the_optimizer_sees_them(client):
    table = plain_table(client, optimizer=pserver.Adagrad(1), dtype="float64")
    table.push([3, 3], [[1], [2]])
    assert column(table)[3] == pytest.approx(-1)
    table.push([3], [[4]])
    assert column(table)[3] == pytest.approx(-1.8)


def test_decay_touches_only_listed_rows(client):
    table = plain_table(client, optimizer=pserver.SGD(0.1, decay=0.5))
    table.assign(range(12), np.ones((12, 1)))
    for _ in range(2):
        table.push([2], [[0]])
    assert column(table) == pytest.approx([1, 1, 0.9025] + [1] * 9)


def test_a_rate_holds_for_one_push_on_every_shard(client):
    table, other = plain_table(client, optimizer=pserver.SGD(0.1)), plain_table(client, "u")
    table.push([0, 11], [[1], [1]])
    client.push({table: ([0, 11], [[1], [1]]), other: ([0], [[1]])}, lr={table: 0.01})
    assert table.pull([0, 11])[:, 0] == pytest.approx([-0.11, -0.11])
    assert column(other)[0] == -1


def test_clipping_takes_the_norm_of_the_merged_gradient_over_shards_and_tables(client):
    table, other = plain_table(client, dim=2), plain_table(client, "u")
    client.push({table: ([0, 11, 0], [[1, 0], [0, 4], [2, 0]])}, clip_norm=1)
    np.testing.assert_allclose(table.pull([0, 11]), [[-0.6, 0], [0, -0.8]], rtol=1e-6)
    client.push({table: ([1], [[3e30, 0]]), other: ([1], [[4e30 + 9e30j]])}, clip_norm=5)
    client.push({other: ([2], [[0.5]])}, clip_norm=1)
    assert [table.pull(1)[0], *column(other)[1:3]] == pytest.approx([-3, -4, -0.5])


def test_gradients_come_sparse_dense_real_or_complex(client):
    real, complex_ = plain_table(client, height=2), plain_table(client, "c", height=2, dtype="complex64")
    for gradient in (
        pserver.SelectedRows([1], [[1 + 2j]], 2),
        np.array([[4], [8 + 1j]]),
        ([0], np.array([[16]], "i2")),
    ):
        client.push({real: gradient, complex_: gradient})
    assert (column(real), column(complex_)) == ([-20, -9], [-20, -9 - 3j])


@pytest.mark.parametrize(
    "ids",
    [
        3,
        [],
        [[1, 2], [11, 1]],
        np.arange(12)[::-3],
        np.arange(12, dtype="u1").reshape(3, 4).T,
        np.array([5], ">i4"),
        np.zeros((2, 0), int),
    ],
)
def test_ids_may_have_any_shape_stride_and_integer_type(client, ids):
    table, values = plain_table(client, dim=2), np.arange(24, dtype="f4").reshape(12, 2)
    table.assign(range(12), values)
    index = np.asarray(ids, int)
    assert same_bits(table.pull(ids), values[index])
    table.push(ids, np.ones((*index.shape, 4))[..., ::2])
    np.subtract.at(values, index, 1)
    assert same_bits(table.to_dense(), values)


def test_results_are_the_callers_own_and_ids_may_change_in_place(client):
    table, ids = plain_table(client), np.arange(6)
    before = table.pull(ids)
    ids[5] = 11
    table.push(ids, np.ones((6, 1)))
    assert table.pull(ids).tolist() == [[-1]] * 6 and not before.any() and before.flags.writeable
    assert column(table) == [-1] * 5 + [0] * 6 + [-1]


def test_assign_takes_the_last_of_a_repeat_and_keeps_optimizer_state(client):
    table = plain_table(client, optimizer=pserver.Adagrad(1))
    table.push([3], [[3]])
    table.assign([3, 9, 3], [[7], [8], [0]])
    table.push([3], [[4]])
    assert table.pull([3, 9])[:, 0] == pytest.approx([-0.8, 8])
    assert client.step == 2


@pytest.mark.parametrize("placement", ["range", "hash"])
def test_scan_gives_each_row_once_in_bounded_chunks(client, placement):
    table = plain_table(
        client, height=9000, dim=300, dtype="complex64", init=pserver.Uniform(-1, 1, 5), placement=placement
    )
    chunks = list(table.scan())
    ids, values = (np.concatenate(pieces) for pieces in zip(*chunks, strict=True))
    assert len(chunks) > 2 and sorted(ids) == list(range(9000)) and table.count() == 9000
    assert same_bits(values, table.to_dense()[ids])


@pytest.mark.parametrize(
    ("ids", "values", "error", "message"),
    [
        (
            [0, 1, 2, 12],
            np.ones((4, 1)),
            ValueError,
            r"table 't': ids\[3\] is 12, outside \[0, 12\); use height=None",
        ),
        (np.array([2**63], "u8"), [[1]], ValueError, "outside"),
        ([0.5], [[1]], TypeError, r"ids\[0\] is 0.5"),
        ([0], [[1, 2]], ValueError, r"shape \(1, 2\), expected \(1, 1\)"),
        ([0], [["1"]], TypeError, "expected numbers"),
        ([0, 11], [[1], [np.nan]], ValueError, "id 11 is not finite"),
        ([0, 11], [[1], [complex(0, np.inf)]], ValueError, "id 11 is not finite"),
        ([0, 11], [[1], [1e300]], ValueError, "id 11 is not finite"),
        ([0, 11], [[1], [2e19]], ValueError, "square overflows float32"),
        ([0, 11, 11], [[1], [1e19], [1e19]], ValueError, "square overflows float32"),
    ],
)
def test_a_bad_push_is_named_and_changes_nothing(client, ids, values, error, message):
    table, other = plain_table(client), plain_table(client, "u")
    with pytest.raises(error, match=message) as caught:
        client.push({other: ([0], [[1]]), table: (ids, values)})
    assert isinstance(caught.value, pserver.StepRefused)
    table.push([5], [[1]])
    assert (column(table), column(other), client.step) == ([0] * 5 + [-1] + [0] * 6, [0] * 12, 1)


def test_other_bad_writes_are_named(client):
    table, ftrl = plain_table(client), plain_table(client, "f", optimizer=pserver.FTRL(0.1))
    for attempt, message in [
        (lambda: table.assign([0], [[np.inf]]), "expected a finite number"),
        (lambda: table.assign([0], [[1j]]), "complex values cannot be assigned"),
        (lambda: ftrl.push([0], [[1]], lr=0), "FTRL divides by it"),
        (lambda: client.push({table: pserver.SelectedRows([0], [[1]], 5)}), "height is 5, expected 12"),
        (lambda: client.push({table: np.ones((5, 1))}), r"an array of shape \(12, 1\)"),
        (lambda: client.push({"t": ([0], [[1]])}), "'t' is not a table of this client"),
        (lambda: client.push({table: [[0, 1], [[1], [1]]]}), r"table 't'.*an \(ids, values\) tuple"),
        (lambda: pickle.dumps(table), "cannot be pickled"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
    assert not table.to_dense().any()


def test_a_second_client_attaches_and_a_different_spec_is_refused(client):
    plain_table(client, dim=2).push([1], [[1, 2]])
    with pserver.connect(connection_of(client).shards.addresses, mode="read") as reader:
        table = reader.table("t")
        assert (table.height, table.dim, table.dtype, table.pull(1).tolist()) == (12, 2, np.float32, [-1, -2])
        assert plain_table(reader, dim=2, optimizer=pserver.SGD(0.5)).optimizer.lr == 0.5
        with pytest.raises(pserver.TableConflict, match="dim is 2, not 3"):
            plain_table(reader, dim=3)
        with pytest.raises(pserver.TableNotFound, match=r"no table 'u'; the shards have \['t'\]"):
            plain_table(reader, "u")
        with pytest.raises(ValueError, match="read-only"):
            table.push([1], [[1, 2]])
        client.drop_table("t")
        with pytest.raises(pserver.TableNotFound):
            table.pull([1])


@pytest.mark.parametrize("change", [{"height": 8}, {"dtype": "float64"}, {"dim": 2}, {"placement": "hash"}])
def test_a_handle_on_a_table_that_was_made_again_is_refused_by_every_shard(client, change):
    stale = plain_table(client)
    client.drop_table("t")
    table = plain_table(client, **change)
    for attempt in (
        lambda: stale.push([0, 11], [[1], [1]]),
        lambda: stale.pull([0]),
        lambda: next(stale.scan()),
    ):
        with pytest.raises(pserver.TableConflict, match="made again"):
            attempt()
    assert not table.to_dense().any()


def test_a_table_too_large_for_memory_is_refused(client):
    with pytest.raises(pserver.OutOfSpace, match=r"table 't' needs [\d.]+ TiB"):
        plain_table(client, height=10**12, dim=64)
    assert plain_table(client).count() == 12


@pytest.mark.parametrize(
    ("megabytes", "shards", "shared_memory"),
    [
        *((size, 2, shared) for size in (25, 90) for shared in (True, False)),
        # Over 2 GiB to one shard. It takes over 9 GB of memory, so there is only one such case.
        pytest.param(2200, 1, True, marks=pytest.mark.slow),
    ],
)
def test_a_large_transfer_is_one_operation(shared_cluster, megabytes, shards, shared_memory):
    count, dim = megabytes * 250, 1000
    with pserver.connect(shared_cluster(shards), shared_memory=shared_memory) as client:
        table = plain_table(client, height=count, dim=dim)
        values = np.add.outer(np.arange(count, dtype="f4"), np.arange(dim, dtype="f4"))
        table.push(np.arange(count), values)
        values += table.pull(np.arange(count))
        assert not values.any() and client.step == 1
        client.drop_table("t")


def test_threads_share_a_client(client):
    table = plain_table(client, dim=8)

    def work(k):
        for step in range(1, 41):
            table.push([k, 11], np.ones((2, 8)))
            assert (table.pull([k]) == -step).all()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert column(table) == [-40] * 6 + [0] * 5 + [-240]


def test_a_write_from_inside_a_write_is_refused_rather_than_stuck(client, tmp_path):
    class SavesWhenRead:
        """Runs in the middle of a push, as a signal handler would."""

        def __array__(self, *_, **__):
            client.save(tmp_path)

    table = plain_table(client)
    with pytest.raises(pserver.PServerError, match="set a flag"):
        table.push([0], SavesWhenRead())
    table.push([0], [[1]])
    assert column(table)[0] == -1


@pytest.mark.parametrize(
    ("other", "handler"),
    [("save", "save"), ("save", "close"), ("push", "push"), ("push", "pull"), ("push", "step")],
)
def test_a_call_from_inside_a_write_never_waits_for_one_that_waits_for_that_write(
    client, tmp_path, other, handler
):
    table, connection = plain_table(client), connection_of(client)
    calls = {
        "save": lambda: client.save(tmp_path),
        "close": client.close,
        "push": lambda: table.push([1], [[1]], wait=False),
        "pull": lambda: table.pull([0]),
        "step": lambda: client.step,
    }

    class Interrupted:
        def __array__(self, *_, **__):
            others.append(pool.submit(calls[other]))
            while not (connection.copies._in_turn or connection.has_background_pushes):
                time.sleep(0.001)
            with pytest.raises(pserver.PServerError, match="set a flag"):
                calls[handler]()
            return np.ones((1, 1))

    with ThreadPoolExecutor(1) as pool:
        others = []
        table.push([0], Interrupted())
        others[0].result()
    assert column(table)[:2] == [-1, -1 if other == "push" else 0]


def test_a_closed_client_says_so(client):
    table = plain_table(client)
    client.close()
    client.close()
    with pytest.raises(pserver.PServerError, match="closed"):
        table.pull([0])


def test_threads_give_the_same_bits():
    found, rng = [], np.random.default_rng(0)
    ids, values = rng.integers(40_000, size=60_000), rng.standard_normal((60_000, 100), "f4")
    for threads in (1, 3):
        with (
            pserver.LocalCluster(1, serve_args=[f"--threads={threads}"]) as cluster,
            pserver.connect(cluster.addresses) as client,
        ):
            table = plain_table(
                client, height=40_000, dim=100, optimizer=pserver.Adam(), init=pserver.Normal(1, 1)
            )
            table.push(ids, values)
            found.append(table.to_dense())
    assert same_bits(*found)
