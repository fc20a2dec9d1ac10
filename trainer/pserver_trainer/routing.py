"""Works out, once for a batch of ids, which are distinct and which shard each goes to."""

from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, check_range
from pserver_kernels.cpu.ids import distinct
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_IDS
from pserver_proto.placement import Placement
from pserver_proto.table_spec import TableSpec

_MAX_KEPT_IDS = 1 << 22


class Plan(NamedTuple):
    slots: Indices
    """For each id of the batch: its shard, and its place among that shard's distinct ids."""
    first: HostArray
    """Whether each id is the first of its repeats."""
    distinct_slots: Indices
    """The slots in order of first appearance, which does not depend on the sharding."""
    ids: list[Indices]
    """Each shard's distinct ids."""


class Router:
    """A table as a client sends to it. It keeps the last plan, since a push usually follows a pull of its ids."""

    def __init__(self, spec: TableSpec, shards: int, wire_number: "pb.Number") -> None:
        self.spec, self.placement, self.wire_number = spec, Placement(spec, shards), wire_number
        self._last: tuple[Indices, Plan] | None = None

    def check(self, ids: Indices) -> None:
        if ids.size > MAX_IDS:
            raise ValueError(f"{self.spec}: there are {ids.size} ids, over the limit of {MAX_IDS}")
        if self.spec.height is not None:
            check_range(ids, self.spec.height, f"{self.spec}: ids", "; use height=None for unbounded ids")

    def plan(self, ids: Indices) -> Plan:
        flat, last = ids.reshape(-1), self._last
        # The kept ids are a copy, so a caller who has changed its array in place gets a new plan.
        if (
            last is not None
            and len(flat) == len(last[0])
            and (flat[:4] == last[0][:4]).all()
            and (flat == last[0]).all()
        ):
            return last[1]
        self.check(ids)
        unique, inverse, first = distinct(flat)
        slots, order, counts = self.placement.route(unique)
        grouped, ends = unique.take(order), np.cumsum(counts).tolist()
        plan = Plan(
            slots.take(inverse), first, slots, [grouped[a:b] for a, b in zip([0, *ends], ends, strict=False)]
        )
        self._last = (flat.copy(), plan) if len(flat) <= _MAX_KEPT_IDS else None
        return plan
