"""Kernels that add rows: merging repeats, pooling bags, and the finite check."""

from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .blocks import for_short_rows, locate, look_ahead, start_of
from .jit import FLOATS, I64, NONE, kernel, reads, writes
from .simd import Simd, itemsize_of, pointer, prefetch, row_loop

_STREAM_AHEAD = 4096
"""The processor's own prefetching stops at the end of each page."""
_SUMS, _TERMS = 128, 64


def _add(numbers: list[Simd], total: Simd, row: Simd) -> list[Simd]:
    """`total += factor * row`, or `total = factor * row` where the row is the first of its sum."""
    factor, first = numbers
    term = factor * row
    return [first.if_at_most(first.constant(0.0), total + term, term)]


add_row = row_loop(_add)


@for_short_rows
def _accumulate(size: int, block_table: Indices, slots: Indices, first: HostArray, values: HostArray) -> None:
    real = values.dtype.type
    width = size // itemsize_of(values)
    source = start_of(values)
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, size)
        prefetch(source + i * size + _STREAM_AHEAD)
        add_row((real(1), real(first[i])), width, (locate(block_table, slots[i]), source + i * size))


@kernel(*(NONE(reads(I64), reads(I64), reads(types.boolean), reads(T, 2)) for T in FLOATS))
def accumulate(block_table: Indices, slots: Indices, first: HostArray, values: HostArray) -> None:
    """Add each row of `values` to its slot, in order. A row that is marked `first` replaces what was there."""
    _accumulate(values.shape[1] * values.itemsize, (block_table, slots, first, values))


@kernel(*(NONE(reads(I64), reads(I64), reads(I64), reads(T), writes(T, 2)) for T in FLOATS))
def pool(block_table: Indices, slots: Indices, bounds: Indices, factors: HostArray, out: HostArray) -> None:
    """`out[bag]` is the sum of its slots' rows, each times its factor if there are factors."""
    real = out.dtype.type
    width = out.shape[1]
    target = start_of(out)
    size = width * out.itemsize
    for bag in range(len(out)):
        if bounds[bag] == bounds[bag + 1]:
            for column in range(width):
                out[bag, column] = 0
        for i in range(bounds[bag], bounds[bag + 1]):
            look_ahead(block_table, slots, i, size)
            factor = factors[i] if len(factors) else real(1)
            add_row(
                (factor, real(i == bounds[bag])), width, (target + bag * size, locate(block_table, slots[i]))
            )


@kernel(
    *(NONE(reads(I64), reads(I64), reads(types.boolean), reads(I64), reads(T), reads(T, 2)) for T in FLOATS)
)
def unpool(
    block_table: Indices,
    slots: Indices,
    first: HostArray,
    bounds: Indices,
    factors: HostArray,
    upstream: HostArray,
) -> None:
    """The gradient of `pool`, merged as `accumulate` does."""
    real = upstream.dtype.type
    width = upstream.shape[1]
    source = start_of(upstream)
    size = width * upstream.itemsize
    for bag in range(len(upstream)):
        for i in range(bounds[bag], bounds[bag + 1]):
            look_ahead(block_table, slots, i, size)
            factor = factors[i] if len(factors) else real(1)
            add_row((factor, real(first[i])), width, (locate(block_table, slots[i]), source + bag * size))


@kernel(types.float64(I64, I64, I64))
def peak_at(address: int, count: int, itemsize: int) -> float:
    """The largest magnitude of `count` floats; infinite or NaN if any of them is."""
    # Without their signs, floats order like their bits, with NaN last. Integer maxima vectorise exactly.
    if itemsize == 4:
        narrow, top = pointer(address, np.int32), np.int32(0)
        for i in range(count):
            top = max(top, np.int32(narrow[i] & 0x7FFFFFFF))
        return np.float64(np.int32(top).view(np.float32))
    wide, largest = pointer(address, np.int64), 0
    for i in range(count):
        largest = max(largest, wide[i] & 0x7FFFFFFFFFFFFFFF)
    return np.int64(largest).view(np.float64)


@kernel(*(types.float64(reads(T, 2)) for T in FLOATS))
def peak(values: HostArray) -> float:
    return peak_at(start_of(values), values.size, values.itemsize)


@kernel(*(types.float64(reads(I64), reads(I64), I64, I64, T) for T in FLOATS))
def sum_squares(block_table: Indices, slots: Indices, width: int, step: int, like: Any) -> float:
    """The float64 sum, in the slots' order, of the squares of every `step`-th of `width` numbers of a row."""
    total = 0.0
    for i in range(len(slots)):
        row, squares = pointer(locate(block_table, slots[i]), type(like)), 0.0
        for column in range(0, width, step):
            squares += float(np.float64(row[column]) * np.float64(row[column]))
        total += squares
    return total


def squared_norm(values: HostArray) -> float:
    """The sum of the squares of a contiguous real array, to about the precision of its dtype."""
    return _squared_norm(values.reshape(-1), np.empty(_SUMS, values.dtype))


_add_squares = row_loop(lambda _, total, row: [total + row * row])


@kernel(*(types.float64(reads(T), writes(T)) for T in FLOATS))
def _squared_norm(numbers: HostArray, sums: HostArray) -> float:
    # Many short sums side by side vectorise, and lose little to rounding.
    total = 0.0
    for start in range(0, len(numbers), _SUMS * _TERMS):
        sums[:] = 0
        for at in range(start, min(start + _SUMS * _TERMS, len(numbers)), _SUMS):
            addresses = start_of(sums), start_of(numbers) + at * numbers.itemsize
            _add_squares((sums[0],), min(_SUMS, len(numbers) - at), addresses)
        for i in range(_SUMS):
            total += float(sums[i])
    return total


@kernel(*(types.boolean(reads(T, 2), types.float64) for T in FLOATS))
def has_row_below(values: HostArray, bound: float) -> bool:
    """Whether some row is not all zeros, and has no magnitude as large as `bound`."""
    width, start = values.shape[1], start_of(values)
    for i in range(len(values)):
        if 0 < peak_at(start + i * width * values.itemsize, width, values.itemsize) < bound:
            return True
    return False
