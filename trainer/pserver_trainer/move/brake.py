"""Slows down writers that change rows faster than a move can copy them."""

from pserver_proto import shard_pb2 as pb

from ..protocol.shards import Op, Shards, random_id

_HELD_SECONDS = 0.25
_FREE_SECONDS = (0.25, 0.1, 0.04)
"""How long writers then have, for each notch. A shard looks at a waiting write again within the shortest of these."""
_LEASE_SECONDS = 1
"""This is as long as writers wait for a mover that has died."""


class Brake:
    """A series of short leases on the old shards, with gaps between them. It is off until it is tightened."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._notch = -1
        self._next_change = 0.0

    def tighten(self) -> None:
        self._notch = min(self._notch + 1, len(_FREE_SECONDS) - 1)

    def work(self) -> Op[None]:
        """Take or end a lease if it is time to. Call it often."""
        shards = self._shards
        if self._notch < 0 or shards.clock() < self._next_change:
            return
        if shards.abandoned_leases:
            yield from shards.release_leases()
            self._next_change = shards.clock() + _FREE_SECONDS[self._notch]
        else:
            shards.abandoned_leases.append(lease := random_id())
            yield from shards.ask(shards.each(pin=pb.Pin(lease=lease, seconds=_LEASE_SECONDS)))
            self._next_change = shards.clock() + _HELD_SECONDS
