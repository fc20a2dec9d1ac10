"""Joins the gradients of many ranks: the union of their ids, and the sums of their rows, on several threads."""

from collections.abc import Sequence

import numpy as np
from numba import types

from ..arrays import HostArray, Indices, address_of
from .blocks import start_of
from .ids import Distinct, distinct, mix
from .jit import FLOATS, I64, NONE, kernel, reads, writes
from .simd import pointer, prefetch
from .sums import add_row
from .threads import in_shares, share_count

_BYTES_PER_ID = 32
"""Finding an id takes about as long as copying this much."""
_AHEAD = 16


def union(ids: Indices) -> tuple[Indices, Indices]:
    """The distinct ids in no set order, and where each of `ids` is among them."""
    shares = share_count(len(ids) * _BYTES_PER_ID)
    if shares == 1:
        return distinct(ids)[:2]

    def find(share: int) -> tuple[Indices, Distinct]:
        places, chosen = np.empty((2, len(ids)), np.int64)
        count = _choose(ids, share, shares, places, chosen)
        return places[:count], distinct(chosen[:count])

    found = in_shares(find, shares)
    starts = np.cumsum([0, *(len(each.ids) for _, each in found)])
    inverse = np.empty(len(ids), np.int64)
    in_shares(lambda share: _place(found[share][0], found[share][1].inverse, starts[share], inverse), shares)
    return np.concatenate([each.ids for _, each in found]), inverse


@kernel(I64(reads(I64), I64, I64, writes(I64), writes(I64)))
def _choose(ids: Indices, share: int, shares: int, places: Indices, chosen: Indices) -> int:
    count = 0
    for i in range(len(ids)):
        places[np.uint64(count)] = i
        chosen[np.uint64(count)] = ids[i]
        count += np.int64(mix(np.uint64(ids[i])) & np.uint64(0xFFFF)) * shares >> 16 == share
    return count


@kernel(NONE(reads(I64), reads(I64), I64, writes(I64)))
def _place(places: Indices, inverse: Indices, start: int, out: Indices) -> None:
    for i in range(len(places)):
        out[np.uint64(places[i])] = start + inverse[i]


def summed(count: int, positions: Sequence[Indices], matrices: Sequence[HostArray]) -> HostArray:
    """`count` rows, each the sum of the rows that have its position, in the order of `matrices`.

    Each thread makes a stretch of the result, so the order of every sum is the same with any number of them.
    """
    total = np.empty((count, matrices[0].shape[1]), matrices[0].dtype)
    sources = np.array(
        [
            (address_of(places), len(places), address_of(rows))
            for places, rows in zip(positions, matrices, strict=True)
        ],
        np.int64,
    )
    is_started = np.zeros(count, np.bool_)
    shares = share_count(sum([rows.nbytes for rows in matrices]))
    in_shares(
        lambda k: _sum(sources, count * k // shares, count * (k + 1) // shares, is_started, total), shares
    )
    return total


@kernel(*(NONE(reads(I64, 2), I64, I64, writes(types.boolean), writes(T, 2)) for T in FLOATS))
def _sum(sources: Indices, low: int, high: int, is_started: HostArray, total: HostArray) -> None:
    real, width = total.dtype.type, total.shape[1]
    target, size = start_of(total), width * total.itemsize
    for k in range(len(sources)):
        places, count, rows = pointer(sources[k, 0], np.int64), sources[k, 1], sources[k, 2]
        for i in range(count):
            place, ahead = places[i], places[min(i + _AHEAD, count - 1)]
            if low <= ahead < high:
                prefetch(target + ahead * size)
            if low <= place < high:
                is_first = not is_started[np.uint64(place)]
                is_started[np.uint64(place)] = True
                add_row((real(1), real(is_first)), width, (target + place * size, rows + i * size))
