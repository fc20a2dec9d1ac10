"""Which slot holds an id's row: by arithmetic for a dense table, by an index for the others."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.cpu.index import IdIndex
from pserver_proto.tables.placement import Placement
from pserver_proto.wire.payload import Records

_ID, _TOUCHED, _COUNT = range(3)
_FREE = -(2**63)
_SWEEP_SLOTS = 1 << 18


class Watcher(Protocol):
    """A snapshot in progress, which must see each slot before it changes."""

    def preserve(self, slots: Indices) -> None: ...

    def skip(self, slots: Indices) -> None: ...


class DenseSlotMap:
    """The slot map of a table that stores every row: an id's slot is its offset in the shard's section."""

    def __init__(self, placement: Placement, shard: int) -> None:
        self._placement, self._shard = placement, shard
        self._start = int(placement.starts[shard])
        self.end = placement.heights[shard]
        self.watcher: Watcher | None = None

    def find(self, ids: Indices, steps: int) -> Indices:
        return self._placement.positions(ids) - self._start

    @property
    def stored(self) -> int:
        return self.end

    def count(self, steps: int) -> int:
        return self.end

    def touch(self, slots: Indices, step: Indices | int) -> None:
        if self.watcher:
            self.watcher.preserve(slots)

    def describe(self, slots: Indices, steps: int) -> tuple[Indices, Records]:
        return slots, {"ids": self._placement.ids_at(self._shard, slots)}


class IndexedSlotMap:
    """The slot map of a table that stores only the ids that have been written, and may forget them again.

    An id is gone as soon as it has been untouched for `lifetime` steps: every lookup compares its age. Its slot
    is reclaimed later, by `sweep`, so results never depend on when that runs.
    """

    def __init__(self, lifetime: int | None, *, counted: bool = False) -> None:
        self._lifetime, self._counted = lifetime, counted
        self._aged = counted or lifetime is not None
        self._index = IdIndex(1 + self._aged + counted)
        self._cursor = 0
        self.watcher: Watcher | None = None

    @property
    def end(self) -> int:
        return self._index.end

    @property
    def stored(self) -> int:
        return len(self._index)

    def end_after(self, added: int) -> int:
        return self._index.end_after(added)

    def reserve(self, batches: Sequence[Indices]) -> None:
        """Allocate all that adding these ids, and later removing any, can take."""
        self._index.reserve(batches)
        if self._aged:
            self._index.reserve_removals(self.end_after(sum(map(len, batches))))

    def _live(self, slots: Indices, steps: int) -> HostArray:
        horizon = -1 if self._lifetime is None else steps - self._lifetime
        return self._index.get(slots, _TOUCHED) > horizon

    def find(self, ids: Indices, steps: int) -> Indices:
        """The slots of the ids that are there after `steps` steps; -1 for the others."""
        slots = self._index.find(ids)
        if self._lifetime is not None:
            slots[~self._live(slots, steps)] = -1
        return slots

    def count(self, steps: int) -> int:
        if self._lifetime is None:
            return len(self._index)
        starts = range(0, self.end, _SWEEP_SLOTS)
        return sum(
            int(self._live(np.arange(s, min(s + _SWEEP_SLOTS, self.end)), steps).sum()) for s in starts
        )

    def add(self, ids: Indices) -> Indices:
        """Slots for distinct ids that `find` does not find."""
        if self._lifetime is not None:
            expired = self._index.find(ids)
            self.remove(expired[expired >= 0])
        slots = self._index.add(ids)
        if self.watcher:
            self.watcher.skip(slots)
        return slots

    def touch(self, slots: Indices, step: Indices | int) -> None:
        """Call this before anything about these slots changes."""
        if self.watcher:
            self.watcher.preserve(slots)
        if self._aged:
            self._index.set(slots, _TOUCHED, step)

    def remove(self, slots: Indices) -> None:
        self.touch(slots, _FREE)
        self._index.remove(slots)

    def counts(self, slots: Indices) -> Indices:
        return self._index.get(slots, _COUNT)

    def set_counts(self, slots: Indices, counts: Indices) -> None:
        self._index.set(slots, _COUNT, counts)

    def sweep(self, size: int, steps: int) -> None:
        """Reclaim the expired among the next `size` slots, going round."""
        size = min(size, self.end) if self._lifetime is not None else 0
        while size:
            slots = np.arange(self._cursor, min(self._cursor + min(size, _SWEEP_SLOTS), self.end))
            size -= len(slots)
            self._cursor = (self._cursor + len(slots)) % self.end
            dead = slots[~self._live(slots, steps)]
            self.remove(dead[self._index.get(dead, _TOUCHED) != _FREE])

    def describe(self, slots: Indices, steps: int) -> tuple[Indices, Records]:
        """Those of `slots` that are live, and what the map knows of them."""
        if self._aged:
            slots = slots[self._live(slots, steps)]
        records = {"ids": self._index.get(slots, _ID)}
        if self._lifetime is not None:
            records["touched"] = self._index.get(slots, _TOUCHED)
        if self._counted:
            records["counts"] = self.counts(slots)
        return slots, records
