"""Which shard holds an id."""

import itertools

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.ids import Routes, all_shuffle_between, count_outside, route, shuffle
from pserver_kernels.cpu.plans import Plan, make_plan

from .spec import TableSpec


class Placement:
    """The map from one table's ids to shards.

    An id's position is the id itself, or with hash placement its shuffle. A shard holds a run of positions.
    """

    def __init__(self, spec: TableSpec, shards: int) -> None:
        self.height = spec.height
        self.hashed = spec.placement == "hash"
        self.heights = spec.section_heights(shards)
        self.starts = np.array([0, *itertools.accumulate(self.heights[:-1])], np.uint64)
        self._last = np.uint64(2**64 - 1 if self.height is None else max(self.height - 1, 0))
        self._bits = int(self._last).bit_length()
        # An empty section's first position is above its last.
        self._spans = [
            (start, np.uint64(int(start) + height - 1)) if height else (np.uint64(1), np.uint64(0))
            for start, height in zip(self.starts, self.heights, strict=True)
        ]

    def plan(self, ids: Indices) -> Plan | None:
        """None if an id is outside the height."""
        return None if self.height == 0 and len(ids) else make_plan(ids, self._last, self.hashed, self.starts)

    def all_on(self, shard: int, ids: Indices) -> bool:
        if not self.hashed:
            return not count_outside(ids, *self._spans[shard])
        return all_shuffle_between(ids, self._last, self._bits, *self._spans[shard])

    def positions(self, ids: Indices) -> Indices:
        """The caller has checked `ids` against the height."""
        return shuffle(ids, self.height) if self.hashed else ids

    def route(self, ids: Indices) -> Routes:
        return route(self.positions(ids), self.starts)

    def split(self, ids: Indices) -> list[Indices]:
        """For each shard, the places of its own among `ids`."""
        _, order, counts = self.route(ids)
        return np.split(order, np.cumsum(counts[:-1]))

    def ids_at(self, shard: int, offsets: Indices) -> Indices:
        """The ids at these offsets in a shard's section of a table with a height."""
        positions = offsets + int(self.starts[shard])
        return shuffle(positions, self.height, undo=True) if self.hashed else positions
