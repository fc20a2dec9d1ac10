"""Rows that are fetched before their pull, and patched with those that have changed since."""

from collections.abc import Mapping

import numpy as np

from pserver_kernels.arrays import Indices, address_of
from pserver_kernels.cpu.blocks import gather
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.plans import Plan
from pserver_proto import shard_pb2 as pb

from .routing import Router


class EarlyRows:
    """One table's rows for one batch, already in the order that the pull returns, and the version on each shard.

    For bags it holds each distinct row once, in the order of `plan.grouped`.
    """

    def __init__(self, router: Router, ids: Indices, is_pooled: bool) -> None:
        """`ids` is a flat copy of the batch."""
        self.router, self.ids, self.is_pooled = router, ids, is_pooled
        self.versions: dict[int, pb.Version] = {}
        self.rows = np.empty((0, router.spec.dim), router.spec.dtype)
        # Before Python 3.12, `cached_property` holds one lock for all instances, which a forked child can inherit.
        self._plan: Plan | None = None
        self._known_places: Indices | None = None

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self.router.new_plan(self.ids)
            self.ids = self._plan.given
        return self._plan

    @property
    def _starts(self) -> Indices:
        """Where each shard's ids start in `plan.grouped`."""
        return np.cumsum([0, *map(len, self.plan.ids[:-1])])

    def _places(self) -> Indices:
        """Where each id of the batch is in `plan.grouped`."""
        if self._known_places is None:
            slots = self.plan.slots
            self._known_places = self._starts[slots >> SHARD_SHIFT] + (slots & (1 << SHARD_SHIFT) - 1)
        return self._known_places

    def update(self, block_table: Indices, changed: Mapping[int, Indices | None]) -> None:
        """Take the rows of the shards' answers. `changed` has their places among each shard's ids, or None for all."""
        plan = self.plan
        if not len(self.rows):
            count = len(plan.grouped if self.is_pooled else plan.slots)
            self.rows = np.empty((count, self.rows.shape[1]), self.rows.dtype)
        if all(places is not None and not len(places) for places in changed.values()):
            return
        slots = plan.slots
        if self.is_pooled or any(places is not None for places in changed.values()):
            slots, starts = np.full(len(plan.grouped), -1), self._starts
            for shard, places in changed.items():
                places = np.arange(len(plan.ids[shard])) if places is None else places
                slots[starts[shard] + places] = np.arange(len(places)) + (shard << SHARD_SHIFT)
            slots = slots if self.is_pooled else slots[self._places()]
        gather(block_table, 0, slots, self.rows.view(np.uint8))

    def block_table(self) -> Indices:
        """For bags: that of the rows, by the plan's slots."""
        row_bytes = self.rows.shape[1] * self.rows.itemsize
        return np.array(
            [SHARD_SHIFT, row_bytes, *(address_of(self.rows) + self._starts * row_bytes)], np.int64
        )
