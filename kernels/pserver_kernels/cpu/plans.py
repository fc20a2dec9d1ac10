"""Works out, in one call, which ids of a batch are distinct and which shard each goes to."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .ids import MULTIPLIERS, distinct_into, route_into, shuffle_into, table_bits
from .jit import I64, kernel, reads, writes

_U = np.uint64


class Plan(NamedTuple):
    """A batch of ids, with its repeats found and its distinct ids grouped by shard."""

    given: Indices
    """A copy of the batch."""
    slots: Indices
    """For each id of the batch: its shard, and its place among that shard's distinct ids."""
    first: HostArray
    """Whether each id is the first of its repeats."""
    distinct_slots: Indices
    """The slots in order of first appearance, which does not depend on the sharding."""
    ids: list[Indices]
    """Each shard's distinct ids."""
    grouped: Indices
    """Those, one shard's after another's."""


def make_plan(ids: Indices, last: Any, hashed: bool, starts: HostArray) -> Plan | None:
    """None if an id, read as unsigned, is above the uint64 `last`."""
    count, bits = len(ids), table_bits(len(ids))
    kept, first = np.empty((4, count), np.int64), np.empty(count, np.bool_)
    work = np.empty((2, max(count, len(starts))), np.int64)
    counts = np.zeros(len(starts), np.int64)
    shuffle_bits = int(last).bit_length() if hashed else -1
    found = _plan(
        ids, last, shuffle_bits, starts, np.zeros(1 << bits, np.uint32), bits, work, kept, first, counts
    )
    if found < 0:
        return None
    grouped, start = [], 0
    for size in counts.tolist():
        grouped.append(kept[3, start : start + size])
        start += size
    return Plan(kept[0], kept[1], first, kept[2, :found], grouped, kept[3, :found])


@kernel(
    I64(
        reads(I64), types.uint64, I64, reads(types.uint64), writes(types.uint32), I64,
        writes(I64, 2), writes(I64, 2), writes(types.boolean), writes(I64),
    )
)  # fmt: skip
def _plan(
    ids: Indices, last: Any, shuffle_bits: int, starts: Any, table: Any, bits: int,
    work: Indices, kept: Indices, first: Any, counts: Indices,
) -> int:  # fmt: skip
    # All that follows reads the copy, so a caller's other thread cannot change an id once it has been checked.
    given = kept[0]
    slots = kept[1]
    highest = _U(0)
    for i in range(len(ids)):
        given[i] = ids[i]
        highest = max(highest, _U(given[i]))
    if highest > last:
        return -1
    found = distinct_into(given, table, 64 - bits, work[0], slots, first)
    unique = work[0][:found]
    distinct_slots = kept[2][:found]
    grouped = kept[3][:found]
    positions = unique
    if shuffle_bits >= 0:
        positions = grouped
        shuffle_into(unique, last, shuffle_bits, MULTIPLIERS[0], MULTIPLIERS[1], positions)
    route_into(positions, starts, distinct_slots, grouped, counts, work[1])
    for k in range(found):
        grouped[k] = unique[_U(grouped[k])]
    for i in range(len(slots)):
        slots[i] = distinct_slots[_U(slots[i])]
    return found


@kernel(types.boolean(reads(I64), reads(I64)))
def same_ids(one: Indices, other: Indices) -> bool:
    if len(one) != len(other) or (len(one) and one[0] != other[0]):
        return False
    difference = 0
    for i in range(len(one)):
        difference |= one[i] ^ other[i]
    return difference == 0
