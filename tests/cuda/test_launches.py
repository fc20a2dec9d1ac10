"""The launch code against the CPU kernels, at the sizes where it cuts work into grids, pieces and blocks."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pserver_kernels.backend import Contribution
from pserver_kernels.cpu.stored import narrowed
from pserver_kernels.cuda import open_device
from pserver_kernels.cuda.sources import KERNELS
from pserver_kernels.devices import get_backend
from pserver_kernels.rules import Coefficients, Distribution, FirstValues, RowFormat, Rule, Storage
from tests.reference import random_values, same_bits

NAMED_DEVICE = os.environ.get("PSERVER_TEST_DEVICE")
pytestmark = pytest.mark.usefixtures("current_device")

NORMAL = FirstValues(Distribution.NORMAL, 77, 0.25, 0.5)
NUMBERS = Coefficients(1 / 3, 0.99, 0.1, 1e-8, 0.9, 0.99, 0.1, 0.01, 0.05, 0.2)
CPU = get_backend("cpu")


def train(backend, dtype, width, rule, height, storage=Storage.EXACT, *, grow=False):
    """Use every call of a store, and return all that can be seen of it."""
    rng = np.random.default_rng(width)
    form = RowFormat(np.dtype(dtype), width, rule, NORMAL, 0.5, storage)
    store, slots, seen = backend.store(form, None if grow else height), rng.permutation(height), []
    for end in (height // 3, height):
        store.reserve(end)
        store.initialize(np.arange(end), rng.integers(-(2**63), 2**63, end))
    some = slots[: height // 2]
    state = np.abs(random_values(rng, (len(some), form.state_width), dtype))
    store.write(some, narrowed(form, random_values(rng, (len(some), width), dtype)), state)
    seeds = rng.integers(2**32, size=height, dtype=np.uint32) if storage else None
    kinds = [dtype, np.promote_types(dtype, "complex64")]
    staged = [store.stage(random_values(rng, (height, width), kind)) for kind in kinds]
    for gradient in staged:
        store.update(slots, [Contribution(gradient)], NUMBERS, seeds)
    few = Contribution(store.stage(random_values(rng, (len(some), width), dtype)), some)
    nothing = Contribution(store.stage(np.zeros((0, width), dtype)), slots[:0])
    parts = [few, Contribution(staged[0]), nothing, Contribution(staged[1], slots)]
    store.update(np.where(slots % 5, slots, -1), parts, NUMBERS, seeds)
    seen += [np.empty((height, columns), dtype) for columns in (width, form.state_width)]
    store.gather(np.where(slots % 7, slots, -1), slots, seen[0])
    seen.append(np.empty((height, width), form.stored_dtype))
    store.read(slots, seen[2], seen[1])
    return [*seen, np.array([gradient.peak for gradient in staged])]


def compute(backend, dtype, width, count):
    """Use every kernel on arrays. A width of 3 also puts them off the 16-byte grid."""
    rng, skip = np.random.default_rng(count), int(width == 3)

    def put(host):
        return backend.xp.asarray(np.concatenate([host.ravel()[:skip], host.ravel()]))[skip:].reshape(
            host.shape
        )

    ids, values = put(rng.zipf(1.6, count) % count), put(random_values(rng, (count, width), dtype))
    order, counts = backend.split(ids, np.array([0, 2, 2, 9]))
    pairs = put(random_values(rng, count, np.promote_types(dtype, "complex64")))
    results = [
        *backend.merge(ids, values),
        order,
        backend.take(values, ids),
        backend.take(put(rng.integers(100, size=(count, width), dtype="int8")), ids),
        backend.add([values.reshape(-1)] * 5),
        backend.real_part(
            pairs if dtype == "float32" else pairs.view(dtype)[skip:][: 2 * count - 2].view("D")
        ),
    ]
    return [*map(backend.to_host, results), counts, np.array(backend.peak(values.reshape(-1)))]


def assert_same(found, expected):
    assert [same_bits(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)


def test_every_instantiation_runs_and_gives_the_bits_of_the_cpu(gpu, monkeypatch):
    launched, launch = set(), gpu.device.launch
    monkeypatch.setattr(gpu.device, "launch", lambda name, *rest: (launched.add(name), launch(name, *rest)))
    for dtype, width in itertools.product(["float32", "float64"], [3, 8]):
        assert_same(compute(gpu, dtype, width, 700), compute(CPU, dtype, width, 700))
        for rule, storage in itertools.product(Rule, Storage):
            assert_same(*(train(each, dtype, width, rule, 101, storage) for each in (gpu, CPU)))
    assert launched == set(itertools.chain(*KERNELS.values()))


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("width", [1, 2, 8, 257, 1028])
def test_small_grids_pieces_and_blocks_change_nothing(gpu, monkeypatch, rule, width):
    monkeypatch.setattr("pserver_kernels.cuda.device.MAX_BLOCKS", 1)
    monkeypatch.setattr("pserver_kernels.cuda.pipeline.PIECE_BYTES", 8200)
    monkeypatch.setattr("pserver_kernels.cuda.rows.BLOCK_BYTES", 3000)
    small, height = open_device(gpu.device.number), 1501 if width < 100 else 23
    for storage, grow in itertools.product([Storage.EXACT, Storage(1 + rule % 2)], [False, True]):
        assert_same(
            *(train(each, "float32", width, rule, height, storage, grow=grow) for each in (small, CPU))
        )


@pytest.mark.parametrize("width", [1, 3, 8, 1028])
def test_array_kernels_stride_over_a_small_grid(gpu, monkeypatch, width):
    monkeypatch.setattr("pserver_kernels.cuda.device.MAX_BLOCKS", 1)
    count = 40_003 if width < 100 else 403
    assert_same(compute(gpu, "float32", width, count), compute(CPU, "float32", width, count))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 8, 20])
def test_ids_are_summed_in_order_at_every_length_where_the_kernels_change_step(gpu, dtype, width):
    """The lengths lie around the one from which an id is hot, and around one and two tiles of either dtype."""
    rng = np.random.default_rng(width)
    lengths = [1, 2, 5, 6, *(edge + off for edge in (128, 224, 448, 896) for off in (-1, 0, 1)), 1]
    ids = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    values = random_values(rng, (len(ids), width), dtype)
    values[:, 1:2] = -0.0  # Padding a sum with +0 would lose this sign.
    found = gpu.merge(gpu.xp.asarray(ids), gpu.xp.asarray(values))
    assert_same([gpu.to_host(each) for each in found], CPU.merge(ids, values))


@pytest.mark.parametrize(("width", "height"), [(128, 20_000), (400_000, 3)], ids=["many rows", "wide rows"])
def test_calls_larger_than_a_piece(gpu, width, height):
    assert_same(*(train(each, "float32", width, Rule.ADAM, height) for each in (gpu, CPU)))


def test_a_row_that_is_larger_than_a_piece_only_when_widened(gpu):
    fresh = open_device(gpu.device.number)
    assert_same(*(train(each, "float64", 600_000, Rule.SGD, 3, Storage.BFLOAT16) for each in (fresh, CPU)))


@pytest.mark.parametrize("position", [0, 1_044_479, 1_044_480, 2_500_000])
def test_staging_finds_a_bad_element_in_any_piece(gpu, position):
    store = gpu.store(RowFormat(np.dtype("float32"), 1, Rule.SGD, NORMAL), 1)
    gradient = np.ones((2_500_001, 1), "float32")
    gradient[position] = np.nan
    assert np.isnan(store.stage(gradient).peak)


def test_offsets_pass_32_bits(gpu):
    width, height = 64, 2**25 + 2
    form = RowFormat(np.dtype("float32"), width, Rule.SGD, NORMAL)
    # Their offsets, in bytes or in elements, are equal or negative when cut to 32 bits.
    slots = np.array([1, 2**23 + 1, 2**24 + 1, 2**25 + 1])
    gradient, found = random_values(np.random.default_rng(0), (4, width), "float32"), []
    for store, places in ((gpu.store(form, height), slots), (CPU.store(form, 4), np.arange(4))):
        store.initialize(places, slots)
        store.update(places, [Contribution(store.stage(gradient))], NUMBERS)
        found.append(np.empty_like(gradient))
        store.gather(places, slots, found[-1])
    assert same_bits(*found)


def test_threads_may_stage_while_others_update(gpu):
    expected = train(CPU, "float32", 16, Rule.ADAM, 3000)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: train(gpu, "float32", 16, Rule.ADAM, 3000), range(8)):
            assert_same(found, expected)


@pytest.mark.parametrize("height", [2**40, 2**62])
def test_a_table_that_does_not_fit_is_refused_with_the_remedy(gpu, height):
    form = RowFormat(np.dtype("float32"), 64, Rule.ADAM, NORMAL)
    with pytest.raises(MemoryError, match=r"device cuda:\d+ has no room for table rows .* use more shards"):
        gpu.store(form, height)
    assert_same(train(gpu, "float32", 4, Rule.SGD, 9), train(CPU, "float32", 4, Rule.SGD, 9))


def test_the_conformance_suite_is_given_the_device_that_was_named():
    """Its `backend` fixture reads this variable after the autouse fixtures, which clear others like it."""
    assert os.environ.get("PSERVER_TEST_DEVICE") == NAMED_DEVICE
