"""Kernels on a uint32 for each slot, which says when its row was last written."""

import numpy as np
from numba import types

from ..arrays import Indices
from .blocks import locate, look_ahead
from .jit import I64, NONE, kernel, reads, writes
from .simd import pointer

STAMP_BYTES = 4


@kernel(NONE(reads(I64), reads(I64), I64))
def stamp(block_table: Indices, slots: Indices, time: int) -> None:
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, STAMP_BYTES)
        if slots[i] >= 0:
            pointer(locate(block_table, slots[i]), np.uint32)[0] = time


@kernel(I64(reads(I64), reads(I64), I64, types.boolean, writes(I64)))
def stamped_after(
    block_table: Indices, slots: Indices, time: int, negative_too: bool, places: Indices
) -> int:
    """Write the places of such slots to `places`, and return how many there are."""
    found = 0
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, STAMP_BYTES)
        places[np.uint64(found)] = i
        found += (
            pointer(locate(block_table, slots[i]), np.uint32)[0] > time if slots[i] >= 0 else negative_too
        )
    return found


@kernel(I64(reads(I64), I64, I64, I64, writes(I64)))
def next_stamped_after(block_table: Indices, start: int, stop: int, time: int, slots: Indices) -> int:
    """Write such slots from `start` to `stop` to `slots`, until that is full. Returns how many there are."""
    found = 0
    for slot in range(start, stop):
        if pointer(locate(block_table, slot), np.uint32)[0] > time:
            slots[found] = slot
            found += 1
            if found == len(slots):
                break
    return found
