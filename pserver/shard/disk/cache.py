"""The rows of the disk tier that are in memory. Each is in a frame, which is a slot of an ordinary store."""

import math
import weakref

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.cpu.slot_numbers import MAX_NUMBER, SlotNumbers
from pserver_kernels.cpu.store import CpuStore
from pserver_kernels.rules import RowFormat

from .last_lookup import LastLookup
from .segments import Segments

_BOOKKEEPING_BYTES = 24
"""Per frame: its slot, its last use and whether it has changed, in arrays that grow by a third at a time."""
_LOOKED_AT_PER_VICTIM = 4
_LEAST_LOOKED_AT = 1024
_IDLE_BATCHES = 256
"""A table is idle once the others have held this many batches each, which is some tens of steps, without it."""


class CacheMemory:
    """The memory of `--cache-memory`. A table may take any that is free or idle, and is sure of its share.

    The shares are equal, except that a table which is smaller than its share leaves the rest to the others.
    """

    def __init__(self, limit: int) -> None:
        self.limit = self._share = limit
        self.used = 0
        self.clock = 0
        """Counts the batches that the caches have held."""
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)

    def divide(self) -> None:
        """Call this when a table has grown or gone."""
        left, sizes = self.limit, sorted((cache.table_bytes for cache in self.caches), reverse=True)
        while len(sizes) > 1 and sizes[-1] * len(sizes) <= left:
            left -= sizes.pop()
        self._share = left // max(len(sizes), 1)

    def share_of(self, cache: "Cache") -> int:
        """In frames. A cache gets one even if that is more than its share."""
        return min(max(self._share // cache.frame_bytes, 1), MAX_NUMBER)

    def grant(self, cache: "Cache", wanted: int) -> int:
        """How many more frames this cache may have, after others have made way."""
        due = max(min(wanted, self.share_of(cache) - cache.size), 0)
        if wanted * cache.frame_bytes > self.free:
            others = sorted(set(self.caches) - {cache}, key=lambda other: -other.nbytes)
            for other in others:
                if self.clock - other.used_at > _IDLE_BATCHES * len(others):
                    self._take_back(other, wanted * cache.frame_bytes, 0)
            for other in others if due else ():
                self._take_back(other, due * cache.frame_bytes, self.share_of(other))
        return max(due, min(wanted, self.free // cache.frame_bytes, MAX_NUMBER - cache.size))

    def _take_back(self, cache: "Cache", needed_bytes: int, least_frames: int) -> None:
        frames = math.ceil((needed_bytes - self.free) / cache.frame_bytes)
        cache.shrink(max(cache.size - frames, least_frames))


class Cache:
    """One table's frames. When there are too few, rows that have not been used for long make way."""

    def __init__(self, form: RowFormat, segments: Segments, memory: CacheMemory) -> None:
        self._segments, self._memory = segments, memory
        self.rows = CpuStore(form, None)
        self.frame_bytes = form.row_bytes + _BOOKKEEPING_BYTES
        self._frames = SlotNumbers()
        self.frames_of = LastLookup(self._frames.get)
        """The frame of each slot, or -1."""
        self.size = self.used_at = 0
        self.table_bytes = 0
        """What it would take to hold every slot."""
        self.clear()
        memory.caches.add(self)

    def reserve(self, capacity: int) -> None:
        """Make room for this many slots. The first frames are mapped now, while a write can still be refused."""
        self._frames.reserve(capacity)
        self.rows.reserve(1)
        self.table_bytes = capacity * self.frame_bytes
        self._memory.divide()

    def clear(self) -> None:
        self._frames.clear()
        self.frames_of.forget()
        self.rows.release()
        self._set_size(0)
        self._hand = 0
        # By frame. One more at the end takes what is noted of frame -1.
        self._slots: HostArray = np.zeros(1, np.int64)
        self._last_uses: HostArray = np.zeros(1, np.int64)
        self._changed: HostArray = np.zeros(1, np.bool_)

    def close(self) -> None:
        self.clear()
        self._memory.caches.discard(self)
        self._memory.divide()

    @property
    def nbytes(self) -> int:
        return self.size * self.frame_bytes

    @property
    def most_at_once(self) -> int:
        return max(self.size, self._memory.share_of(self))

    def hold(self, slots: Indices, *, read: bool = True, change: bool = False) -> tuple[Indices, int]:
        """The frames of up to `most_at_once` slots, or -1 for a negative one, and how many were not in the cache.

        Without `read`, the caller overwrites those rows whole.
        """
        frames = self.frames_of(slots)
        self._memory.clock += 1
        self.used_at = self._memory.clock
        self._last_uses[frames] = self.used_at
        missing = slots[frames < 0]
        if len(missing := missing[missing >= 0]):
            missing.sort()
            missing = missing[np.diff(missing, prepend=-1) > 0]
            free = self._free_frames(len(missing))
            if read:
                self._segments.read(missing, self.rows.blocks.block_table, free)
            self._slots[free] = missing
            self._last_uses[free] = self.used_at
            self._place(missing, free)
            frames = self.frames_of(slots)
        if change:
            self._changed[frames] = True
        return frames, len(missing)

    def _place(self, slots: Indices, frames: Indices | int) -> None:
        self._frames.set(slots, frames)
        self.frames_of.forget()

    def _free_frames(self, count: int) -> Indices:
        new = np.arange(self.size, self.size + self._memory.grant(self, count))
        victims = self._least_used(count - len(new))
        self._evict(victims)
        if len(new):
            self._grow(len(new))
        return np.concatenate([new, victims])

    def _grow(self, count: int) -> None:
        size = self.size + count
        self.rows.reserve(size)
        if size >= len(self._slots):
            self._resize_bookkeeping(size + size // 3)
        self._slots[self.size : size] = -1
        self._changed[self.size : size] = False
        self._set_size(size)

    def _set_size(self, size: int) -> None:
        self._memory.used += (size - self.size) * self.frame_bytes
        self.size = size

    def _resize_bookkeeping(self, frames: int) -> None:
        self._slots, self._last_uses, self._changed = (
            np.pad(each[: self.size], (0, frames + 1 - self.size))
            for each in (self._slots, self._last_uses, self._changed)
        )

    def _least_used(self, count: int) -> Indices:
        """The oldest among the next few frames, going round. None of them is one that the present batch holds."""
        if not count:
            return np.empty(0, np.int64)
        looked_at = max(_LOOKED_AT_PER_VICTIM * count, _LEAST_LOOKED_AT)
        for size in (min(looked_at, self.size), self.size):
            frames = np.arange(self._hand, self._hand + size) % self.size
            victims = frames[np.argpartition(self._last_uses[frames], count - 1)[:count]]
            if self._last_uses[victims].max() < self.used_at:
                self._hand = (self._hand + size) % self.size
                return victims
        raise AssertionError("a batch has more rows than the cache has frames")

    def _evict(self, frames: Indices) -> None:
        changed = frames[self._changed[frames]]
        self._segments.write(self._slots[changed], self.rows.blocks.block_table, changed)
        self._changed[changed] = False
        slots = self._slots[frames]
        self._place(slots[slots >= 0], -1)
        self._slots[frames] = -1

    def shrink(self, size: int) -> None:
        if size < self.size:
            self._evict(np.arange(size, self.size))
            self._set_size(size)
            self.rows.blocks.release(size)
            if 3 * len(self._slots) > 4 * size + 6:
                self._resize_bookkeeping(size + size // 8)
