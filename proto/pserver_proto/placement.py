"""Which shard holds an id."""

import itertools

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.ids import Routes, route, shuffle

from .table_spec import TableSpec


class Placement:
    """An id's position is the id itself, or with hash placement its shuffle. A shard holds a run of positions."""

    def __init__(self, spec: TableSpec, shards: int) -> None:
        self.height = spec.height
        self.hashed = spec.placement == "hash"
        self.heights = spec.section_heights(shards)
        self.starts = np.array([0, *itertools.accumulate(self.heights[:-1])], np.uint64)

    def positions(self, ids: Indices) -> Indices:
        """The caller has checked `ids` against the height."""
        return shuffle(ids, self.height) if self.hashed else ids

    def route(self, ids: Indices) -> Routes:
        return route(self.positions(ids), self.starts)

    def ids_at(self, shard: int, offsets: Indices) -> Indices:
        """The ids at these offsets in a shard's section of a table with a height."""
        positions = offsets + int(self.starts[shard])
        return shuffle(positions, self.height, undo=True) if self.hashed else positions
