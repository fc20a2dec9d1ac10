"""Which slot holds an id's row: by arithmetic for a dense table, by an index for the others."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.cpu.index import IdIndex
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.placement import Placement
from pserver_proto.wire.payload import Records

from ..disk.last_lookup import LastLookup
from .changes import Changes, Expiry
from .history import History

_ID, _TOUCHED, _COUNT = range(3)
_FREE = -(2**63)
_SWEEP_SLOTS = 1 << 18


class Watcher(Protocol):
    """A frozen view, which must see each slot before it changes."""

    def preserve(self, slots: Indices) -> None: ...

    def skip(self, slots: Indices) -> None: ...


class _Watched:
    """The part of a slot map that tells frozen views and the history of every write."""

    watchers: tuple[Watcher, ...] = ()
    history: History | None = None

    def knows_changes(self, since: pb.Version) -> bool:
        return bool(self.history and self.history.knows(since) and self.history.knows_removals(since))

    def _before_write(self, slots: Indices, end: int) -> None:
        for watcher in self.watchers:
            watcher.preserve(slots)
        if self.history and not self.history.note(slots, end):
            self.history = None


class DenseSlotMap(_Watched):
    """The slot map of a table that stores every row: an id's slot is its offset in the shard's section."""

    def __init__(self, placement: Placement, shard: int) -> None:
        self._placement, self._shard = placement, shard
        self._start = int(placement.starts[shard])
        self.end = placement.heights[shard]

    def start_history(self) -> None:
        self.history = History(self.end, grows=False)

    def changes(self, since: pb.Version, steps: int, grace: int) -> Changes:
        assert self.history
        return Changes(self.history, since, self.history.is_at(since), np.empty(0, np.int64))

    def find(self, ids: Indices, steps: int) -> Indices:
        return self._placement.positions(ids) - self._start

    @property
    def stored(self) -> int:
        return self.end

    def count(self, steps: int) -> int:
        return self.end

    def touch(self, slots: Indices, step: Indices | int) -> None:
        self._before_write(slots, self.end)

    def describe(self, slots: Indices, steps: int) -> tuple[Indices, Records]:
        return slots, {"ids": self._placement.ids_at(self._shard, slots)}


class IndexedSlotMap(_Watched):
    """The slot map of a table that stores only the ids that have been written, and may forget them again.

    An id is gone as soon as it has been untouched for `lifetime` steps: every lookup compares its age. Its slot
    is reclaimed later, by `sweep`, so results never depend on when that runs.
    """

    def __init__(self, lifetime: int | None, *, counted: bool = False, on_disk: bool = False) -> None:
        self._lifetime, self._counted = lifetime, counted
        self._aged = counted or lifetime is not None
        self._index = IdIndex(1 + self._aged + counted)
        self._last = LastLookup(self._index.find) if on_disk else None
        self.end_after = self._index.end_after
        self._cursor = 0

    def start_history(self) -> None:
        self.history = History(self.end, grows=True)

    def changes(self, since: pb.Version, steps: int, grace: int) -> Changes:
        """An id counts as gone `grace` steps after it has expired."""
        assert self.history
        removed, expiry = self.history.removed_since(since), None
        if self._lifetime is not None:
            touched, ids = (functools.partial(self._index.get, field=field) for field in (_TOUCHED, _ID))
            kept_for = self._lifetime + grace
            expiry = Expiry(touched, ids, min(since.steps, steps) - kept_for, steps - kept_for)
        # An id that has a slot again has been written since, and is found by that.
        gone = removed[self._index.find(removed) < 0]
        return Changes(self.history, since, self.history.is_at(since), gone, expiry)

    @property
    def end(self) -> int:
        return self._index.end

    @property
    def stored(self) -> int:
        return len(self._index)

    def has_room(self, batches: Sequence[Indices], end: int) -> bool:
        """Whether `reserve` would allocate nothing for these ids, which would take the slots up to `end`."""
        return self._index.has_room(batches, end)

    def reserve(self, batches: Sequence[Indices]) -> None:
        """Allocate all that adding these ids can take. Removing ids takes nothing."""
        self._index.reserve(batches)

    def _live(self, slots: Indices, steps: int) -> HostArray:
        horizon = -1 if self._lifetime is None else steps - self._lifetime
        return self._index.get(slots, _TOUCHED) > horizon

    def find(self, ids: Indices, steps: int) -> Indices:
        """The slots of the ids that are there after `steps` steps; -1 for the others."""
        slots = (self._last or self._index.find)(ids)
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
        if self._last:
            self._last.forget()
        for watcher in self.watchers:
            watcher.skip(slots)
        return slots

    def touch(self, slots: Indices, step: Indices | int) -> None:
        """Call this before anything about these slots changes."""
        self._before_write(slots, self.end)
        if self._aged:
            self._index.set(slots, _TOUCHED, step)

    def remove(self, slots: Indices) -> None:
        if not len(slots):
            return
        self.touch(slots, _FREE)
        if self.history:
            self.history.note_removal(self._index.get(slots, _ID), self.end)
        self._index.remove(slots)
        if self._last:
            self._last.forget()

    def delete(self, ids: Indices) -> Indices:
        """Forget distinct ids, even those that have expired. Returns the slots that this frees."""
        slots = self._index.find(ids)
        slots = slots[slots >= 0]
        self.remove(slots)
        if self._counted:
            self.set_counts(slots, np.zeros_like(slots))
        return slots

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
        slots = slots[self._live(slots, steps)] if self._aged else self._index.in_use(slots)
        records = {"ids": self._index.get(slots, _ID)}
        if self._lifetime is not None:
            records["touched"] = self._index.get(slots, _TOUCHED)
        if self._counted:
            records["counts"] = self.counts(slots)
        return slots, records
