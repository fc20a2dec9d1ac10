"""The kernels that run only on the host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pserver_kernels
from pserver_kernels.arrays import address_of
from pserver_kernels.cpu import halves, threads
from pserver_kernels.cpu.ids import all_shuffle_between, distinct, shuffle
from pserver_kernels.cpu.index import IdIndex
from pserver_kernels.devices import get_backend
from tests.kernels.test_conformance import splitmix


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_distinct_lists_ids_in_order_of_first_appearance(count):
    ids = np.random.default_rng(0).integers(-40, 40, count) << 40
    found = distinct(ids)
    assert found.ids.tolist() == list(dict.fromkeys(ids.tolist())) == ids[found.first].tolist()
    assert np.array_equal(found.ids[found.inverse], ids)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 4, 7, 8, 9, 16, 17, 32, 33, 300])
def test_rows_of_every_size_are_taken_and_summed_as_numpy_does(width, dtype):
    rng, backend = np.random.default_rng(width), get_backend("cpu")
    ids, values = rng.permutation(np.arange(100) % 30), rng.standard_normal((100, width)).astype(dtype)
    expected = np.zeros((30, width), dtype)
    np.add.at(expected, ids, values)
    assert np.array_equal(backend.take(values, ids), values[ids])
    assert np.array_equal(backend.merge(ids, values)[1], expected)


@pytest.mark.parametrize("height", [1, 2, 3, 64, 65, 1000])
def test_the_shuffle_is_a_bijection_on_the_height(height):
    ids = np.arange(height)
    assert sorted(shuffle(ids, height)) == ids.tolist()
    assert np.array_equal(shuffle(shuffle(ids, height), height, undo=True), ids)


@pytest.mark.parametrize("height", [None, 1000, 2**40 + 1])
def test_the_shuffle_is_the_documented_one(height):
    def documented(x):
        last = 2**64 - 1 if height is None else height - 1
        bits = last.bit_length()
        while True:
            for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                x = (x ^ x >> bits // 2 + 1) * multiplier % 2**bits
            if (x := x ^ x >> bits // 2 + 1) <= last:
                return x

    assert shuffle(np.arange(500), height).view("u8").tolist() == [documented(x) for x in range(500)]


@pytest.mark.parametrize("height", [None, 1, 2, 65, 1000, 2**40 + 1, 2**63 - 1])
def test_the_check_of_a_span_agrees_with_the_shuffle(height):
    last = 2**64 - 1 if height is None else height - 1

    def between(ids, low, high):
        ids = np.array(ids, "u8").view("i8")
        return all_shuffle_between(ids, np.uint64(last), last.bit_length(), np.uint64(low), np.uint64(high))

    ids = [0, last, *np.random.default_rng(0).integers(last, size=50, dtype="u8", endpoint=True).tolist()]
    positions = shuffle(np.array(ids, "u8").view("i8"), height).view("u8").tolist()
    for key, position in zip(ids, positions, strict=True):
        assert between([key], position, position)
        assert position == 0 or not between([key], 0, position - 1)
        assert position == last or not between([key], position + 1, last)
    assert between(ids, min(positions), max(positions)) and between([], 1, 0)
    for outside in (last + 1, 2**64 - 1) if height else ():
        assert not between([*ids, outside], 0, 2**64 - 1)


def test_the_address_of_any_array_is_numpys():
    matrix = np.ones((4, 6), np.float32)
    read_only = np.frombuffer(b"12345678", np.uint8)
    for array in (matrix, matrix[1:], matrix[:, 2:], matrix.T, matrix[::-1], matrix[2:2], read_only[3:]):
        assert address_of(array) == array.ctypes.data


def test_the_index_agrees_with_a_dict_through_growth_and_removal():
    rng, index, model = np.random.default_rng(0), IdIndex(2), {}
    universe = np.concatenate([[0, -1, 2**63 - 1, -(2**63)], rng.integers(-(2**63), 2**63, 30_000)])
    for _ in range(25):
        ids = np.unique(rng.choice(universe, 6000))
        slots = index.find(ids)
        assert slots.tolist() == [model.get(key, -1) for key in ids.tolist()]
        gone = np.flatnonzero(slots >= 0)[::3]
        index.remove(slots[gone])
        for key in ids[gone].tolist():
            del model[key]
        model.update(zip(ids[slots < 0].tolist(), index.add(ids[slots < 0]).tolist(), strict=True))
    assert len(index) == len(model) == len(set(model.values())) > 15_000
    assert index.end < len(model) + 3000, "freed slots are used again"


def test_ids_whose_hashes_share_a_tag_are_kept_apart():
    def unmix(x):
        for shift, multiplier in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9)):
            x = (x ^ x >> shift ^ x >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
        return x ^ x >> 30 ^ x >> 60

    hashes = [0xABCD1234 << 32 | k << 6 for k in range(8)]
    assert [splitmix(unmix(h)) for h in hashes] == hashes
    ids = np.array([(unmix(h) - 0x9E3779B97F4A7C15) % 2**64 for h in hashes], "u8").view("i8")
    index = IdIndex()
    slots = index.add(ids[:6])
    index.remove(slots[1:3])
    assert index.find(ids).tolist() == [0, -1, -1, 3, 4, 5, -1, -1]


def test_float16_rounds_as_numpy_does():
    every = np.arange(2**16, dtype=np.uint16)
    exact = every.view(np.float16).astype(np.float32)
    assert np.array_equal(halves.widen(every, brain=False), exact, equal_nan=True)
    finite = np.sort(exact[np.isfinite(exact)])
    ties = (finite[1:] + finite[:-1]) / 2
    values = np.concatenate(
        [finite, ties, np.nextafter(ties, np.float32(9e9)), np.float32([65519.99, 1e-30])]
    )
    out = np.empty(len(values), np.uint16)
    assert halves.narrow(values, out, brain=False)
    assert np.array_equal(out, values.astype(np.float16).view(np.uint16))


def test_bfloat16_rounds_to_the_nearest_even():
    values, out = (
        np.float32([1, 1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8 + 2**-20), 3e38]),
        np.empty(5, np.uint16),
    )
    assert halves.narrow(values, out, brain=True)
    assert halves.widen(out, brain=True).tolist() == [1, 1, 1 + 2**-6, -(1 + 2**-7), 226 * 2.0**120]


@pytest.mark.parametrize(
    ("value", "brain"), [(65520, False), (3.4e38, True), (np.nan, False), (np.nan, True), (1e300, True)]
)
def test_a_half_that_overflows_is_reported(value, brain):
    assert not halves.narrow(np.array([1.0, value]), np.empty(2, np.uint16), brain=brain)


@pytest.mark.parametrize("count", [0, 1, 9, 100])
def test_threads_cover_each_row_once(count):
    seen = np.zeros(count, int)
    threads.set_threads(3)
    try:
        threads.spread(lambda _, rows: np.copyto(rows, rows + 1), (seen, seen), 1 << 20, threads.FairLock())
    finally:
        threads.set_threads(1)
    assert seen.tolist() == [1] * count


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "pserver_kernels"
    shutil.copytree(
        Path(pserver_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files in the folders' places stop even root, which permissions would not.
    for blocked in (package / "cpu/__pycache__", tmp_path / "home"):
        blocked.touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    code = """
import numpy
from pserver_kernels.cpu import halves
print(halves.__file__, halves.widen(numpy.uint16([15360]), brain=False))
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(package / "cpu/halves.py"), "[1.]"], done.stderr
    assert not list(tmp_path.rglob("*.nbi"))
