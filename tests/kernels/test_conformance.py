"""What every backend must do, bit for bit, against plain NumPy."""

import numpy as np
import pytest

from pserver_kernels.backend import Contribution
from pserver_kernels.devices import get_backend
from pserver_kernels.rules import Coefficients, Distribution, FirstValues, RowFormat, Rule
from tests.reference import OPTIMIZERS, merged, power, random_values, same_bits, splitmix, summed, update_row

REALS = ["float32", "float64"]
WIDTHS = [1, 3, 4, 8, 13, 16, 70]
NORMAL = FirstValues(Distribution.NORMAL, -123456789, 0.0, 0.5)


def rule_of(name, hyper):
    if name == "SGD":
        return Rule.MOMENTUM if "momentum" in hyper else Rule.SGD
    if name == "RowwiseAdam":
        return Rule.ROWWISE_ADAM if hyper["betas"][0] else Rule.ROWWISE_ADAM_WITHOUT_MOMENTUM
    return Rule.ROWWISE_ADAGRAD if name == "RowwiseAdagrad" else Rule[name.upper()]


def coefficients_of(name, hyper, t, scale):
    b1, b2 = hyper.get("betas", (hyper.get("momentum", 0), 0))
    lr = hyper["lr"]
    rate = lr * np.sqrt(1 - power(b2, t)) / (1 - power(b1, t)) if "betas" in hyper else lr
    keep, eps = 1 - lr * hyper.get("decay", 0), hyper.get("eps", 0)
    return Coefficients(
        scale, keep, rate, eps, b1, b2, 1 - b1, 1 - b2, hyper.get("l1", 0), 2 * hyper.get("l2", 0)
    )


def values_of(store, slots, form, ids=None):
    out = np.empty((len(slots), form.width), form.dtype)
    store.gather(slots, slots if ids is None else ids, out)
    return out


def first_values(backend, first, ids, width, dtype="float64"):
    form = RowFormat(np.dtype(dtype), width, Rule.SGD, first)
    return values_of(backend.store(form, None), np.full(len(ids), -1), form, ids)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("count", [0, 1, 300])
def test_merge_adds_repeats_in_the_order_given(backend, dtype, width, count):
    rng = np.random.default_rng(count + width)
    ids = rng.choice(np.array([-(2**63), -1, 0, 5, 2**32 + 5, 2**63 - 1, *range(10, 40)]), count)
    values = random_values(rng, (count, width), dtype)
    values[::7] = -0.0
    rows, sums = map(backend.to_host, backend.merge(backend.xp.asarray(ids), backend.xp.asarray(values)))
    expected = merged(ids, values)
    assert rows.tolist() == sorted(expected)
    assert same_bits(sums, np.array([expected[key] for key in sorted(expected)], dtype).reshape(-1, width))


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("lengths", [[128], [1, 128], [127, 128, 129, 1, 256, 255, 2, 1500, 160]])
def test_merge_keeps_the_order_for_hot_ids(backend, dtype, width, lengths):
    rng = np.random.default_rng(width)
    ids = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    values = random_values(rng, (len(ids), width), dtype)
    values[:, 0] = -0.0
    _, sums = backend.merge(backend.xp.asarray(ids), backend.xp.asarray(values))
    assert same_bits(backend.to_host(sums), np.array([row for _, row in sorted(merged(ids, values).items())]))


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_split_groups_by_section_and_keeps_order(backend, count):
    starts = np.array([0, 0, 7, 7, 30, 2**40, 2**41])
    ids = np.random.default_rng(0).choice(np.array([0, 6, 7, 29, 30, 2**40 - 1, 2**40]), count)
    order, counts = backend.split(backend.xp.asarray(ids), starts)
    section = np.searchsorted(starts, ids, side="right") - 1
    assert backend.to_host(order).tolist() == np.argsort(section, kind="stable").tolist()
    assert counts.tolist() == np.bincount(section, minlength=len(starts)).tolist()


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex128"])
@pytest.mark.parametrize("width", [0, *WIDTHS])
def test_take_copies_rows_of_any_size(backend, dtype, width):
    rng = np.random.default_rng(width)
    values, index = rng.integers(100, size=(20, width)).astype(dtype), rng.integers(20, size=50)
    taken = backend.take(backend.xp.asarray(values), backend.xp.asarray(index))
    assert same_bits(backend.to_host(taken), values[index])


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("size", [0, 1, 7, 1030])
def test_add_and_real_part_are_exact(backend, dtype, size):
    rng = np.random.default_rng(size)
    a, b, c = (random_values(rng, size, dtype) for _ in range(3))
    assert same_bits(backend.to_host(backend.add([backend.xp.asarray(x) for x in (a, b, c)])), (a + b) + c)
    assert same_bits(backend.to_host(backend.add([backend.xp.asarray(a)])), a)
    assert same_bits(backend.to_host(backend.real_part(backend.xp.asarray(a + 1j * b))), a)


@pytest.mark.parametrize("count", range(1, 10))
def test_add_goes_left_to_right_for_any_number_of_inputs(backend, count):
    terms = random_values(np.random.default_rng(count), (count, 21), "float32")
    total = backend.add([backend.xp.asarray(term) for term in terms])
    assert same_bits(backend.to_host(total), np.cumsum(terms, axis=0)[-1])


@pytest.mark.parametrize("dtype", REALS)
def test_arrays_may_start_at_any_element(backend, dtype):
    host = random_values(np.random.default_rng(0), 41, dtype)
    values, host = backend.xp.asarray(host)[1:], host[1:]
    ids = backend.xp.asarray(np.array([1, 0, 1, 2, 3]))
    assert backend.peak(values) == np.abs(host).max()
    assert same_bits(backend.to_host(backend.add([values, values])), host + host)
    values, host = values.reshape(5, 8), host.reshape(5, 8)
    assert same_bits(backend.to_host(backend.take(values, ids)), host[[1, 0, 1, 2, 3]])
    assert same_bits(backend.to_host(backend.merge(ids, values)[1])[1], host[0] + host[2])
    pairs = random_values(np.random.default_rng(0), 9, np.promote_types(dtype, "complex64"))
    assert same_bits(backend.to_host(backend.real_part(backend.xp.asarray(pairs)[1:])), pairs[1:].real)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_peak_finds_a_bad_element_anywhere(backend, dtype, bad):
    values = random_values(np.random.default_rng(0), 1031, dtype)
    assert backend.peak(backend.xp.asarray(values)) == np.abs(values).max()
    assert backend.peak(backend.xp.asarray(values[:0])) == 0
    for position in (0, 517, 1030):
        spoiled = values.copy()
        spoiled[position] = bad
        assert not np.isfinite(backend.peak(backend.xp.asarray(spoiled)))


@pytest.mark.parametrize(("name", "hyper"), OPTIMIZERS)
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", WIDTHS)
def test_updates_follow_their_equations(backend, name, hyper, dtype, width):
    rng = np.random.default_rng(width)
    form = RowFormat(
        np.dtype(dtype), width, rule_of(name, hyper), NORMAL, hyper.get("initial_accumulator_value", 0)
    )
    store, everything = backend.store(form, 40), np.arange(40)
    store.initialize(everything, everything)
    expected, states = values_of(store, everything, form), [{} for _ in everything]
    for t, members in enumerate([1, 3, 2, 1], start=1):
        parts = [rng.permutation(40)[: rng.integers(30)] for _ in range(members)]
        parts = [(ids, random_values(rng, (len(ids), width), dtype)) for ids in parts]
        total = summed(parts)
        slots = np.array(list(total), np.int64)
        places = {key: place for place, key in enumerate(total)}
        staged = [
            Contribution(
                store.stage(values + 1j * values[::-1] if (t + k) % 2 else values),
                np.array([places[key] for key in ids], np.int64) if members > 1 else None,
            )
            for k, (ids, values) in enumerate(parts)
        ]
        store.update(np.where(slots == 7, -1, slots), staged, coefficients_of(name, hyper, t, 1 / members))
        for key in total.keys() - {7}:
            expected[key] = update_row(name, hyper, expected[key], states[key], total[key] * (1 / members), t)
    assert same_bits(values_of(store, everything, form), expected)


@pytest.mark.parametrize(("name", "hyper"), OPTIMIZERS)
@pytest.mark.parametrize("size", [1e-40, 1e-21])
def test_subnormal_values_and_squares_are_not_flushed(backend, name, hyper, size):
    hyper = {**hyper, "initial_accumulator_value": 0, "eps": 1e-30, "l1": 1e-42}
    first = FirstValues(Distribution.NORMAL, 1, 0.0, 1e-40)
    form = RowFormat(np.dtype("float32"), 8, rule_of(name, hyper), first)
    store, slot = backend.store(form, 1), np.zeros(1, np.int64)
    store.initialize(slot, slot)
    row = values_of(store, slot, form)[0]
    assert row.all()
    g = (random_values(np.random.default_rng(0), (1, 8), "float64") * size).astype("float32")
    staged = store.stage(g)
    assert staged.peak == np.abs(g).max()
    store.update(slot, [Contribution(staged)] * 2, coefficients_of(name, hyper, 1, 1))
    assert same_bits(values_of(store, slot, form)[0], update_row(name, hyper, row, {}, g[0] + g[0], 1))


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("capacity", [0, None])
def test_a_store_takes_empty_calls(backend, rule, capacity):
    form = RowFormat(np.dtype("float32"), 4, rule, NORMAL)
    store, none = backend.store(form, capacity), np.zeros(0, np.int64)
    values, state = np.zeros((0, 4), "float32"), np.zeros((0, form.state_width), "float32")
    store.initialize(none, none)
    store.write(none, values, state)
    store.read(none, None, state)
    staged = store.stage(values)
    store.update(none, [Contribution(staged)], Coefficients())
    store.update(none, [Contribution(staged, none)] * 2, Coefficients())
    assert (staged.peak, store.capacity, values_of(store, none, form).shape) == (0, 0, (0, 4))


@pytest.mark.parametrize("size", [1.8e19, 1e-30])
def test_ftrl_stays_finite_at_the_edges_of_float32(backend, size):
    form = RowFormat(np.dtype("float32"), 9, Rule.FTRL, FirstValues())
    store, slot = backend.store(form, 1), np.zeros(1, np.int64)
    store.initialize(slot, slot)
    for _ in range(4):
        store.update(
            slot, [Contribution(store.stage(np.full((1, 9), size, "float32")))], Coefficients(rate=0.1)
        )
    assert np.isfinite(values_of(store, slot, form)).all()


@pytest.mark.parametrize("name", ["FTRL", "FTRL of format 1"])
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("l1", [0, 0.5])
def test_ftrl_follows_its_equations_through_new_rates_and_assigns(backend, name, dtype, l1):
    rng, slot = np.random.default_rng(0), np.zeros(1, np.int64)
    form = RowFormat(np.dtype(dtype), 70, Rule.FTRL, NORMAL)
    store = backend.store(form, 1)
    store.initialize(slot, slot)
    row, state = values_of(store, slot, form), {}
    for step, lr in enumerate([0.1, 0.1, 0.1, 0.01, 0.01, 0.3, 0.3, 0.3]):
        hyper = {"lr": lr, "l1": l1, "l2": 0.1}
        assigned, g = np.where(rng.random((2, 1, 70)) < 0.7, random_values(rng, (2, 1, 70), dtype), 0)
        if step % 4 == 2:
            store.write(slot, row := assigned)
        numbers = coefficients_of(name, hyper, 1, 1)._replace(format_1=name != "FTRL")
        store.update(slot, [Contribution(store.stage(g))], numbers)
        row = update_row(name, hyper, row, state, g, 1)
        found = np.empty((1, form.state_width), dtype)
        store.read(slot, None, found)
        assert same_bits(values_of(store, slot, form), row)
        assert same_bits(found, np.hstack([state["n"], state["z"]]))


def test_staging_checks_both_components_but_measures_the_real_one(backend):
    store = backend.store(RowFormat(np.dtype("float32"), 2, Rule.SGD, FirstValues()), 1)
    assert store.stage(np.array([[1 + 9j, -2]], "complex64")).peak == 2
    assert not np.isfinite(store.stage(np.array([[1, complex(0, np.nan)]], "complex64")).peak)


@pytest.mark.parametrize("rule", [Rule.ROWWISE_ADAGRAD, Rule.FTRL])
def test_a_store_keeps_values_and_state_while_it_grows(backend, rule):
    rng = np.random.default_rng(0)
    form = RowFormat(np.dtype("float32"), 5, rule, NORMAL, 0.25)
    store = backend.store(form, None)
    store.reserve(3)
    near, values = np.array([2, 0]), random_values(rng, (2, 5), "float32")
    state = random_values(rng, (2, form.state_width), "float32")
    store.write(near, values, state)
    far = np.array([store.capacity + 1])
    store.reserve(store.capacity + 2)
    store.initialize(far, np.array([99]))
    slots, found = np.concatenate([near, far]), np.empty((3, form.state_width), "float32")
    store.read(slots, None, found)
    assert same_bits(values_of(store, near, form), values)
    assert same_bits(values_of(store, far, form), first_values(backend, NORMAL, np.array([99]), 5, "float32"))
    assert same_bits(found[:2], state)
    assert found[2].tolist() == ([0.25] * 5 + [0] * 5)[: form.state_width]


def test_first_values_follow_their_definition(backend):
    ids = np.array([0, 1, -1, 2**62, *range(100, 150)])
    rows = [splitmix(splitmix(key % 2**64) ^ NORMAL.key % 2**64) for key in ids.tolist()]
    bits = np.array(
        [[splitmix((row + c * 0x9E3779B97F4A7C15) % 2**64) for c in range(1, 12)] for row in rows], "u8"
    )
    high, low = ((bits >> 32) + 0.5) / 2**32, ((bits & 0xFFFFFFFF) + 0.5) / 2**32
    normal = first_values(backend, NORMAL, ids, 11)
    np.testing.assert_allclose(
        normal, 0.5 * np.sqrt(-2 * np.log(high)) * np.sin((low - 0.5) * np.pi), atol=1e-10
    )
    assert same_bits(normal, first_values(get_backend("cpu"), NORMAL, ids, 11))
    assert same_bits(first_values(backend, NORMAL, ids, 11, "float32"), normal.astype("float32"))
    uniform = first_values(backend, FirstValues(Distribution.UNIFORM, NORMAL.key, -1.0, 3.0), ids, 11)
    assert same_bits(uniform, -1.0 + 3.0 * ((bits >> 11) * 2.0**-53))
    assert not first_values(backend, FirstValues(), ids, 11).any()
