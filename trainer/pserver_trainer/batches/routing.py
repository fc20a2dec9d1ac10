"""Works out which shard each id of a batch goes to."""

from pserver_kernels.arrays import Indices, check_range
from pserver_kernels.cpu.plans import Plan, same_ids
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_IDS
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec

_MAX_KEPT_IDS = 1 << 22


class Router:
    """The maker of one table's plans. It keeps the last, since a push usually follows a pull of the same ids."""

    def __init__(self, spec: TableSpec, shards: int, wire_number: "pb.Number") -> None:
        self.spec = spec
        self.placement = Placement(spec, shards)
        self.wire_number = wire_number
        self.subject = f"{spec}: ids"
        self.spec_hash = spec.spec_hash(shards)
        self._last: Plan | None = None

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
