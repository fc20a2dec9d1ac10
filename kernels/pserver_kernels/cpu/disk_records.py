"""Rows to and from the records of the disk tier. A record is 64-bit words: a checksum, the row's slot, and the row.

The checksum is a hash of the other words, xor a `seal` that says where and when the record was written.
"""

from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .blocks import copy_row, locate, look_ahead, start_of
from .ids import GOLDEN, mix
from .jit import I64, NONE, helper, kernel, reads, writes
from .simd import pointer

CHECKSUM, SLOT, ROW = range(3)
_U = np.uint64


def record_words(row_bytes: int) -> int:
    return ROW + -(-row_bytes // 8)


@helper
def _hash(record: Any, words: int) -> Any:
    """No word's term depends on another's, so the loop is vectorised. A change to any one word always shows."""
    total = _U(0)
    for k in range(SLOT, words):
        total += mix(record[k] + _U(k) * GOLDEN)
    return total


@kernel(NONE(reads(I64), reads(I64), reads(I64), reads(types.uint64), writes(types.uint64, 2)))
def pack(block_table: Indices, places: Indices, slots: Indices, seals: HostArray, out: HostArray) -> None:
    """Make a record of the row at each of `places` in the blocks."""
    size, words = block_table[1], out.shape[1]
    for i in range(len(places)):
        look_ahead(block_table, places, i, size)
        address = start_of(out) + 8 * i * words
        record = pointer(address, np.uint64)
        record[SLOT], record[words - 1] = slots[i], 0
        copy_row(address + 8 * ROW, locate(block_table, places[i]), size)
        record[CHECKSUM] = _hash(record, words) ^ seals[i]


@kernel(I64(reads(I64), I64, reads(I64), reads(types.uint64), reads(I64), reads(I64)))
def unpack(
    addresses: Indices, words: int, slots: Indices, seals: HostArray, block_table: Indices, places: Indices
) -> int:
    """Copy each record's row to its place in the blocks, up to the first damaged one. Returns how many it copied."""
    for i in range(len(addresses)):
        look_ahead(block_table, places, i, block_table[1])
        record = pointer(addresses[i], np.uint64)
        if record[SLOT] != _U(slots[i]) or record[CHECKSUM] != _hash(record, words) ^ seals[i]:
            return i
        copy_row(locate(block_table, places[i]), addresses[i] + 8 * ROW, block_table[1])
    return len(addresses)
