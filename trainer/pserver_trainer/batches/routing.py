"""Works out which shard each id of a batch goes to."""

import dataclasses

from pserver_kernels.arrays import Indices, check_range
from pserver_kernels.cpu.plans import Plan, same_ids
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_IDS
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import number_of

from ..protocol.shards import Shards

_MAX_KEPT_IDS = 1 << 22


class Router:
    """The maker of one table's plans. It keeps the last, since a push usually follows a pull of the same ids."""

    def __init__(self, spec: TableSpec, shards: int, wire_number: "pb.Number", resizes: int = 0) -> None:
        """`resizes` is that of the Shards that it routes to."""
        self.spec = spec
        self.placement = Placement(spec, shards)
        self.wire_number = wire_number
        self.subject = f"{spec}: ids"
        self.spec_hash = spec.spec_hash(shards)
        self._last: Plan | None = None
        self._resizes = resizes
        self._later: Router | None = None
        self._lost_sections = False

    def on(self, shards: Shards) -> "Router":
        """The router for these shards. A move to another number of shards gives a table even sections."""
        if shards.resizes == self._resizes:
            return self
        if (later := self._later) is None or later._resizes != shards.resizes:
            spec = dataclasses.replace(self.spec, sections=None)
            later = Router(spec, shards.count, self.wire_number, shards.resizes)
            later._lost_sections = self._lost_sections or self.spec.sections is not None
            self._later = later
        return later

    def exact(self) -> "Router":
        """The same without a `wire_dtype`."""
        return Router(self.spec, len(self.placement.heights), number_of(self.spec.precision), self._resizes)

    def fits(self, plan: Plan) -> bool:
        """Whether a plan for this table is still right, though it may have been made before a move."""
        return len(plan.ids) == len(self.placement.heights) and not (
            self._lost_sections and not all(map(self.placement.all_on, range(len(plan.ids)), plan.ids))
        )

    def check(self, ids: Indices) -> None:
        if self.spec.height is not None:
            check_range(ids, self.spec.height, self.subject, "; use height=None for unbounded ids")

    def plan(self, ids: Indices) -> Plan:
        plan = self._last
        if plan is not None and ids is plan.given:
            return plan
        # The plan has its own copy of the ids, so a caller who has changed its array in place gets a new one.
        return (
            plan if plan is not None and same_ids(ids.ravel(), plan.given) else self.keep(self.new_plan(ids))
        )

    def new_plan(self, ids: Indices) -> Plan:
        if ids.size > MAX_IDS:
            raise BadValue(f"{self.spec}: there are {ids.size} ids, over the limit of {MAX_IDS}")
        plan = self.placement.plan(ids.ravel())
        if plan is None:
            self.check(ids)
            raise BadValue(f"{self.subject} were changed while they were being read")
        return plan

    def keep(self, plan: Plan) -> Plan:
        self._last = plan if len(plan.given) <= _MAX_KEPT_IDS else None
        return plan
