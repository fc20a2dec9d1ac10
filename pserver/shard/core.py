"""A shard as a state machine: requests go in, replies come out, and every change passes through a journal.

There is no socket, clock or file in here. Each handler checks, then calls `_log`, then acts. A log is replayed
by passing its requests through the same handlers.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    Busy,
    ClusterMismatch,
    JobConflict,
    LeaseLost,
    OutOfSpace,
    PServerError,
    TableConflict,
    to_failure,
)
from pserver_proto.jobs import describe_job
from pserver_proto.payload import EMPTY, Allocate, Payload, decode_records
from pserver_proto.table_spec import TableSpec

from . import changes, reads
from .catalog import UNLIMITED, Catalog
from .changes import Change
from .holds import Holds
from .image import Image
from .rounds import HeldPart, Rounds
from .table import Table
from .writers import Writers

REFUSALS = (PServerError, ValueError, TypeError, MemoryError)
"""What a check may raise."""
_MAX_BACKLOG = 128 << 20
_MAX_VETO = 1000


class Journal(Protocol):
    def append(self, change: pb.Request, payload: Payload, *, essential: bool) -> None:
        """Make a change durable, or raise OutOfSpace. Essential ones may use space that is kept for them."""

    def room(self) -> int: ...


class ShardBroken(Exception):
    """The shard's state may differ from its log's, so the process must end and read the log again."""


def new_lineage() -> int:
    return secrets.randbits(63) + 1


class ShardCore:
    def __init__(self, catalog: Catalog, lineage: int) -> None:
        self.catalog, self.lineage = catalog, lineage
        self.cluster: list[int] = []
        self.rounds, self.writers, self.holds = Rounds(), Writers(), Holds()
        self.load, self.needs_load = 0, False
        self.journal: Journal | None = None
        self.image: Image | None = None
        self.operation_limit = UNLIMITED
        self._now, self._acting, self._replaying = 0.0, False, False

    def handle(
        self, request: pb.Request, payload: Payload, now: float, allocate: Allocate = aligned_bytes
    ) -> tuple[pb.Reply, Payload]:
        self._now, reply = now, pb.Reply()
        try:
            result = self._run(request, payload, reply, allocate)
        except Exception as error:
            if self._acting:
                raise ShardBroken(f"a logged change could not be applied: {error!r}") from error
            if not isinstance(error, REFUSALS):
                raise
            reply, result = pb.Reply(failure=to_failure(error)), EMPTY
        self.report(reply)
        return reply, result

    def replay(self, change: pb.Request, payload: Payload, now: float) -> None:
        """Apply a change from the log. It was accepted once, so no limit refuses it now."""
        limit, self.catalog.limit = self.catalog.limit, UNLIMITED
        self._now, self._replaying = now, True
        try:
            self._run(change, payload, pb.Reply(), aligned_bytes)
        finally:
            self.catalog.limit, self._replaying = limit, False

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
            self._log(commit=request.commit, essential=True)
            self._recount(self.rounds.commit(request.commit))
            self._acting = False
        if request.lease and not self.holds.renew(request.lease, self._now):
            raise LeaseLost("the lease has run out, or the shard has restarted")
        name = request.WhichOneof("operation")
        if name == "pull":
            return reads.pull(request.pull, payload, self._usable, reply, allocate, self.operation_limit)
        if name == "scan":
            return reads.scan(request.scan, self._usable(request.scan.table), reply)
        if name is not None:
            getattr(self, f"_on_{name}")(getattr(request, name), payload)
            self._acting = False
        if name in ("describe", "join", "withdraw"):
            self.describe(reply.info, count=request.describe.count)
        return EMPTY

    def _log(self, data: Payload = EMPTY, *, essential: bool = False, **change: Any) -> None:
        """The point of no return: once acknowledged, the client will not send this change again."""
        if self.journal:
            try:
                self.journal.append(pb.Request(**change), data, essential=essential)
            except OutOfSpace as error:
                raise (Busy(str(error)) if essential else error) from None
        self._acting = True

    def report(self, reply: pb.Reply) -> None:
        rounds, job, state = self.rounds, self.rounds.job, reply.round
        state.load = self.load
        if job.run:
            state.run, state.number, state.step = job.run, job.round, job.step
            state.waiting_for[:] = rounds.waiting_for()
            if rounds.ready:
                state.ready.CopyFrom(rounds.ready)
            if job.round:
                state.last.CopyFrom(job.last)
        memory = max(self.catalog.limit - self.catalog.nbytes, 0) if self.catalog.growing else UNLIMITED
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
        info.load, info.needs_load = self.load, self.needs_load
        self.rounds.describe(info.job)
        for table in catalog:
            info.tables.append(table.info())
            if table.spec.name == count:
                info.tables[-1].rows = self._usable(count).rows.count(table.steps)

    def freeze(self) -> Image:
        """Start an image of the present state. Its `take` must not run beside `handle`."""
        state = pb.Snapshot(writers=self.writers.numbers(), parts=len(self.rounds.held))
        self.describe(state.info)
        state.info.job.CopyFrom(self.rounds.job)
        self.image = Image(state, list(self.rounds.held.values()), list(self.catalog))
        return self.image

    def thaw(self, state: pb.Snapshot, now: float) -> None:
        """Take a snapshot's state, with its tables still to be filled and its parts to be replayed."""
        info = state.info
        self.cluster, self.load, self.needs_load = list(info.cluster), info.load, info.needs_load
        self.rounds = Rounds(info.job)
        self.holds.loader_seen(now)
        for writer, last in state.writers.items():
            self.writers.register(writer, last, now)
        for table in info.tables:
            self.catalog.put(self.catalog.build(table, blank=True))

    def rehold(self, part: pb.Part, payload: Payload) -> None:
        """Take back a part that a snapshot held. Its rank may have been fenced since."""
        limit, self.catalog.limit = self.catalog.limit, UNLIMITED
        self.rounds.hold(
            HeldPart(part, payload, self._prepare(part.rows, payload, assign=part.kind == pb.Part.ASSIGN))
        )
        self.catalog.limit = limit

    def _check_loaded(self, table: Table | None = None) -> None:
        if self.needs_load or (table and table.load):
            if self.holds.loading(self._now):
                raise Busy("a checkpoint is being loaded")
            subject = table.spec if table else "the shard"
            raise ClusterMismatch(
                f"{subject} was left by a load that did not finish; load the checkpoint again"
            )

    def _usable(self, name: str) -> Table:
        self._check_loaded(self.catalog.find(name))
        return self.catalog.get(name)

    def _check_writable(self) -> None:
        if self.holds.pinned(self._now):
            raise Busy("a checkpoint is being saved")
        if self.image and self.image.backlog > _MAX_BACKLOG:
            raise Busy("a snapshot is waiting for the disk")

    def _prepare(self, rows: Sequence[pb.Rows], payload: Payload, *, assign: bool) -> tuple[Change, ...]:
        if len({item.table for item in rows}) < len(rows):
            raise ValueError("a write names a table twice")
        prepared = [changes.prepare(self._usable(item.table), item, payload, assign=assign) for item in rows]
        if self.catalog.growing:
            held = [change for part in self.rounds.held.values() for change in part.changes]
            groups = changes.by_table([*prepared, *held])
            self.catalog.make_room(
                {t: [c.ids for c in group] for t, group in groups.items()}, counting=not assign
            )
        return tuple(prepared)

    def _recount(self, applied: Iterable[Change]) -> None:
        if self.catalog.growing:
            self.catalog.recount({change.table for change in applied})

    def _abandon_image(self) -> None:
        """An image would keep replaced tables in memory."""
        if self.image:
            self.image.close()

    # ---- The cluster and its tables

    def _on_describe(self, _: pb.Describe, __: Payload) -> None:
        pass

    def _on_bind(self, bind: pb.Bind, _: Payload) -> None:
        if len(bind.cluster) != self.catalog.shards or bind.cluster[self.catalog.shard] != self.lineage:
            raise ClusterMismatch("the cluster's lineages do not have this shard in its place")
        if list(bind.cluster) == self.cluster:
            return
        if self.cluster and not bind.reset:
            raise ClusterMismatch("the shard belongs to another cluster")
        self._log(bind=bind)
        self.cluster = list(bind.cluster)
        if bind.reset:
            self._abandon_image()
            for table in self.catalog:
                self.catalog.drop(table.spec.name)
            self.rounds.replace(pb.Job(run=self.rounds.job.run + 1))
            self.needs_load = True

    def _on_create_table(self, create: pb.CreateTable, _: Payload) -> None:
        spec, info = TableSpec.from_message(create.spec), pb.TableInfo(spec=create.spec)
        if existing := self.catalog.find(spec.name):
            if difference := existing.spec.differences(spec, self.catalog.shards):
                raise TableConflict(f"{spec} exists with another spec: {difference}")
            return
        self._check_loaded()
        self.catalog.check_fit([info])
        if not create.check_only:
            table = self.catalog.build(info)
            self._log(create_table=create)
            self.catalog.put(table)

    def _on_drop_table(self, drop: pb.DropTable, _: Payload) -> None:
        if table := self.catalog.find(drop.name):
            self._check_writable()
            if any(change.table is table for held in self.rounds.held.values() for change in held.changes):
                raise JobConflict(f"{table.spec} is part of a step that is under way")
            self._log(drop_table=drop, essential=True)
            self._abandon_image()
            self.catalog.drop(drop.name)

    # ---- Asynchronous writes

    def _on_register(self, register: pb.Register, _: Payload) -> None:
        self.writers.check_room()
        self._log(register=register)
        self.writers.register(register.writer, register.after, self._now)

    def _on_forget(self, forget: pb.Forget, _: Payload) -> None:
        self._log(forget=forget)
        self.writers.forget(list(forget.writers))

    def _on_write(self, write: pb.Write, payload: Payload) -> None:
        writer = self.writers.get(write.writer, self._now)
        if write.number <= writer.last:
            if writer.refusal and write.number == writer.last:
                raise writer.refusal.with_traceback(None)
            return
        try:
            if self.rounds.running:
                raise JobConflict(f"asynchronous writes are refused during {describe_job(self.rounds.job)}")
            self._check_writable()
            prepared = self._prepare(write.rows, payload, assign=write.assign)
            if write.check_only:
                if self.journal and len(payload) > self.journal.room():
                    raise OutOfSpace("its disk is full")
                return
            self._log(payload, write=write)
        except REFUSALS as error:
            if not (isinstance(error, Busy) or write.check_only):
                # A late copy of this write must not be applied after its writer has been told no.
                writer.last, writer.refusal = write.number, error
            raise
        changes.apply(prepared, 1)
        self._recount(prepared)
        writer.last, writer.refusal = write.number, None

    # ---- Synchronous jobs

    def _on_retire(self, retire: pb.Retire, _: Payload) -> None:
        if retire.run == self.rounds.job.run and not self.rounds.job.retired:
            self._log(retire=retire)
            self.rounds.job.retired = True

    def _on_join(self, join: pb.Join, _: Payload) -> None:
        if self.rounds.check_join(join):
            self._log(join=join, essential=True)
            self.rounds.join(join)

    def _on_poll(self, poll: pb.Poll, _: Payload) -> None:
        if poll.client:
            self.rounds.check_member(poll)

    def _on_part(self, part: pb.Part, payload: Payload) -> None:
        if not self.rounds.check_part(part):
            return
        self._check_writable()
        held = HeldPart(_without_rows(part, part.veto))
        try:
            if part.kind in (pb.Part.PUSH, pb.Part.ASSIGN) and not part.veto:
                if self.rounds.job.loading:
                    raise ValueError("the job is in the middle of a load, which every rank must call")
                held = HeldPart(
                    part, payload, self._prepare(part.rows, payload, assign=part.kind == pb.Part.ASSIGN)
                )
            self._log(held.payload, part=held.part, essential=not held.changes)
        except REFUSALS as error:
            if isinstance(error, Busy) or self._replaying:
                raise
            # The refusal is logged in the part's place, so the shard never changes its answer.
            held = HeldPart(_without_rows(part, f"shard {self.catalog.shard}: {error}"))
            held.part.out_of_space = isinstance(error, OutOfSpace | MemoryError)
            self._log(part=held.part, essential=True)
        self.rounds.hold(held)

    def _on_withdraw(self, withdraw: pb.Withdraw, _: Payload) -> None:
        if self.rounds.check_withdraw(withdraw):
            self._log(withdraw=withdraw, essential=True)
            self.rounds.withdraw(withdraw.rank)

    # ---- Checkpoints

    def _on_pin(self, pin: pb.Pin, _: Payload) -> None:
        self.holds.pin(pin.lease, pin.seconds, self._now)

    def _on_begin_load(self, begin: pb.BeginLoad, _: Payload) -> None:
        if begin.load == self.load and not begin.check_only:
            return
        if begin.load <= self.load:
            raise JobConflict("another load has begun since this one")
        self.catalog.check_fit(begin.tables)
        if begin.check_only:
            return
        self._check_writable()
        if begin.HasField("member"):
            self.rounds.check_member(begin.member)
            if not self.rounds.job.loading:
                raise ValueError("a member may begin a load only after a LOAD round")
        else:
            self.rounds.check_replaceable(begin.job)
        tables = [self.catalog.to_load(info) for info in begin.tables]
        self._log(begin_load=begin)
        self._abandon_image()
        if not begin.HasField("member"):
            self.rounds.replace(begin.job)
        self.load = begin.load
        for table, info in zip(tables, begin.tables, strict=True):
            table.clear(info.steps, begin.load)
            self.catalog.put(table)
        self.holds.loader_seen(self._now)

    def _check_loader(self, load: int) -> None:
        if load != self.load:
            raise JobConflict("another load has begun since this one")
        self.holds.loader_seen(self._now)

    def _on_restore(self, restore: pb.Restore, payload: Payload) -> None:
        self._check_loader(restore.load)
        table, records = self.catalog.get(restore.table), decode_records(restore.records, payload)
        if not table.load or table.load != restore.load:
            raise JobConflict(f"{table.spec} is not being loaded")
        if self.image and self.image.backlog > _MAX_BACKLOG:
            raise Busy("a snapshot is waiting for the disk")
        table.check_restorable(records)
        self.catalog.make_room({table: [records["ids"]]}, counting="counts" in records)
        self._log(payload, restore=restore)
        table.restore(records)
        self.catalog.recount([table])

    def _on_end_load(self, end: pb.EndLoad, _: Payload) -> None:
        self._check_loader(end.load)
        self._log(end_load=end, essential=True)
        self.needs_load = False
        for table in self.catalog:
            table.load = 0 if table.load == end.load else table.load


def _without_rows(part: pb.Part, veto: str) -> pb.Part:
    bare = pb.Part()
    bare.CopyFrom(part)
    del bare.rows[:]
    bare.veto = veto[:_MAX_VETO]
    return bare
