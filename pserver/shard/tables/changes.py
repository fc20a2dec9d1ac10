"""Picks out the slots and the ids that have changed between an earlier version and a frozen view."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_proto import shard_pb2 as pb

from .history import History

_STAMPS_AT_ONCE = 1 << 21
_AGES_AT_ONCE = 1 << 18
"""Looking through this many takes a few milliseconds, for which writes wait."""


@dataclass(frozen=True)
class Expiry:
    """Rows expire without a write, so they are found by their ages. Later steps have not changed those yet."""

    touched: Callable[[Indices], Indices]
    ids: Callable[[Indices], Indices]
    earlier_horizon: int
    horizon: int
    """A row that was last touched at this step or before has expired. A free slot is older than any horizon."""


@dataclass(frozen=True)
class Changes:
    """What one slot map has gone through. It answers only for slots that have not been written since it was made."""

    history: History
    since: pb.Version
    is_empty: bool
    gone: Indices
    """The ids that have been removed and have no slot."""
    expiry: Expiry | None = None

    def candidates(self, start: int, end: int, at_most: int) -> tuple[Indices, int]:
        """The next slots from `start` that are worth passing to `among`, and where to go on."""
        stop = min(start + (_AGES_AT_ONCE if self.expiry else _STAMPS_AT_ONCE), end)
        slots, stop = self.history.next_written_since(self.since, start, stop, at_most)
        if expiry := self.expiry:
            touched = expiry.touched(np.arange(start, stop))
            (expired,) = ((touched > expiry.earlier_horizon) & (touched <= expiry.horizon)).nonzero()
            slots = np.union1d(slots, start + expired)
        return slots, stop

    def among(self, slots: Indices) -> tuple[Indices, Indices]:
        """Those of `slots` that have been written, and the ids of those whose rows have expired meanwhile."""
        written = self.history.written_since(self.since, slots)
        if not (expiry := self.expiry):
            return slots[written], slots[:0]
        touched = expiry.touched(slots)
        may_have_lived = touched > expiry.earlier_horizon
        may_have_lived[written] = touched[written] >= 0  # A load can give a live row any age.
        return slots[written], expiry.ids(slots[may_have_lived & (touched <= expiry.horizon)])
