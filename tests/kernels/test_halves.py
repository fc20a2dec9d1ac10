"""16-bit storage and RowwiseAdam on every backend, against plain NumPy."""

import numpy as np
import pytest

import pserver
from pserver_kernels.backend import Contribution
from pserver_kernels.cpu.rounding import rounding_seeds
from pserver_kernels.cpu.stored import narrowed, widened
from pserver_kernels.rules import Coefficients, Distribution, FirstValues, RowFormat, Rule, Storage
from pserver_proto.tables.optimizers import rule_of as kernel_of
from tests.kernels.test_conformance import NORMAL, REALS, coefficients_of, first_values, rule_of, values_of
from tests.reference import (
    HALVES,
    OPTIMIZERS,
    either_half,
    nearest_half,
    random_values,
    rounding_seed,
    same_bits,
    spacing,
    update_row,
)

each_storage = pytest.mark.parametrize("storage", HALVES)
each_precision = pytest.mark.parametrize("dtype", REALS)


def form_of(storage, dtype, width, rule=Rule.SGD, first=NORMAL, accumulator=0):
    return RowFormat(np.dtype(dtype), width, rule, first, accumulator, Storage[(storage or "exact").upper()])


def value_of(bits, storage, dtype):
    single = bits.view("float16") if storage == "float16" else (bits.astype("uint32") << 16).view("float32")
    with np.errstate(invalid="ignore"):
        return single.astype(dtype)


def every_finite(storage, dtype):
    """From zero upwards."""
    return value_of(np.arange(0x7C00 if storage == "float16" else 0x7F80, dtype="uint16"), storage, dtype)


def rounded(backend, storage, x, seeds=None):
    """What a store keeps of updates whose results are the rows `x`, in which no zero is negative."""
    form, slots = form_of(storage, x.dtype, x.shape[1], first=FirstValues()), np.arange(len(x))
    store = backend.store(form, len(x))
    store.initialize(slots, slots)
    seeds = rounding_seeds("t", slots, 1) if seeds is None else seeds
    store.update(slots, [Contribution(store.stage(-x))], Coefficients(rate=1.0), seeds)
    return values_of(store, slots, form)


@pytest.mark.parametrize(
    ("storage", "name", "hyper"),
    [(storage, *each) for each in OPTIMIZERS for storage in HALVES]
    + [(None, *each) for each in OPTIMIZERS if each[0] == "RowwiseAdam"],
)
@each_precision
def test_updates_follow_their_equations_at_every_width(backend, storage, name, hyper, dtype):
    rng, ids, slots = np.random.default_rng(0), np.array([-7, 2**40]), np.array([2, 0])
    for width in range(1, 42):
        start = hyper.get("initial_accumulator_value", 0)
        form = form_of(storage, dtype, width, rule_of(name, hyper), accumulator=start)
        store = backend.store(form, 3)
        store.initialize(slots, ids)
        rows, states = values_of(store, slots, form), [{}, {}]
        for t in (1, 2):
            g = random_values(rng, (2, width), dtype)
            parts = [Contribution(store.stage(g + 1j * g[::-1] if t == 2 else g))] * t
            seeds = rounding_seeds("t", ids, t) if storage else None
            store.update(slots, parts, coefficients_of(name, hyper, t, 1 / t), seeds)
            rows = np.array([update_row(name, hyper, *each, t) for each in zip(rows, states, g, strict=True)])
            if storage:
                rows = either_half(rows, storage, [rounding_seed("t", key, t) for key in ids])
        state = np.empty((2, form.state_width), dtype)
        store.read(slots, None, state)
        assert same_bits(values_of(store, slots, form), rows), width
        assert tuple(states[0]) == form.state_names
        assert state.tobytes() == b"".join(part.tobytes() for each in states for part in each.values()), width


@each_storage
@each_precision
def test_every_stored_value_is_kept_and_widened_exactly(backend, storage, dtype):
    for width in (16, 7):
        bits = np.resize(np.arange(2**16, dtype="uint16"), (2**16 // width + 1, width))
        form, slots = form_of(storage, dtype, width), np.arange(len(bits))[::-1].copy()
        store, kept = backend.store(form, len(bits)), np.empty(bits.shape, form.stored_dtype)
        store.write(slots, bits.view(form.stored_dtype))
        store.read(slots, kept, None)
        assert kept.tobytes() == bits.tobytes()
        found, expected = values_of(store, slots, form), value_of(bits, storage, dtype)
        numbers = ~np.isnan(expected)
        assert same_bits(found[numbers], expected[numbers]) and np.isnan(found[~numbers]).all()


@each_storage
@each_precision
def test_a_result_is_one_of_its_two_neighbours(backend, storage, dtype):
    rng, grid = np.random.default_rng(0), every_finite(storage, dtype)
    low, high = grid[:-1, None], grid[1:, None]
    between = low + (high - low) * rng.uniform(0.001, 1, (len(low), 6)).astype(dtype)
    x = np.hstack([high, np.nextafter(low, high), np.nextafter(high, low), between])
    x *= rng.choice([-1, 1], x.shape).astype(dtype)
    seeds = rng.integers(2**32, size=len(x), dtype="uint32")
    found = rounded(backend, storage, x, seeds)
    assert ((abs(found) == low) | (abs(found) == high)).all() and (found[:, 0] == x[:, 0]).all()
    assert same_bits(found, either_half(x, storage, seeds))


@each_storage
@each_precision
def test_an_update_saturates_and_keeps_nan(backend, storage, dtype):
    largest = HALVES[storage][2]
    x = np.array([largest, largest * 1.0002, largest * 1.003, np.finfo(dtype).max, np.inf] * 5, dtype)
    x = np.tile([x, -x], (20, 1))
    assert same_bits(rounded(backend, storage, x), np.copysign(x.dtype.type(largest), x))
    assert np.isnan(rounded(backend, storage, x * np.nan)).all()


@pytest.mark.parametrize(
    ("storage", "start", "change"),
    [("bfloat16", 1.0, -1e-4), ("float16", 1.0, -1e-4), ("float16", 2.0**-18, -(2.0**-18) * 1e-4)],
    ids=["bfloat16", "float16", "subnormal float16"],
)
def test_updates_too_small_to_store_add_up(backend, storage, start, change):
    form = form_of(storage, "float32", 32, first=FirstValues(Distribution.UNIFORM, 0, start, 0.0))
    store, ids = backend.store(form, 32), np.arange(32)
    store.initialize(ids, ids)
    assert nearest_half(np.float32([start + change]), storage) == start
    step = [Contribution(store.stage(np.full((32, 32), -change, "float32")))]
    for t in range(1, 1001):
        store.update(ids, step, Coefficients(rate=1.0), rounding_seeds("t", ids, t))
    ends = values_of(store, ids, form) / start
    # Independent steps of one gap each, 0.1 in all, have this variance at most.
    deviation = np.sqrt(0.1 * spacing(0.9 * start, storage) / start)
    assert abs(ends.mean() - 0.9) < 4 * deviation / 32
    assert 0.8 * deviation < ends.std() < 1.1 * deviation


@pytest.mark.parametrize(("storage", "low"), [("bfloat16", 1), ("float16", 1), ("float16", 0)])
@pytest.mark.parametrize("share", [1 / 256, 0.25, 0.875])
def test_the_chance_of_a_neighbour_is_its_nearness(backend, storage, low, share):
    x = np.full((1024, 64), low + share * spacing(low, storage), "float32")
    ups = rounded(backend, storage, x) > low
    assert abs(ups.mean() - share) < 4 * np.sqrt(share * (1 - share) / ups.size)


@each_storage
def test_columns_ids_steps_and_tables_are_rounded_independently(backend, storage):
    x = np.full((2048, 32), 1 + spacing(1, storage) / 2, "float32")
    ids = np.arange(len(x))

    def signs(table="t", ids=ids, step=1):
        return np.sign(rounded(backend, storage, x, rounding_seeds(table, ids, step)) - x)

    first = signs()
    others = [signs(ids=ids + shift) for shift in (1, 2, 2**32)] + [
        signs(step=step) for step in (2, 3, 2**32 + 1)
    ]
    others += [signs("u"), signs(ids=ids - 1, step=2), np.roll(signs(step=2), 1, axis=1)]
    assert max(abs((first * other).mean()) for other in others) < 4 / np.sqrt(x.size)
    assert abs(first.T @ first / len(x) - np.eye(32)).max() < 4.5 / np.sqrt(len(x))


def test_the_hash_of_version_1_never_changes(backend):
    """Logs replay through it. These numbers must not be edited."""
    ids = np.array([0, 1, -1, 2**63 - 1])
    assert rounding_seeds("items", ids, 1).tolist() == [1157642987, 4192909580, 3436803686, 3439372444]
    assert rounding_seeds("Zoë", ids, 2**40).tolist() == [3257655180, 1446780861, 4023890237, 2400161530]
    for storage, low in [("bfloat16", 1), ("float16", 1), ("float16", 0)]:
        x = np.tile(low + spacing(low, storage) * (np.arange(32) % 7 + 1) / 8, (4, 1)).astype("float32")
        ups = rounded(backend, storage, x, rounding_seeds("items", ids, 1)) > low
        assert np.packbits(ups).tobytes().hex() == "aa7d38354f647a70aed858f11f3dc890"


@each_storage
@each_precision
@pytest.mark.parametrize("spread", [1e-39, 1e-6, 0.5, 9000])
def test_first_values_are_the_nearest_whether_stored_or_unseen(backend, storage, dtype, spread):
    first, ids = NORMAL._replace(spread=spread), np.arange(-50, 50)
    form, slots = form_of(storage, dtype, 13, first=first), np.arange(100)
    store = backend.store(form, 100)
    store.initialize(slots, ids)
    expected = nearest_half(first_values(backend, first, ids, 13, dtype), storage)
    assert same_bits(values_of(store, slots, form), expected)
    assert same_bits(values_of(store, np.where(slots % 3, slots, -1), form, ids), expected)


@each_storage
@each_precision
def test_a_first_value_beside_a_tie_is_rounded_once(backend, storage, dtype):
    for low in (1, 1 + spacing(1, storage), 0, spacing(0, storage)):
        tie = np.dtype(dtype).type(low + spacing(low, storage) / 2)
        for x in (np.nextafter(tie, 0 * tie), tie, np.nextafter(tie, 2 * tie)):
            form = form_of(storage, dtype, 1, first=FirstValues(Distribution.UNIFORM, 0, -float(x), 0.0))
            found = values_of(backend.store(form, 1), np.array([-1]), form)
            assert same_bits(found, nearest_half(np.array([[-x]]), storage))


@each_storage
@each_precision
def test_an_assigned_value_beside_any_tie_is_rounded_once(storage, dtype):
    grid = every_finite(storage, dtype)
    low, high = grid[:-1], grid[1:]
    tie = low + (high - low) / 2
    x = np.stack([low, np.nextafter(tie, low), tie, np.nextafter(tie, high)])
    expected = np.stack([low, low, np.where(np.arange(len(low)) % 2, high, low), high])
    assert same_bits(nearest_half(x, storage), expected)
    for sign in (1, -1):
        stored = narrowed(form_of(storage, dtype, x.shape[1]), sign * x)
        assert same_bits(widened(stored, x.dtype), sign * expected)


def test_rowwise_adam_without_beta1_stores_one_number_per_row():
    with_m, without = (
        form_of("bfloat16", "float32", 160, kernel_of(pserver.RowwiseAdam(betas=(beta1, 0.99))))
        for beta1 in (0.9, 0)
    )
    assert (with_m.state_names, with_m.row_bytes) == (("m", "v"), 320 + 640 + 4)
    assert (without.state_names, without.row_bytes) == (("v",), 320 + 4)


@pytest.mark.parametrize("rule", [Rule.ROWWISE_ADAM, Rule.ROWWISE_ADAM_WITHOUT_MOMENTUM])
@pytest.mark.parametrize("beta2", [0, 0.5])
@pytest.mark.parametrize(("v", "g"), [(0, 1.8e19), (np.inf, 1)], ids=["by a gradient", "in a checkpoint"])
def test_a_v_that_overflows_is_the_largest_number_and_decays(backend, rule, beta2, v, g):
    form, slot = form_of(None, "float32", 9, rule), np.zeros(1, np.int64)
    store, state = backend.store(form, 1), np.zeros((1, form.state_width), "float32")
    state[0, -1] = v
    store.write(slot, np.ones((1, 9), "float32"), state)
    numbers = Coefficients(rate=0.1, eps=1e-8, beta1=0.5, rest1=0.5, beta2=beta2, rest2=1 - beta2)
    for size, share in ((g, 1), (0, beta2)):
        store.update(slot, [Contribution(store.stage(np.full((1, 9), size, "float32")))], numbers)
        store.read(slot, None, state)
        assert state[0, -1] == np.finfo("float32").max * share
    assert np.isfinite(values_of(store, slot, form)).all()
