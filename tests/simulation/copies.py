"""One copy of a shard in the simulator: the real `Copy`, with a host whose disk, network and arbiter are lists."""

import itertools
from dataclasses import dataclass, field

from pserver.shard.core.dispatch import handle, replay
from pserver.shard.core.operations import operation_of
from pserver.shard.core.shard import ShardCore, new_lineage
from pserver.shard.standby.copy import Copy
from pserver.shard.standby.host import Settings
from pserver.shard.tables.catalog import Catalog
from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.devices import get_backend
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import NotPrimary, OutOfSpace, PServerError, ShardUnavailable
from tests.direct import drop_tables

from .invariants import Invariant, require
from .simulator import HOP, Killed
from .tasks import Signal, Tasks, until

FAILOVER_AFTER = 0.5
START_SECONDS = 0.4


@dataclass
class Disk:
    lineage: int = field(default_factory=new_lineage)
    snapshot: tuple | None = None
    log: list = field(default_factory=list)
    synced: int = 0
    joining: str | None = None
    by_number: dict = field(default_factory=dict)
    """Every record that has been written, so that the copies can be compared."""


class SimulatedCopy:
    """It is the `Host` of its `Copy`, and the `Journal` of its core."""

    def __init__(self, world, pair, address, standby_of):
        self.world, self.pair, self.address, self.standby_of = world, pair, address, standby_of
        self.store, self.tasks, self.core, self.copy = Disk(), None, None, None
        self.callers, self.early_greeting, self.shown = [], None, None
        self._parts_to_take = 0
        self.start()

    @property
    def other(self):
        return next(each for each in self.pair.copies if each is not self)

    # Its life.

    def start(self):
        self.tasks = Tasks(self.world, self.crash)
        self.tasks.start(self._start())

    async def _start(self):
        is_empty = self.world.disks == "none" or not (self.store.log or self.store.snapshot)
        await self.sleep(START_SECONDS if is_empty else self.world.random.uniform(0, START_SECONDS))
        if self.store.joining is not None or self.world.disks == "none":
            self.store = Disk(joining=self.store.joining)
        self.core = self._recover()
        standby_of = self.standby_of or self.store.joining or self._flag_for_an_empty_start()
        copy = Copy(
            self.core, self, Settings(self.address, standby_of, self.world.arbiter.name, FAILOVER_AFTER)
        )
        if self.early_greeting:
            await copy.greeter.hear(self.early_greeting)
        self.copy = copy
        for task in copy.tasks():
            self.tasks.start(task)

    def _flag_for_an_empty_start(self):
        """With no arbiter, a copy that has lost its data needs --standby-of. A greeting in time does as well."""
        other = self.other
        has_lost_data = self.core.pair.is_new and other.core and other.core.pair.has_data
        return other.address if has_lost_data and not (self.world.arbiter.name or self.early_greeting) else ""

    def _recover(self):
        world, store = self.world, self.store
        core = ShardCore(
            Catalog(self.pair.index, world.count, get_backend("cpu"), disk=world.tier), store.lineage
        )
        if store.snapshot:
            state, pieces, parts = store.snapshot
            core.thaw(pb.Snapshot.FromString(state), world.now)
            for piece in pieces:
                for records in piece.batches:
                    core.catalog.get(piece.table).restore(records)
            for part in parts:
                core.thaw_part(part.part, part.payload)
        for record, payload in store.log:
            replay(core, pb.Request.FromString(record), payload, world.now)
        if world.disks == "synced":
            store.synced = len(store.log)
        core.journal = self if world.disks != "none" and store.joining is None else None
        return core

    def crash(self, power_cut=False, wipe=False):
        """It starts again after a while."""
        if not self.tasks.alive:
            return
        self.stop()
        if power_cut and (unsynced := len(self.store.log) - self.store.synced):
            del self.store.log[-self.world.random.randint(1, unsynced) :]
            self.world.seen["records lost"] += 1
        if wipe:
            self.store = Disk()
        self.world.later(self.world.random.choice([0, 0, 1, 2]) * self.world.random.random(), self.start)

    def stop(self):
        self.tasks.end()
        self.pair.life += 1
        for fail in self.callers:
            self.world.later(self.world.delay(), fail, ShardUnavailable("connection reset"))
        if self.core:
            drop_tables(self.core)
        self.core, self.copy, self.callers, self.early_greeting = None, None, [], None

    # As a server.

    def receive(self, request, payload, respond):
        """`respond` gets a reply with its payload, or an error."""
        if not self.copy:
            if self.tasks.alive and request.greet.HasField("standing"):
                self.early_greeting = request.greet.standing
            respond(ShardUnavailable("connection refused"))
            return
        self.callers.append(respond)
        self.tasks.start(self._serve(request, payload, respond))

    async def _serve(self, request, payload, respond):
        try:
            if operation_of(request).between_copies:
                answer = await self.copy.answer(request, aligned_bytes)
            else:
                answer = await self._serve_client(request, payload)
        except NotPrimary as error:
            answer = ShardUnavailable(str(error))
        self.callers.remove(respond)
        respond(answer)

    async def _serve_client(self, request, payload):
        self.copy.admit()
        identity = self.core.pair.copy
        reply, result = handle(self.core, request, payload, self.world.now)
        self.copy.leader.has_work.notify()
        check = self.pair.note_reply(self)
        await self.copy.confirm(identity, reply)
        check()
        return reply, result

    # As a journal.

    def room(self):
        return 1 << 40

    def is_full(self):
        return False

    def disk(self):
        return hash(self.address) % 2**32

    def append(self, record, payload, *, essential):
        other = self.other
        has_primary = other.copy and other.core.pair.serves
        is_ahead = has_primary and self.world.disks == "synced" and other.store.synced < len(other.store.log)
        if is_ahead and self.world.fault("power cut with the standby ahead"):
            self.world.seen["shard kill"] += 1
            self.world.cut_until[self.address, other.address] = self.world.now + FAILOVER_AFTER
            self.world.later(0, other.crash, True)
        is_following = has_primary and not self.core.pair.serves
        if is_following and not essential and self.world.fault("standby's disk full"):
            raise OutOfSpace("its disk is full")
        store = self.store
        store.log.append((record.SerializeToString(), payload.copy()))
        store.by_number[self.core.pair.number + 1] = record.SerializeToString(), payload.tobytes()
        if self.world.disks == "synced" and (self.core.pair.is_alone or record.HasField("pairing")):
            store.synced = len(store.log)
        point = "kill at pairing" if record.HasField("pairing") else "kill at record"
        if self.pair.may_fail and self.world.fault(point):
            self.world.seen["shard kill"] += 1
            raise Killed

    # As a host.

    def now(self):
        return self.world.now

    def new_id(self):
        return new_lineage()

    def new_signal(self):
        return Signal()

    async def sleep(self, seconds):
        await until(lambda resume: self.world.later(seconds, resume))

    async def alone(self, work, *, slow=False):
        if slow or self.world.random.random() < 0.2:
            await self.sleep(self.world.delay(slow=0.02))
        self.core.catch_up()
        return work()

    def is_slow(self, record, payload):
        return False

    async def ask(self, line, address, request, patience):
        def arrange(resume):
            self.world.call(self.address, address, request, resume)
            self.world.later(patience, resume, ShardUnavailable("no answer"))

        reply, payload = await until(arrange)
        self.world.seen["pass of changes"] += any(each.changes_only for each in reply.view.tables.values())
        self.world.seen["pass with removals"] += reply.piece.removed
        self.world.seen["pass mid-round"] += request.HasField("enlist") and len(reply.batch.records) > 0
        if request.HasField("enlist"):
            self._parts_to_take = len(reply.batch.records)
        self.world.seen["pass that holds writers"] += request.enlist.holds_writers
        return reply, payload

    async def read_arbiter(self):
        return await self._use_arbiter(self.world.arbiter.read)

    async def swap_arbiter(self, version, text):
        swapped = await self._use_arbiter(lambda: self.world.arbiter.swap(version, text))
        if self.world.disks != "none" and self.world.fault("kill at swap"):
            self.world.seen["shard kill"] += 1
            self.world.later(0, lambda: self.crash(power_cut=True))
            if self.world.random.random() < 0.5:
                # The other copy then acts on the swap without learning what this one has forgotten.
                for cut in itertools.permutations(each.address for each in self.pair.copies):
                    self.world.cut_until[cut] = self.world.now + 6 * FAILOVER_AFTER
            await self.sleep(HOP)
        return swapped

    async def _use_arbiter(self, action):
        def arrange(resume):
            self.world.call_arbiter(self.address, action, resume)
            self.world.later(FAILOVER_AFTER, resume, PServerError("the arbiter does not answer"))

        return await until(arrange)

    async def sync(self):
        if self.world.disks == "synced":
            await self.flush()

    async def flush(self):
        if self.world.disks == "cached" and self.world.fault("flush fails"):
            self.world.later(2 * FAILOVER_AFTER, self.crash)  # An operator restarts it, as its problem says.
            raise OSError("input/output error")
        store, count = self.store, len(self.store.log)
        if count > store.synced:
            await self.sleep(self.world.delay(slow=0.1))
            store.synced = max(store.synced, count)

    async def discard_data(self, primary):
        if self.world.disks != "none":
            self.store, self.core.journal = Disk(joining=primary), None
        await self.sleep(self.world.delay())

    async def keep_data(self):
        require(
            len(self.core.rounds.parts) == self._parts_to_take, Invariant.DURABLE, "a pass has lost parts"
        )
        if self.world.disks != "none":
            state, parts, view, _ = self.core.freeze()
            self.store.lineage = self.core.lineage
            self.store.snapshot = state.SerializeToString(), list(iter(view.take, None)), parts
            self.core.abandon_frozen_view()
            self.core.journal = self
            self.tasks.start(self._finish_snapshot(self.store))

    async def _finish_snapshot(self, store):
        await self.sleep(self.world.delay(slow=0.5))
        store.joining = None

    @property
    def is_durable(self):
        return self.store.joining is None

    async def report(self, standing):
        if (shown := (standing.role, standing.pairing.epoch)) != self.shown:
            self.shown = shown
            self.pair.life += standing.role == pb.Standing.PRIMARY
            if standing.role == pb.Standing.PRIMARY:
                self.world.seen["went alone"] += standing.pairing.epoch > 0
