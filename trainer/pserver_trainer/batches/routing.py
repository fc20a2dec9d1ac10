"""A table as a client sends to it."""

from pserver_kernels.arrays import Indices, check_range
from pserver_kernels.cpu.plans import Plan, same_ids
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_IDS
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec

_MAX_KEPT_IDS = 1 << 22


class Router:
    """It keeps the last plan, since a push usually follows a pull of the same ids."""

    def __init__(self, spec: TableSpec, shards: int, wire_number: "pb.Number") -> None:
        self.spec, self.placement, self.wire_number = spec, Placement(spec, shards), wire_number
        self.subject, self.spec_hash = f"{spec}: ids", spec.spec_hash(shards)
        self._last: Plan | None = None

    def check(self, ids: Indices) -> None:
        if self.spec.height is not None:
            check_range(ids, self.spec.height, self.subject, "; use height=None for unbounded ids")

    def plan(self, ids: Indices) -> Plan:
        flat, plan = ids.ravel(), self._last
        # The plan has its own copy of the ids, so a caller who has changed its array in place gets a new one.
        if plan is None or not same_ids(flat, plan.given):
            if len(flat) > MAX_IDS:
                raise ValueError(f"{self.spec}: there are {ids.size} ids, over the limit of {MAX_IDS}")
            plan = self.placement.plan(flat)
            if plan is None:
                self.check(ids)
                raise ValueError(f"{self.subject} were changed while they were being read")
            self._last = plan if len(flat) <= _MAX_KEPT_IDS else None
        return plan
