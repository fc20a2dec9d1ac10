"""A shard as a state machine: requests go in, replies come out, and every change passes through a journal.

There is no socket, clock or file in here. Each handler checks, then calls `log`, then acts. A log is replayed
by passing its requests through the same handlers.
"""

import secrets
from collections.abc import Callable
from typing import Any

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, LeaseLost, to_failure
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..tables.catalog import UNLIMITED, Catalog
from . import lifecycle as table_handlers
from . import reads
from . import writes as step_handlers
from .frozen_view import FrozenView
from .rounds import Rounds
from .state import REFUSALS, ShardBroken, ShardState

__all__ = ["ShardBroken", "ShardCore", "new_lineage"]

_HANDLERS: dict[str | None, Callable[[ShardState, Any, Payload], None]] = {
    name.removeprefix("on_"): handler
    for module in (step_handlers, table_handlers)
    for name, handler in vars(module).items()
    if name.startswith("on_")
}


def new_lineage() -> int:
    return secrets.randbits(63) + 1


def _broken(error: Exception) -> ShardBroken:
    return ShardBroken(f"a logged change could not be applied: {error!r}")


class ShardCore(ShardState):
    def __init__(self, catalog: Catalog, lineage: int) -> None:
        super().__init__(catalog, lineage)
        self.operation_limit = UNLIMITED

    def handle(
        self,
        request: pb.Request,
        payload: Payload,
        now: float,
        allocate: Allocate = aligned_bytes,
        *,
        defer: bool = False,
    ) -> tuple[pb.Reply, Payload]:
        """With `defer`, a write is checked and logged, and the caller must `catch_up` before it calls again."""
        self.now, reply = now, pb.Reply()
        try:
            result = self._run(request, payload, reply, allocate)
        except Exception as error:
            if self.acting:
                raise _broken(error) from error
            if not isinstance(error, REFUSALS):
                raise
            reply, result = pb.Reply(failure=to_failure(error)), EMPTY
        if self.unapplied and not defer:
            self.catch_up()
        self.report(reply)
        return reply, result

    def catch_up(self) -> None:
        try:
            self.apply_accepted()
        except Exception as error:
            raise _broken(error) from error

    def peek(
        self, request: pb.Request, payload: Payload, allocate: Allocate = aligned_bytes
    ) -> tuple[pb.Reply, Payload] | None:
        """Answer a pull that needs nothing but rows, or leave it to `handle`.

        This changes nothing, so it may run beside a `handle` that commits no round and replaces no table.
        """
        job, commit, reply = self.rounds.job, request.commit, pb.Reply()
        if (
            not request.HasField("pull")
            or request.lease
            or request.lineage not in (0, self.lineage)
            or (request.HasField("commit") and (commit.run, commit.round) >= (job.run, job.round))
        ):
            return None
        try:
            result = reads.pull(request.pull, payload, self.usable, reply, allocate, self.operation_limit)
        except REFUSALS:
            return None
        self.report(reply)
        return reply, result

    def replay(self, change: pb.Request, payload: Payload, now: float) -> None:
        """Apply a change from the log. It was accepted once, so no limit refuses it now."""
        limit, self.catalog.limit = self.catalog.limit, UNLIMITED
        self.now, self.replaying = now, True
        try:
            self._run(change, payload, pb.Reply(), aligned_bytes)
            self.apply_accepted()
        finally:
            self.catalog.limit, self.replaying = limit, False

    def tick(self, now: float) -> None:
        if idle := self.writers.idle(now):
            self.handle(pb.Request(forget=pb.Forget(writers=idle[:4096])), EMPTY, now)

    def _run(self, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate) -> Payload:
        if request.lineage and request.lineage != self.lineage:
            raise ClusterMismatch(
                "it has come back without its tables, or another shard has taken its address; "
                "load a checkpoint, and use --data-dir so that a shard survives restarts"
            )
        if request.HasField("commit") and self.rounds.check_commit(request.commit):
            self.log(commit=request.commit, essential=True)
            self.recount(self.rounds.commit(request.commit))
            self.acting = False
        if request.lease and not self.holds.renew(request.lease, self.now):
            raise LeaseLost("the lease has run out, or the shard has restarted")
        name = request.WhichOneof("operation")
        if name == "pull":
            return reads.pull(request.pull, payload, self.usable, reply, allocate, self.operation_limit)
        if name == "scan":
            piece = reads.scan(request.scan, self.usable(request.scan.table), reply)
            if request.in_lane:
                piece, made = allocate(len(piece)), piece
                piece[:] = made
            return piece
        if name in _HANDLERS:
            _HANDLERS[name](self, getattr(request, name), payload)
            self.acting = False
        if name in ("describe", "join", "withdraw"):
            self.describe(reply.info, count=request.describe.count)
        return EMPTY

    def report(self, reply: pb.Reply) -> None:
        rounds, job, state = self.rounds, self.rounds.job, reply.round
        state.load = self.load
        if job.run:
            state.run, state.number, state.step = job.run, job.round, job.step
            state.waiting_for[:] = rounds.waiting_for()
            if ready := rounds.ready:
                state.ready.CopyFrom(ready)
            if job.round:
                state.last.CopyFrom(job.last)
        memory = self.free_memory() if self.catalog.growing else UNLIMITED
        reply.room = min(memory, self.journal.room()) if self.journal else memory

    def describe(self, info: pb.ShardInfo, count: str = "") -> None:
        catalog = self.catalog
        info.index, info.shards, info.lineage, info.cluster[:] = (
            catalog.shard,
            catalog.shards,
            self.lineage,
            self.cluster,
        )
        info.device, info.durable = catalog.backend.name, self.journal is not None
        info.load, info.needs_load, info.generation = self.load, self.needs_load, catalog.generation
        self.rounds.describe(info.job)
        for table in catalog:
            info.tables.append(table.info())
            if table.spec.name == count:
                info.tables[-1].rows = self.usable(count).rows.count(table.steps)

    def freeze(self) -> FrozenView:
        """Start an image of the present state. Its `take` must not run beside `handle`."""
        state = pb.Snapshot(writers=self.writers.numbers(), parts=len(self.rounds.held))
        self.describe(state.info)
        state.info.job.CopyFrom(self.rounds.job)
        self.image = FrozenView(state, list(self.rounds.held.values()), list(self.catalog))
        return self.image

    def thaw(self, state: pb.Snapshot, now: float) -> None:
        """Take a snapshot's state, with its tables still to be filled and its parts to be replayed."""
        info = state.info
        self.cluster, self.load, self.needs_load = list(info.cluster), info.load, info.needs_load
        self.rounds = Rounds(info.job)
        self.holds.loader_seen(now)
        for writer, last in state.writers.items():
            self.writers.register(writer, last, now)
        self.catalog.thaw(info)

    def rehold(self, part: pb.Part, payload: Payload) -> None:
        """Take back a part that a snapshot held. Its rank may have been fenced since."""
        limit, self.catalog.limit = self.catalog.limit, UNLIMITED
        self.rounds.hold(self.prepare_part(part, payload))
        self.catalog.limit = limit
