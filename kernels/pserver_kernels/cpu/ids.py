"""Kernels on ids: finding the distinct ones, and placing them on shards."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .jit import I64, NONE, helper, kernel, reads, writes
from .simd import prefetch

SHARD_SHIFT = 40
"""A routed id's slot is `shard << SHARD_SHIFT | its place in that shard's part`."""

_U = np.uint64
_ODD_1, _ODD_2 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MULTIPLIERS = (_U(_ODD_1), _U(_ODD_2))
_INVERSES = (_U(pow(_ODD_2, -1, 2**64)), _U(pow(_ODD_1, -1, 2**64)))
GOLDEN = _U(0x9E3779B97F4A7C15)


@helper
def mix(x: Any) -> Any:
    """The finaliser of SplitMix64, a bijection on uint64."""
    x = (x ^ (x >> _U(30))) * MULTIPLIERS[0]
    x = (x ^ (x >> _U(27))) * MULTIPLIERS[1]
    return x ^ (x >> _U(31))


class Distinct(NamedTuple):
    """The distinct ids of a batch, and how each of the batch's ids maps to them."""

    ids: Indices
    """Each id once, in order of first appearance."""
    inverse: Indices
    """Where each input is in `ids`."""
    first: HostArray
    """Whether each input is the first with its id."""


def table_bits(count: int) -> int:
    return (2 * count + 8).bit_length()


def has_repeats(ids: Indices) -> bool:
    bits = table_bits(len(ids))
    return _has_repeats(ids, np.zeros(1 << bits, np.uint32), 64 - bits)


@helper
def _home(key: int, shift: int) -> Any:
    spread = _U(key) * GOLDEN
    return ((spread ^ (spread >> _U(32))) * GOLDEN) >> _U(shift)


@kernel(types.boolean(reads(I64), writes(types.uint32), I64))
def _has_repeats(ids: Indices, table: HostArray, shift: int) -> bool:
    for i in range(len(ids)):
        place = _home(ids[i], shift)
        while table[place]:
            if ids[_U(table[place]) - _U(1)] == ids[i]:
                return True
            place = (place + _U(1)) & _U(len(table) - 1)
        table[place] = i + 1
    return False


@kernel(I64(reads(I64), types.uint64, types.uint64))
def count_outside(positions: Indices, first: Any, last: Any) -> int:
    """How many positions, read as unsigned, are not in `[first, last]`."""
    outside = 0
    for i in range(len(positions)):
        outside += (_U(positions[i]) < first) | (_U(positions[i]) > last)
    return outside


def distinct(ids: Indices) -> Distinct:
    count = len(ids)
    bits = table_bits(count)
    unique = np.empty(count, np.int64)
    inverse = np.empty(count, np.int64)
    first = np.empty(count, np.bool_)
    found = distinct_into(ids, np.zeros(1 << bits, np.uint32), 64 - bits, unique, inverse, first)
    return Distinct(unique[:found], inverse, first)


@kernel(I64(reads(I64), writes(types.uint32), I64, writes(I64), writes(I64), writes(types.boolean)))
def distinct_into(
    ids: Indices, table: HostArray, shift: int, unique: Indices, inverse: Indices, first: Any
) -> int:
    # An entry is 1 plus the index of an id's first appearance. An empty one stands for the id being sought, so
    # "new" and "seen" take the same path: on skewed ids a branch between them cannot be predicted. The passes are
    # kept apart so that no address to be written waits for a cache miss.
    count = len(ids)
    mask = _U(len(table) - 1)
    start = np.int64(table.ctypes.data)
    for i in range(count):
        inverse[i] = _home(ids[i], shift)
    for i in range(count):
        prefetch(start + 4 * inverse[_U(min(i + 16, count - 1))])
        place = _U(inverse[i])
        while True:
            entry = np.int64(table[place])
            entry += (entry == 0) * (i + 1)
            if (ids[_U(entry - 1)] == ids[i]) | (entry == i + 1):
                break
            place = (place + _U(1)) & mask
        table[place] = entry
        inverse[i] = entry - 1
        first[i] = entry == i + 1
    found = 0
    for i in range(count):
        unique[_U(found)] = i
        found += first[i]
    for k in range(found):
        table[_U(unique[k])] = k
        unique[k] = ids[_U(unique[k])]
    for i in range(count):
        inverse[i] = table[_U(inverse[i])]
    return found


def shuffle(ids: Indices, height: int | None, *, undo: bool = False) -> Indices:
    """A fixed bijection on `[0, height)`, or on all 64-bit ids. Stored data depends on it: it never changes."""
    last = 2**64 - 1 if height is None else max(height - 1, 0)
    out = np.empty(len(ids), np.int64)
    shuffle_into(ids, _U(last), last.bit_length(), *(_INVERSES if undo else MULTIPLIERS), out)
    return out


@helper
def _shuffled(x: Any, last: Any, bits: int, one: Any, two: Any) -> Any:
    # Each step is a bijection on `bits` bits, and a shift of half of them or more undoes itself. Repeating
    # until the value is in range again keeps it a bijection on the range.
    mask, half = ~_U(0) >> _U(64 - max(bits, 1)), _U(bits // 2 + 1)
    while True:
        x = ((x ^ (x >> half)) * one) & mask
        x = ((x ^ (x >> half)) * two) & mask
        x ^= x >> half
        if x <= last:
            return x


@kernel(NONE(reads(I64), types.uint64, I64, types.uint64, types.uint64, writes(I64)))
def shuffle_into(ids: Indices, last: Any, bits: int, one: Any, two: Any, out: Indices) -> None:
    for i in range(len(ids)):
        out[i] = _shuffled(_U(ids[i]), last, bits, one, two)


@kernel(types.boolean(reads(I64), types.uint64, I64, types.uint64, types.uint64))
def all_shuffle_between(ids: Indices, last: Any, bits: int, low: Any, high: Any) -> bool:
    """Whether every id, read as unsigned, is at most `last`, and has its shuffle in `[low, high]`."""
    for i in range(len(ids)):
        x = _U(ids[i])
        if x > last or not low <= _shuffled(x, last, bits, MULTIPLIERS[0], MULTIPLIERS[1]) <= high:
            return False
    return True


class Routes(NamedTuple):
    """Where the ids of a batch go: each one's shard, and its place in that shard's message."""

    slots: Indices
    """Each input's section and its place there; see SHARD_SHIFT."""
    order: Indices
    """The inputs' indices, grouped by section and otherwise in order."""
    counts: Indices


def route(positions: Indices, starts: HostArray) -> Routes:
    """Group positions, read as unsigned, by the last section whose uint64 start is not above them."""
    routes = Routes(np.empty_like(positions), np.empty_like(positions), np.zeros(len(starts), np.int64))
    route_into(positions, starts, *routes, np.empty(len(starts), np.int64))
    return routes


@kernel(NONE(reads(I64), reads(types.uint64), writes(I64), writes(I64), writes(I64), writes(I64)))
def route_into(
    positions: Indices, starts: Any, slots: Indices, order: Indices, counts: Any, begins: Any
) -> None:
    slots[:] = 0
    span = len(starts)
    while span > 1:
        half = span >> 1
        for i in range(len(positions)):
            slots[i] += half * (starts[_U(slots[i] + half)] <= _U(positions[i]))
        span -= half
    for i in range(len(positions)):
        section = _U(slots[i])
        slots[i] = np.int64(section) << SHARD_SHIFT | counts[section]
        counts[section] += 1
    total = 0
    for shard in range(len(counts)):
        begins[shard] = total
        total += counts[shard]
    for i in range(len(positions)):
        order[_U(begins[_U(slots[i] >> SHARD_SHIFT)] + (slots[i] & ((1 << SHARD_SHIFT) - 1)))] = i
