"""Which rows of a table have been written or removed since some earlier moment."""

import array
import secrets

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.blocks import Blocks
from pserver_kernels.cpu.stamps import STAMP_BYTES, next_stamped_after, stamp, stamped_after
from pserver_proto import shard_pb2 as pb

MAX_WRITES = 2**32 - 1
KEPT_REMOVALS = 1 << 16
"""A history knows at least this many of the last removed ids, or one for every eight slots if that is more."""


class History:
    """A count of a slot map's writes, for each slot the count at its last one, and the ids that were last removed.

    It is not stored. A map starts one when a client first asks, and drops it whenever it cannot be kept up.
    """

    def __init__(self, slots: int, *, grows: bool) -> None:
        self._key = secrets.randbits(63) + 1
        self._writes = 0
        self._removals = 0
        self._removed = array.array("q")
        self._stamps = Blocks(STAMP_BYTES, None if grows else slots)
        self._stamps.reserve(slots)

    def version(self, steps: int) -> pb.Version:
        return pb.Version(history=self._key, writes=self._writes, removals=self._removals, steps=steps)

    def note(self, slots: Indices, end: int) -> bool:
        """Count a write to these slots, which are below `end`. Returns whether the history can go on."""
        try:
            self._stamps.reserve(end)
        except MemoryError:
            return False
        self._writes += 1
        stamp(self._stamps.block_table, slots, self._writes)
        return self._writes < MAX_WRITES

    def note_removal(self, ids: Indices, end: int) -> None:
        """These ids have lost their slots, so no stamp speaks for them any longer."""
        kept = max(KEPT_REMOVALS, end // 8)
        self._removals += len(ids)
        try:
            self._removed.frombytes(ids.tobytes())
        except MemoryError:
            del self._removed[:]
        if len(self._removed) > 2 * kept:
            del self._removed[:-kept]

    def knows(self, version: pb.Version) -> bool:
        return version.history == self._key and version.writes <= self._writes

    def knows_removals(self, version: pb.Version) -> bool:
        return 0 <= self._removals - version.removals <= len(self._removed)

    def is_at(self, version: pb.Version) -> bool:
        return version.writes == self._writes

    def removed_since(self, version: pb.Version) -> Indices:
        """Each such id once. Some may have come back."""
        first = len(self._removed) - (self._removals - version.removals)
        return np.unique(np.frombuffer(self._removed[first:], np.int64))

    def written_since(self, version: pb.Version, slots: Indices, *, or_absent: bool = False) -> Indices:
        """The places in `slots` of such rows. Negative slots count with `or_absent`, and after a removal."""
        or_absent = or_absent or version.removals != self._removals
        places = np.empty(len(slots), np.int64)
        return places[: stamped_after(self._stamps.block_table, slots, version.writes, or_absent, places)]

    def next_written_since(
        self, version: pb.Version, start: int, stop: int, at_most: int
    ) -> tuple[Indices, int]:
        """The first such slots from `start` to `stop`, and where to go on."""
        slots = np.empty(at_most, np.int64)
        found = next_stamped_after(self._stamps.block_table, start, stop, version.writes, slots)
        return slots[:found], int(slots[-1]) + 1 if found == at_most else stop
