"""Unbounded ids, admission, expiry, bags and narrow wire types."""

import contextlib
import os
import signal

import numpy as np
import pytest

import pserver
from tests.reference import ReferenceTable, merged, random_values, real, same_bits
from tests.support import column, plain_table, run_ranks

EXTREMES = [0, -1, 2**63 - 1, -(2**63), 2**62, 2**32]


def test_an_unseen_id_always_has_the_same_row_and_a_pull_stores_nothing(shared_cluster):
    found = []
    for shards in (1, 3):
        addresses = shared_cluster(shards)
        for _ in range(2):
            with pserver.connect(addresses) as client:
                table = plain_table(client, height=None, dim=4, init=pserver.Normal(1, 3))
                found += [table.pull([5, 5, 2**62]) for _ in range(2)]
                assert table.count() == 0 and not list(table.scan())
    assert all(same_bits(rows, found[0]) for rows in found)
    assert same_bits(found[0][0], found[0][1]) and not same_bits(found[0][0], found[0][2])


def test_first_values_depend_on_seed_and_name_and_have_their_distribution(client):
    def first(name, init, **spec):
        rows = plain_table(client, name, **{"height": 5000} | spec, dim=20, init=init).pull(range(5000))
        client.drop_table(name)
        return rows

    rows, uniform = first("a", pserver.Normal(2, 1)), first("a", pserver.Uniform(-1, 3, 1))
    assert abs(rows.mean()) < 0.03 and abs(rows.std() - 2) < 0.03
    assert -1 <= uniform.min() < -0.99 and 2.99 < uniform.max() <= 3
    assert same_bits(rows, first("a", pserver.Normal(2, 1), height=None))
    for other in (first("b", pserver.Normal(2, 1)), first("a", pserver.Normal(2, 2))):
        assert abs(np.corrcoef(rows.ravel(), other.ravel())[0, 1]) < 0.02


def test_every_64_bit_id_is_legal_signed_or_not(client):
    table = plain_table(client, height=None)
    table.push(EXTREMES, np.arange(1, 7)[:, None])
    assert table.pull(np.array(EXTREMES).view("u8"))[:, 0].tolist() == [-1, -2, -3, -4, -5, -6]
    assert table.pull([2**64 - 1, -1])[:, 0].tolist() == [-2, -2]
    assert sorted(np.concatenate([ids for ids, _ in table.scan()])) == sorted(EXTREMES)
    with pytest.raises(ValueError, match="use scan"):
        table.to_dense()


def test_hash_placement_spreads_the_lowest_ids(client):
    for height in (10**6, None):
        table = plain_table(client, str(height), height=height, placement="hash", expire_after=9)
        table.push(np.arange(2000), np.ones((2000, 1)))
        assert [900 < len(ids) < 1100 for ids, _ in table.scan()] == [True, True]


def test_a_step_counts_once_for_admission_however_many_ranks_and_repeats_touch_an_id(shared_cluster):
    def rank(client):
        table, history = plain_table(client, admit_after=3, expire_after=2), []
        for ids in ([1, 1], [1], [1], [], [], [1]):
            table.push(ids, np.ones((len(ids), 1)))
            history.append((table.count(), column(table)[1]))
        return history

    assert run_ranks(shared_cluster(2), 2, rank) == [[(0, 0), (0, 0), (1, -1), (1, -1), (0, 0), (0, 0)]] * 2


class DictTable(ReferenceTable):
    def __init__(self, *arguments, admit_after, expire_after):
        super().__init__(*arguments)
        self.admit_after, self.expire_after, self.counts, self.touched = admit_after, expire_after, {}, {}

    def push(self, ids, values):
        self.steps += 1
        for key, gradient in merged(ids, values).items():
            self.touched[key], self.counts[key] = self.steps, self.counts.get(key, 0) + 1
            if key in self.rows or self.counts[key] >= self.admit_after:
                self.apply(key, real(gradient))
        for key, step in list(self.touched.items()):
            if self.expire_after and self.steps - step >= self.expire_after:
                for known in (self.rows, self.state, self.counts, self.touched):
                    known.pop(key, None)

    def assign(self, ids, values):
        for key, row in zip(ids.tolist(), values, strict=True):
            self.rows[key], self.touched[key] = row, self.steps


@pytest.mark.slow
def test_tables_follow_a_dict_through_growth_restarts_and_moves(tmp_path):
    rng, hyper = np.random.default_rng(0), {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "decay": 0.1}
    universe = np.concatenate([EXTREMES, rng.integers(-(2**63), 2**63, 12_000)])
    rules = [{"admit_after": k, "expire_after": n} for k, n in ((1, None), (1, 3), (3, None), (2, 4))]
    with contextlib.ExitStack() as stack:
        clusters = [
            stack.enter_context(
                pserver.LocalCluster(n, data_dir=tmp_path / str(n), serve_args=["--log-limit=300K"])
            )
            for n in (2, 1)
        ]
        clients, models = (
            [stack.enter_context(pserver.connect(cluster.addresses)) for cluster in clusters],
            {},
        )
        for k, rule in enumerate(rules):
            table = plain_table(
                clients[0],
                f"t{k}",
                height=None,
                dim=2,
                optimizer=pserver.Adam(**hyper),
                init=pserver.Normal(1, k),
                **rule,
            )
            first = dict(zip(universe.tolist(), table.pull(universe), strict=True))
            models[table.name] = DictTable("Adam", hyper, first.__getitem__, **rule)
        for event in rng.permutation(["push"] * 24 + ["assign"] * 3 + ["restart"] * 3 + ["move"] * 3):
            if event == "restart":
                os.kill(clusters[0].pids[-1], signal.SIGKILL)
                clusters[0].restart(len(clusters[0].pids) - 1)
            elif event == "move":
                clients[0].save(tmp_path / "checkpoint")
                clients[1].load(tmp_path / "checkpoint")
                clusters, clients = clusters[::-1], clients[::-1]
            for name, model in models.items():
                table, count = clients[0].table(name), rng.choice([0, 20, 1500])
                ids = universe[(rng.random(count) ** 3 * len(universe)).astype(int)]
                if event in ("push", "assign"):
                    values = random_values(rng, (count, 2), "float32")
                    for target in (table, model):
                        getattr(target, event)(ids, values)
                stored = {
                    key: row.tobytes()
                    for keys, rows in table.scan()
                    for key, row in zip(keys.tolist(), rows, strict=True)
                }
                assert stored == {key: row.tobytes() for key, row in model.rows.items()}
                assert table.count() == len(model.rows)
                assert same_bits(table.pull(universe[:200]), model.pull(universe[:200].tolist()))
    assert len(models["t0"].rows) > 4000 and all(model.rows for model in models.values())
    assert list(tmp_path.glob("*/shard-0/snapshot-*"))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bags_pool_rows_and_spread_gradients_as_a_matrix_would(client, dtype, mode, weighted):
    rng, offsets = np.random.default_rng(0), [0, 0, 1, 6, 6, 20]
    table = plain_table(client, dim=11, dtype=dtype, init=pserver.Normal(1, 0))
    ids, weights, before = rng.integers(12, size=20), rng.random(20) if weighted else None, table.to_dense()
    matrix = np.zeros((6, 12))
    for bag, (start, stop) in enumerate(zip(offsets, [*offsets[1:], 20], strict=True)):
        for i in range(start, stop):
            matrix[bag, ids[i]] += (weights[i] if weighted else 1) / (stop - start if mode == "mean" else 1)
    bags, upstream = (
        pserver.Bags(ids, offsets, weights=weights, mode=mode),
        random_values(rng, (6, 11), dtype),
    )
    np.testing.assert_allclose(table.pull(bags), matrix @ before, atol=1e-5)
    table.push(bags, upstream)
    np.testing.assert_allclose(table.to_dense(), before - matrix.T @ upstream, atol=1e-5)


def test_a_matrix_of_ids_is_one_bag_a_row(client):
    table = plain_table(client)
    table.assign(range(12), np.arange(12)[:, None])
    assert table.pull(pserver.Bags([[1, 2], [11, 11]])).tolist() == [[3], [22]]
    assert table.pull(pserver.Bags(np.zeros((2, 0), int), mode="mean")).tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ([1], {}, "expected 0"),
        ([], {}, "expected 0"),
        ([0, 2, 1], {}, r"offsets\[1\] is 2"),
        ([0, 4], {}, r"offsets\[1\] is 4"),
        (None, {}, "one bag per row"),
        ([0], {"weights": [1, 2]}, "weights have shape"),
        ([0], {"weights": [1, 2, np.nan]}, "finite"),
        ([0], {"mode": "max"}, "mode is 'max'"),
    ],
)
def test_bad_bags_are_named(offsets, options, message):
    with pytest.raises(ValueError, match=message):
        pserver.Bags([1, 2, 3], offsets, **options)


@pytest.mark.parametrize(("wire_dtype", "rounded"), [("float16", 1 + 2**-9), ("bfloat16", 1)])
def test_a_narrow_wire_rounds_what_travels_but_not_what_is_stored(client, wire_dtype, rounded):
    table, value = plain_table(client, dtype="complex64", wire_dtype=wire_dtype), 1 + 2**-9 + 2**-13
    table.assign([0], [[value * 1j]])
    table.push([11], [[value]])
    assert table.pull([0, 11])[:, 0].tolist() == [rounded * 1j, -rounded]
    assert column(table)[0] == value * 1j


@pytest.mark.parametrize("shards", [1, 2])
def test_a_row_too_faint_for_float16_travels_wide_whatever_the_sharding(shared_cluster, shards):
    with pserver.connect(shared_cluster(shards)) as client:
        table = plain_table(client, wire_dtype="float16")
        table.push([0, 5, 11], [[1e-8], [0], [1 + 2**-13]])
        table.push([5, 10], [[0], [1 + 2**-13]])
        assert table.to_dense()[[0, 10, 11], 0].tolist() == [-np.float32(1e-8), -1, -1 - 2**-13]


def test_overflow_on_a_narrow_wire_is_refused(client):
    table = plain_table(client, wire_dtype="float16")
    with pytest.raises(ValueError, match="80000 overflows float16"):
        table.push([0, 11, 11], [[1], [40000], [40000]])
    table.assign([1], [[1e6]])
    with pytest.raises(ValueError, match="overflows float16"):
        table.pull([1])
    assert column(table) == [0, 1e6] + [0] * 10
