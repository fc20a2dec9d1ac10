"""Runs the real shard core and client protocol in one thread, on a network and a clock that a seed controls."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from pserver.shard.core.dispatch import handle, replay
from pserver.shard.core.shard import ShardCore
from pserver.shard.storage.snapshot_base import track_disk_tables
from pserver.shard.tables.catalog import Catalog
from pserver_kernels.devices import get_backend
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import AccessDenied, OutOfSpace, ShardUnavailable
from pserver_trainer.protocol.session import Session
from pserver_trainer.protocol.shards import Answer, Shards, says_moved
from tests.direct import drop_tables, stored_rows

from .invariants import Invariant, Violation, require

HOP = 0.01
"""Seconds that a message usually takes."""
_MAX_MESSAGES = 6000


class Killed(BaseException):
    """A shard dies at this point."""


class Interrupt(BaseException):
    """Ctrl-C, in a script that catches it."""


class SimulatedShard:
    """A core whose journal and snapshots are lists."""

    def __init__(self, world, index, count, lineage):
        self.world, self.index, self.count, self.lineage = world, index, count, lineage
        self.snapshot, self.log, self.life, self.refusals_left = None, [], 0, 0
        self.core, self.is_behind_its_log = None, False
        self.start()

    def start(self):
        old, self.taking = self.core, None
        self.life += 1
        core = self.core = self._from_snapshot()
        self.moments = track_disk_tables(core.catalog)
        for change, payload in self.log:
            replay(core, pb.Request.FromString(change), payload, self.world.now)
        core.journal = self
        if old and self.world.tier:
            if not self.is_behind_its_log:
                old.catch_up()
                self._check_same(core, stored_rows(old), "a restart")
            drop_tables(old)
        self.is_behind_its_log = False

    def _check_same(self, core, expected, subject):
        found = stored_rows(core)
        require(found == expected, Invariant.DURABLE, f"{subject} gives {found}, not {expected}")

    def _from_snapshot(self):
        world = self.world
        core = ShardCore(Catalog(self.index, self.count, get_backend("cpu"), disk=world.tier), self.lineage)
        if self.snapshot:
            state, pieces, parts = self.snapshot
            core.thaw(pb.Snapshot.FromString(state), world.now)
            for piece in pieces:
                table = core.catalog.get(piece.table)
                for records in piece.batches:
                    table.forget(piece.content, records["ids"]) if piece.removed else table.restore(records)
            for part in parts:
                core.thaw_part(part.part, part.payload)
        return core

    def room(self):
        if self.refusals_left and self.world.now > self.freed_at:
            self.refusals_left = 0  # Writes that are only tried out never reach `append`.
        return 0 if self.refusals_left else 1 << 40

    def is_full(self):
        self.refusals_left = max(self.refusals_left - 1, 0)  # Someone is making room.
        return bool(self.refusals_left)

    def disk(self):
        return self.index

    def append(self, change, payload, *, essential):
        if not essential and (change.HasField("part") or change.HasField("write")):
            if self.world.fault("full disk"):
                self.refusals_left = self.world.random.randint(1, 2)
                self.freed_at = self.world.now + 100 * HOP
            if self.refusals_left:
                self.refusals_left -= 1
                raise OutOfSpace("its disk is full")
        self.log.append((change.SerializeToString(), payload.copy()))
        if self.world.fault("shard kill", change):
            self.is_behind_its_log = True
            raise Killed

    def catch_up(self, life):
        """What a real shard does once it has sent the answer to a write, unless a request or a kill comes first."""
        if life != self.life or not self.core.newest_logged:
            return
        if self.world.fault("kill before apply"):
            self.start()
        else:
            self.core.catch_up()

    def work_on_snapshot(self):
        if self.taking is None:
            if self.world.random.random() < 0.1:
                self.core.catch_up()
                moments, rows = (
                    track_disk_tables(self.core.catalog),
                    self.world.tier and stored_rows(self.core),
                )
                self.taking = self.core.freeze(self.moments), len(self.log), [], moments, rows
            return
        (state, parts, view, changes_only), covered, pieces, moments, rows = self.taking
        if piece := view.take():
            pieces.append(piece)
            return
        if not view.abandoned:
            kept = [each for each in self.snapshot[1] if each.table in changes_only] if self.snapshot else []
            pieces.sort(key=lambda each: not each.removed)
            self.snapshot, self.moments = (state.SerializeToString(), kept + pieces, parts), moments
            if kept:
                self.world.seen["snapshot of changes"] += 1
                self.world.seen["snapshot of removals"] += any(each.removed for each in pieces)
                self._check_same(alone := self._from_snapshot(), rows, "a snapshot of changes")
                drop_tables(alone)
            self.log = self.log[covered:]
            self.world.seen["snapshot mid-round" if parts else "snapshot"] += 1
        self.taking = None

    def stir_cache(self):
        """Other tables may take the cache's memory at any time. Without that, a table's only row would never leave."""
        for table in self.core.catalog:
            self.world.seen["cache miss"] += bool(table.disk.misses)
            self.world.seen["cache overflow"] += 0 < table.disk.cache.size < table.rows.stored
            if self.world.random.random() < 0.2:
                table.disk.cache.shrink(0)


class Process:
    """One life of a script. `script(session)` is a generator of protocol messages, and of seconds to sleep."""

    def __init__(self, world, script, options, *, restart):
        self.world, self.script, self.options, self.restart = world, script, options, restart
        self.alive, self.exchange, self.answers = True, {}, {}
        self.session = Session(world.dial(world.addresses), **options)
        self.run = script(self.session)

    def resume(self, value=None):
        if not self.alive:
            return
        try:
            messages = self.run.throw(value) if isinstance(value, BaseException) else self.run.send(value)
        except StopIteration:
            # A process may also die between its last message and its exit.
            self.end(killed=self.restart and self.world.fault("kill at exit"))
            return
        except ShardUnavailable:
            self.end(killed=True)  # It exits with an error, and its launcher starts another.
            return
        if isinstance(messages, float):
            self.exchange = {}
            self.world.later(messages, self.resume)
            return
        self.exchange, self.answers = dict(messages), {}
        request = next(iter(messages.values())).request
        killed = self.restart is not None and self.world.fault("rank kill", request)
        for shard, message in messages.items():
            if not killed or self.world.random.random() < 0.6:
                self.send(shard, message, lingering=killed)
        if killed:
            self.end(killed=True)
        elif self.restart is not None and self.world.fault("timeout", request):
            self.fail(ShardUnavailable("a shard has not answered"))
        elif self.session in self.world.careful and self.world.fault("interrupt", request):
            self.fail(Interrupt())
        elif self.session in self.world.careful and self.world.fault("denied", request):
            self.fail(AccessDenied("a shard has come back with another token"))

    def fail(self, error):
        for message in self.exchange.values():
            message.in_doubt = True
        self.exchange = {}
        self.world.later(HOP, self.resume, error)

    def send(self, shard, message, *, lingering=False):
        world, request = self.world, message.request
        target = world.by_address[message.route[shard]]
        packet = Packet(
            self, self.exchange, target, request.SerializeToString(), message.payload.copy(), target.life
        )
        world.later(world.delay(slow=0.3 if lingering else world.slow), world.deliver, packet)
        if world.fault("repeat", request):
            message.in_doubt = True
            stray = Packet(self, None, target, packet.request, packet.payload, packet.life)
            world.later(world.delay(slow=0.7), world.deliver, stray)

    def receive(self, packet, answer):
        if not self.alive or packet.exchange is not self.exchange:
            return
        shard = packet.shard.index
        if answer is None:
            self.exchange[shard].in_doubt = True
            self.send(shard, self.exchange[shard])
            return
        self.answers[shard] = answer
        if says_moved(answer.reply):
            for other in self.exchange.keys() - self.answers.keys():
                self.exchange.pop(other).in_doubt = True
        if len(self.answers) == len(self.exchange):
            self.resume(self.answers)

    def end(self, *, killed):
        self.alive = False
        self.run.close()
        if killed and self.restart:
            self.world.spawn(self.script, self.options, after=self.world.delay(slow=0.1))


@dataclass
class Packet:
    sender: Process
    exchange: dict | None
    shard: SimulatedShard
    request: bytes
    payload: object
    life: int = 0
    """Of the shard when this was sent: a restart ends every stream."""


def _label(request):
    name = request.WhichOneof("operation") or ("commit" if request.HasField("commit") else "look")
    if name == "move":
        return pb.Move.Stage.Name(request.move.stage).lower()
    return pb.Part.Kind.Name(request.part.kind).lower() if name == "part" else name


class World:
    def __init__(self, seed, shards=None, *, calm=False, tier=None):
        self.tier = tier
        """If there is one, every table is on this disk tier and has 16-bit values."""
        self.random = random.Random(seed)
        self.count = shards or self.random.choice([1, 2, 2, 2, 2, 3])
        self.now, self._events, self._order = 0.0, [], itertools.count()
        self.step_timeout = self.random.choice([1800.0, 1800.0, 60 * HOP])
        # Each schedule has its own mix, so that rare combinations come up.
        rates = {"rank kill": 0.1, "shard kill": 0.03, "lost": 0.03, "repeat": 0.1, "timeout": 0.03}
        rates |= {"full disk": 0.05, "kill at exit": 0.4, "kill before apply": 0.2}
        self._rates = {name: rate * self.random.choice([0, 0.3, 1, 1]) for name, rate in rates.items()}
        self._faults_left = Counter(dict.fromkeys(rates, 0 if calm else 6))
        self._weights = dict.fromkeys(["describe", "look", "create_table", "poll", "pull"], 0.15)
        self._weights |= dict.fromkeys(["retire", "withdraw", "begin_load", "end_load", "leave"], 2)
        self.careful = set()
        """The sessions whose scripts are ready for interrupts and for any error."""
        self.slow = 0.04
        """How many of the messages are late."""
        self.after_request = lambda shard: None
        """Sees a shard after each request that has reached it. One request ends at most one round."""
        self.seen, self.processes = Counter(), []
        self.by_address = {}
        self.addresses = self.add_cluster(self.count)
        self.shards = list(self.by_address.values())

    def add_cluster(self, count):
        """Start empty shards, and give their addresses."""
        first = len(self.by_address)
        for index in range(count):
            self.by_address[f"sim:{first + index}"] = SimulatedShard(self, index, count, first + index + 1)
        return list(self.by_address)[first:]

    def dial(self, addresses):
        return Shards(addresses, lambda: self.now, 1.0, self.step_timeout)

    def storage(self, dtype="bfloat16"):
        """Further arguments for a table's spec."""
        return {"tier": "disk", "storage_dtype": dtype} if self.tier else {}

    def hunt_pushes(self):
        """Kill ranks in the middle of their rounds, and let messages overtake each other more."""
        self._rates["rank kill"], self._faults_left["rank kill"], self.slow = 0.1, 12, 0.15
        self._weights |= {"push": 5, "poll": 2, "join": 0.3}

    def hunt_callers(self):
        """Kill no caller, but fail their calls often, several times in a row."""
        for name, rate in {"timeout": 0.15, "interrupt": 0.1, "denied": 0.05, "full disk": 0.1}.items():
            self._rates[name] = rate
            self._faults_left[name] = 10
        self._faults_left["rank kill"] = self._faults_left["kill at exit"] = 0

    def hunt_readers(self):
        """Disturb the requests of views most. Some schedules kill few shards, so that cursors last."""
        self._faults_left["shard kill"] = self.random.choice([0, 0, 1, 2, 6])
        self._weights |= {"freeze": 3, "read_view": 2, "push": 0.3}

    def hunt_moves(self):
        """Disturb the stages of a move most, and spare the first look, so that the faults last until the pause."""
        self._weights |= dict.fromkeys(["paused", "left", "arrived", "stayed"], 3)
        self._weights |= dict.fromkeys(["none", "begin_load", "freeze", "read_view", "close_view"], 0.15)
        self._weights |= dict.fromkeys(["push", "write", "carry_tables", "join"], 0.4)
        self._faults_left["repeat"] *= 4

    def lose_answers_to_writes(self):
        """Lose those of the next two writes. Their writers are slow to notice."""
        self._rates["unanswered"], self._faults_left["unanswered"] = 1.0, 2

    def fault(self, name, request=None):
        label = request and _label(request)
        if (
            not self._faults_left[name]
            or self.random.random() >= self._weights.get(label, 1) * self._rates[name]
        ):
            return False
        self._faults_left[name] -= 1
        self.seen.update({name, f"{name} at {label}"} if label else {name})
        return True

    def delay(self, slow=0.0):
        return HOP * self.random.expovariate(1) * (20 if self.random.random() < slow else 1)

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def spawn(self, script, options, *, restart=True, after=0.0):
        """`restart=False`: a killed process stays dead. `restart=None`: it is never killed or timed out."""
        process = Process(self, script, options, restart=restart)
        self.processes.append(process)
        self.later(after, process.resume)

    def deliver(self, packet):
        shard, answer = packet.shard, None
        wait = self.delay(slow=self.slow)
        request = pb.Request.FromString(packet.request)
        if packet.life == shard.life and not self.fault("lost"):
            try:
                self.seen["request before apply"] += bool(shard.core.newest_logged)
                answer = Answer(*handle(shard.core, request, packet.payload, self.now))
                self._check_commit(shard, request)
                if shard.core.newest_logged:
                    self.later(self.delay(slow=0.5), shard.catch_up, shard.life)
                shard.work_on_snapshot()
                if self.tier:
                    shard.stir_cache()
                if self.fault("shard kill", request):
                    raise Killed
            except Killed:
                shard.start()
                answer = answer if self.random.random() < 0.5 else None
            self.after_request(shard)
            # A real shard holds these replies for a while.
            if answer and answer.reply.failure.code == pb.Failure.BUSY:
                wait += 0.5 if shard.core.leases.loader_is_alive(self.now) else 10 * HOP
            elif answer and request.HasField("poll"):
                wait += HOP
            elif request.HasField("write") and self.fault("unanswered", request):
                answer, wait = None, wait + 10 * HOP
        self.later(wait, packet.sender.receive, packet, None if self.fault("lost") else answer)

    def _check_commit(self, shard, request):
        job, commit = shard.core.rounds.job, request.commit
        if request.HasField("commit") and commit.run == job.run and not shard.core.move.is_closed:
            require(job.round > commit.round, Invariant.FINAL, f"shard {shard.index} cannot apply {commit}")

    def run(self):
        for _ in range(2 * _MAX_MESSAGES):
            if not self._events:
                return
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        raise Violation(Invariant.PROGRESS, f"the processes are still going after {_MAX_MESSAGES} messages")

    def alone(self, script, **options):
        """Run a script to its end without faults."""
        faults, self._faults_left = self._faults_left, Counter()
        self.spawn(script, options, restart=None)
        self.run()
        self._faults_left = faults
