"""Slows down writers that change rows faster than a move can copy them."""

from typing import NamedTuple

from pserver_proto import shard_pb2 as pb

from ..protocol.shards import Op, Shards, random_id

_LEASE_SECONDS = 1
"""This is as long as writers wait for a mover that has died."""
_SHORTEST_GAP = 0.025
"""A shard looks at a waiting write again within this time."""


class _Notch(NamedTuple):
    """For how many seconds writers are held, and for how many more the copy then goes on beside them."""

    held: float
    beside: float


_NOTCHES = (_Notch(0.25, 0.1), _Notch(0.25, 0.0), _Notch(0.5, 0.0))


class Brake:
    """A series of short leases on the old shards, with gaps between them. It is off until it is tightened."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._level = 0
        self._next_change = 0.0

    def tighten(self) -> None:
        self._level = min(self._level + 1, len(_NOTCHES))

    def work(self) -> Op[None]:
        """End or take a lease if it is time to. Call it often."""
        shards = self._shards
        if not self._level or shards.clock() < self._next_change:
            return
        notch = _NOTCHES[self._level - 1]
        if shards.abandoned_leases:
            yield from self.let_go()
            if notch.beside:
                self._next_change = shards.clock() + notch.beside
                return
        shards.abandoned_leases.append(lease := random_id())
        yield from shards.ask(shards.each(pin=pb.Pin(lease=lease, seconds=_LEASE_SECONDS)))
        self._next_change = shards.clock() + notch.held

    def let_go(self) -> Op[None]:
        """End the lease, if there is one, and wait until the writes that it has held up have had their turn."""
        shards = self._shards
        if shards.abandoned_leases:
            yield from shards.release_leases()
            until = shards.clock() + _SHORTEST_GAP
            while shards.clock() < until:
                yield from shards.ask(shards.each())
