"""A collision-free map from 64-bit ids to slots, by open addressing.

An entry is 32 bits of the id's hash and its slot plus one; the id itself is in the slot's record. The entries
are cut into segments that double one at a time, at staggered sizes, so growth never holds up a step for long
and memory rises smoothly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices, address_of
from ..pages import lasting_bytes
from .blocks import AHEAD, Blocks, locate, look_ahead
from .ids import GOLDEN, mix
from .jit import I64, NONE, helper, kernel, reads, writes
from .simd import pointer, prefetch

MAX_SLOTS = 2**32 - 2
"""The caller of `add` keeps `end` within this."""
_U = np.uint64
_SEGMENTS = 64
_MAX_LOAD = 0.7
_LOW, _HALF = _U(2**32 - 1), _U(32)
_ADDRESS, _SIZE, _USED = range(3)


class IdIndex:
    """A map from ids to slots, with a record of int64 fields for each slot. Field 0 is the id.

    In a free slot, field 0 is the next free slot, so removing ids takes no memory.
    """

    def __init__(self, fields: int = 1) -> None:
        self._fields = fields
        self._records = Blocks(8 * fields)
        self._entries = [np.zeros(int(64 * 2 ** (k / _SEGMENTS)), np.uint64) for k in range(_SEGMENTS)]
        self._segments = np.array([(address_of(entries), len(entries), 0) for entries in self._entries])
        self._first_free = 0
        self._free_count = 0
        self.end = 0
        """Every slot in use is below this."""

    def __len__(self) -> int:
        return self.end - self._free_count

    def end_after(self, added: int) -> int:
        """What `end` will be once `added` more ids are in."""
        return self.end + max(added - self._free_count, 0)

    def find(self, ids: Indices) -> Indices:
        """Each id's slot, or -1."""
        slots = np.empty(len(ids), np.int64)
        _find(self._segments, self._records.block_table, ids, slots)
        return slots

    def reserve(self, batches: Sequence[Indices]) -> None:
        """Allocate all that adding these ids can take, so that `add` cannot run out of memory."""
        self._records.reserve(self.end_after(sum(map(len, batches))))
        self._grow_segments(batches)

    def has_room(self, batches: Sequence[Indices], end: int) -> bool:
        """Whether `reserve` has nothing to do for these ids, which would take the slots up to `end`."""
        return end <= self._records.capacity and self._crowded_loads(batches) is None

    def add(self, ids: Indices) -> Indices:
        """Give slots to distinct ids that are not in the index, freed slots first. Other fields start at 0."""
        reused, end = min(len(ids), self._free_count), self.end_after(len(ids))
        self.reserve([ids])
        slots = np.arange(self.end - reused, end)
        if reused:
            self._first_free = _follow(self._records.block_table, self._first_free, slots[:reused])
            self._free_count -= reused
        self.end = end
        records = np.zeros((len(ids), self._fields), np.int64)
        records[:, 0] = ids
        self._records.write(slots, records)
        _insert(self._segments, ids, slots)
        return slots

    def remove(self, slots: Indices) -> None:
        """Free distinct slots that are in use. Their fields other than the id stay until the slots are reused."""
        if len(slots):
            _remove(self._segments, self.get(slots, 0), slots)
            self.set(slots, 0, np.append(slots[1:], self._first_free))
            self._first_free = int(slots[0])
            self._free_count += len(slots)

    def in_use(self, slots: Indices) -> Indices:
        """Those of `slots`, which are below `end`, that are not free. No id leads to a free one."""
        return slots[self.find(self.get(slots, 0)) == slots] if self._free_count else slots

    def get(self, slots: Indices, field: int) -> Indices:
        """One field of each slot's record; 0 for a negative slot."""
        out = np.zeros((len(slots), 1), np.int64)
        self._records.read(slots, out, 8 * field)
        return out.reshape(-1)

    def set(self, slots: Indices, field: int, values: Indices | int) -> None:
        column = np.empty((len(slots), 1), np.int64)
        column[:, 0] = values
        self._records.write(slots, column, 8 * field)

    def _crowded_loads(self, batches: Sequence[Indices]) -> Indices | None:
        """How many entries each segment would have with these ids, or None if that is too many for none."""
        loads = np.empty(_SEGMENTS, np.int64)
        ids = batches[0] if len(batches) == 1 else np.concatenate(batches)
        return loads if _count_loads(self._segments, ids, loads) else None

    def _grow_segments(self, batches: Sequence[Indices]) -> None:
        if (needed := self._crowded_loads(batches)) is None:
            return
        for k in np.flatnonzero(needed > _MAX_LOAD * self._segments[:, _SIZE]):
            size = 2 * len(self._entries[k])
            while needed[k] > _MAX_LOAD * size:
                size *= 2
            entries = lasting_bytes(8 * size).view(np.uint64)
            _rehash(self._entries[k], entries)
            self._entries[k] = entries
            self._segments[k, :_USED] = address_of(entries), size


@helper
def _hash(key: int) -> Any:
    """The segment and the tag of an id. The offset keeps this apart from the mix that chose the shard."""
    bits = mix(_U(key) + GOLDEN)
    return bits & _U(_SEGMENTS - 1), bits >> _HALF


@helper
def _home(tag: Any, size: Any) -> Any:
    return (tag * _U(size)) >> _HALF


@helper
def _after(place: Any, size: Any) -> Any:
    return _U(0) if place + _U(1) == _U(size) else place + _U(1)


@helper
def _look_ahead(segments: HostArray, ids: Indices, i: int) -> None:
    if i + AHEAD < len(ids):
        k, tag = _hash(ids[i + AHEAD])
        prefetch(segments[k, _ADDRESS] + 8 * np.int64(_home(tag, segments[k, _SIZE])))


@helper
def _probe(entries: Any, size: Any, tag: Any, place: Any) -> Any:
    """The first place from `place` on that is empty or holds `tag`."""
    while entries[place] != 0 and entries[place] >> _HALF != tag:
        place = _after(place, size)
    return place


@helper
def _put(entries: Any, size: Any, entry: Any) -> None:
    place = _home(entry >> _HALF, size)
    while entries[place] != 0:
        place = _after(place, size)
    entries[place] = entry


@kernel(NONE(reads(I64, 2), reads(I64), reads(I64), writes(I64)))
def _find(segments: HostArray, records: Indices, ids: Indices, slots: Indices) -> None:
    # Two passes, so that each one's cache misses can be prefetched: match the tags, then confirm the ids.
    for i in range(len(ids)):
        _look_ahead(segments, ids, i)
        k, tag = _hash(ids[i])
        entries, size = pointer(segments[k, _ADDRESS], np.uint64), segments[k, _SIZE]
        slots[i] = np.int64(entries[_probe(entries, size, tag, _home(tag, size))] & _LOW) - 1
    for i in range(len(ids)):
        look_ahead(records, slots, i, 8)
        if slots[i] >= 0 and pointer(locate(records, slots[i]), np.int64)[0] != ids[i]:
            k, tag = _hash(ids[i])
            entries, size = pointer(segments[k, _ADDRESS], np.uint64), segments[k, _SIZE]
            place = _home(tag, size)
            while slots[i] >= 0 and pointer(locate(records, slots[i]), np.int64)[0] != ids[i]:
                place = _probe(entries, size, tag, place)
                slots[i] = np.int64(entries[place] & _LOW) - 1
                place = _after(place, size)


@kernel(I64(reads(I64, 2), reads(I64), writes(I64)))
def _count_loads(segments: HostArray, ids: Indices, loads: Indices) -> int:
    """Returns how many segments would be too full."""
    for k in range(_SEGMENTS):
        loads[k] = segments[k, _USED]
    for i in range(len(ids)):
        loads[_hash(ids[i])[0]] += 1
    crowded = 0
    for k in range(_SEGMENTS):
        crowded += loads[k] > _MAX_LOAD * segments[k, _SIZE]
    return crowded


@kernel(NONE(writes(I64, 2), reads(I64), reads(I64)))
def _insert(segments: HostArray, ids: Indices, slots: Indices) -> None:
    for i in range(len(ids)):
        _look_ahead(segments, ids, i)
        k, tag = _hash(ids[i])
        _put(pointer(segments[k, _ADDRESS], np.uint64), segments[k, _SIZE], tag << _HALF | _U(slots[i] + 1))
        segments[k, _USED] += 1


@kernel(I64(reads(I64), I64, writes(I64)))
def _follow(records: Indices, slot: int, slots: Indices) -> int:
    """Fill `slots` from the chain of free slots that starts at `slot`. Returns where the rest of it starts."""
    for i in range(len(slots)):
        slots[i] = slot
        slot = pointer(locate(records, slot), np.int64)[0]
    return slot


@kernel(NONE(reads(types.uint64), writes(types.uint64)))
def _rehash(old: HostArray, new: HostArray) -> None:
    for i in range(len(old)):
        if old[i] != 0:
            _put(pointer(np.int64(new.ctypes.data), np.uint64), len(new), old[i])


@kernel(NONE(writes(I64, 2), reads(I64), reads(I64)))
def _remove(segments: HostArray, ids: Indices, slots: Indices) -> None:
    for i in range(len(ids)):
        _look_ahead(segments, ids, i)
        k, tag = _hash(ids[i])
        entries, size = pointer(segments[k, _ADDRESS], np.uint64), segments[k, _SIZE]
        place = _home(tag, size)
        while entries[place] & _LOW != _U(slots[i] + 1):
            place = _after(place, size)
        entries[place] = 0
        segments[k, _USED] -= 1
        # Putting back the rest of the run closes the gap, so no tombstones build up.
        place = _after(place, size)
        while entries[place] != 0:
            entry = entries[place]
            entries[place] = 0
            _put(entries, size, entry)
            place = _after(place, size)
