"""A world whose shards each have two copies, and the faults that befall those."""

import heapq
import itertools
from collections import Counter

from pserver.shard.standby.entries import entry_in, ids_of
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.protocol.shards import Answer
from tests.direct import contents

from .copies import FAILOVER_AFTER, SimulatedCopy
from .invariants import Invariant, Violation, require
from .simulator import HOP, World
from .tasks import once

_LONGEST_RUN_SECONDS = 200
_LONGEST_MENDING_SECONDS = 30


class Arbiter:
    def __init__(self, name):
        self.name, self.version, self.text = name, 0, ""
        self.calls = 0
        """Those that are on their way."""

    def read(self):
        return str(self.version), self.text

    def swap(self, version, text):
        if is_present := version == str(self.version):
            self.version, self.text = self.version + 1, text
        return is_present


class SimulatedPair:
    """A shard's two copies, and what its clients have been told."""

    def __init__(self, world, index):
        self.world, self.index, self.life = world, index, 0
        first, second = f"{index}a:1", f"{index}b:1"
        self.copies = [SimulatedCopy(world, self, first, ""), SimulatedCopy(world, self, second, first)]
        self.told_number, self.told_epochs = 0, {}

    @property
    def primary(self):
        return next(each for each in self.copies if each.copy and each.core.pair.serves)

    @property
    def core(self):
        return self.primary.core

    def note_reply(self, primary):
        """Returns a check to make if the reply that a copy has just made does go out."""
        pair = primary.core.pair
        copy, pairing, number = pair.copy, pair.pairing, pair.number
        told_number, told_epochs = self.told_number, dict(self.told_epochs)

        def check():
            is_newest = all(pairing.epoch > told or other == copy for other, told in told_epochs.items())
            require(
                is_newest, Invariant.ONE_PRIMARY, f"a reply of epoch {pairing.epoch} follows {told_epochs}"
            )
            if self.world.disks != "cached":
                require(number >= told_number, Invariant.DURABLE, f"record {told_number} is lost")
                if pair.pairing is pairing:
                    self._check_standby(primary, number)
            self.told_number = max(self.told_number, number)
            self.told_epochs[copy] = max(self.told_epochs.get(copy, 0), pairing.epoch)

        return check

    def _check_standby(self, primary, number):
        other = primary.other
        if not other.core or other.core.pair.copy != primary.core.pair.pairing.standby:
            return
        record = primary.store.by_number.get(number)
        has_it = other.core.pair.number >= number and other.store.by_number.get(number, record) == record
        require(has_it or not record, Invariant.DURABLE, f"the standby lacks record {number}")

    @property
    def is_in_step(self):
        """As things are, and not only as the copies last heard."""
        if not all(each.copy and each.copy.standings.own().in_step for each in self.copies):
            return False
        pairings = [each.core.pair.pairing for each in self.copies]
        if self.world.arbiter.name:
            pairings.append(entry_in(self.world.arbiter.text, self.index))
        return len(set(map(ids_of, pairings))) == 1 and not self.world.arbiter.calls

    @property
    def may_fail(self):
        """Without an arbiter, only the other copy's greeting keeps one that starts empty from being a new shard."""
        return self.world.arbiter.name or all(each.copy for each in self.copies)

    def lose(self, victim):
        """Kill a copy and delete its data. Without an arbiter, an operator then promotes the other."""
        heir = victim.other
        self.world.seen.update(["primary lost" if victim.core.pair.serves else "standby lost", "shard kill"])
        victim.crash(wipe=True)
        if not self.world.arbiter.name:
            self.world.later(2 * FAILOVER_AFTER, self._promote, heir)

    def _promote(self, heir):
        def on_answer(answer):
            if isinstance(answer, Exception) or answer[0].standing.pairing.epoch == epoch:
                self.world.later(FAILOVER_AFTER, self._promote, heir)

        if heir.copy and heir.core.pair.pairing.standby and not self.is_in_step:
            epoch = heir.core.pair.pairing.epoch
            heir.receive(pb.Request(promote=pb.Promote()), EMPTY, once(on_answer))

    def start(self):
        """Where a scenario restarts a shard, a pair compares its copies and loses its primary."""
        self.world.mend()
        for each in self.copies:
            each.core.catch_up()
        first, second = (contents(each.core) for each in self.copies)
        for info, *_ in (first, second):
            for table in info.tables:
                table.ClearField("disk")
        require(first == second, Invariant.DURABLE, f"the copies differ: {first} and {second}")
        self.lose(self.primary)
        self.world.mend()


class PairedWorld(World):
    """Its `disks` are "none", "synced" as under --fsync, or "cached", where a power cut may lose anything."""

    def __init__(self, seed, tier=None, disks=None):
        super().__init__(seed, tier=tier)
        self.count = self.random.choice([1, 1, 2])
        self.disks = disks or self.random.choice(["none", "synced", "synced"])
        self.arbiter = Arbiter("key" if disks or self.random.random() < 0.8 else "")
        self.cut_until, self._chosen = Counter(), Counter()
        self._think = self.random.choice([HOP, 5 * HOP, 10 * HOP])
        rates = {
            "upset": 0.1,
            "call lost": 0.01,
            "call repeated": 0.05,
            "swap late": 0.1,
            "kill at swap": 0.2,
        }
        rates |= {"kill at pairing": 0.15, "kill at record": 0.01, "standby's disk full": 0.01}
        rates |= {"power cut with the standby ahead": 0.1, "flush fails": 0.1}
        self._rates |= {name: rate * self.random.choice([0, 1, 1]) for name, rate in rates.items()}
        self._rates["upset"] = rates["upset"]
        self.shards = [SimulatedPair(self, index) for index in range(self.count)]
        self.by_address = {f"sim:{pair.index}": pair for pair in self.shards}
        self.addresses = list(self.by_address)
        self.mend()
        self._faults_left.update(dict.fromkeys(rates, 3) | {"upset": 8, "call lost": 20, "call repeated": 50})

    def _copy_at(self, address):
        return next(each for pair in self.shards for each in pair.copies if each.address == address)

    def _is_cut(self, source, target):
        return self.now < self.cut_until[source, target]

    def call(self, source, target, request, resume):
        """One copy's request to the other."""
        copy, data = self._copy_at(target), request.SerializeToString()
        life = copy.tasks

        def respond(answer):
            if not self._is_cut(("replies", target), source):
                self.later(self.delay(slow=0.005), resume, answer)

        def arrive(respond):
            if copy.tasks is life:
                copy.receive(pb.Request.FromString(data), EMPTY, respond)
            else:
                respond(ShardUnavailable("connection reset"))

        if self.fault("call lost"):
            self.later(self.delay(), resume, ShardUnavailable("connection reset"))
        if not self._is_cut(source, target):
            self.later(self.delay(slow=0.005), arrive, respond)
        if self.fault("call repeated"):
            self.later(self.delay(slow=1), arrive, lambda _: None)

    def call_arbiter(self, source, action, resume):
        def arrive():
            self.arbiter.calls -= 1
            self.later(self.delay(), resume, action())

        if not self._is_cut(source, "arbiter"):
            self.arbiter.calls += 1
            self.later(3 * FAILOVER_AFTER if self.fault("swap late") else self.delay(slow=0.02), arrive)

    def deliver(self, packet):
        """A client's request. As a real one does, the client turns to the other copy when this one fails it."""
        pair, choice = packet.shard, (packet.sender, packet.shard)
        which = self._chosen[choice]

        @once
        def respond(answer):
            wait = self.random.expovariate(1 / self._think)
            if isinstance(answer, Exception):
                self._chosen[choice], answer = 1 - which, None
            elif answer[0].failure.code == pb.Failure.BUSY:
                wait += 10 * HOP
            self.later(wait, packet.sender.receive, packet, answer and Answer(*answer))

        self.later(4 * FAILOVER_AFTER, respond, ShardUnavailable("no answer"))
        if packet.life != pair.life or self.fault("lost"):
            respond(ShardUnavailable("connection reset"))
        else:
            pair.copies[which].receive(pb.Request.FromString(packet.request), packet.payload, respond)
        if (pair.is_in_step or (self.arbiter.name and self.random.random() < 0.2)) and self.fault("upset"):
            self.later(self.delay(slow=0.1), self._upset, pair)

    def _upset(self, pair):
        if not pair.may_fail:
            return
        victim, other = self.random.sample(pair.copies, 2)
        end = self.now + self.random.choice([0.5, 2, 4, 8]) * FAILOVER_AFTER
        cuts = {
            "calls cut": [(victim.address, other.address)],
            "replies cut": [(("replies", victim.address), other.address)],
            "copies cut": list(itertools.permutations([victim.address, other.address])),
        }
        cuts["cut off"] = [*cuts["copies cut"], (victim.address, "arbiter")]
        kind = self.random.choice([*cuts, "pause", "loss", "loss", "restart", "power cut", "blackout"])
        if kind in cuts:
            for cut in cuts[kind]:
                self.cut_until[cut] = end
        elif kind == "pause":
            victim.tasks.paused_until = end
        elif kind == "loss" or self.disks == "none":
            is_calm = self.now > max(
                [0, *self.cut_until.values(), *(c.tasks.paused_until for c in pair.copies)]
            )
            if pair.is_in_step and is_calm:
                pair.lose(victim)
            return
        else:
            for each in pair.copies if kind == "blackout" else [victim]:
                each.crash(power_cut=kind != "restart")
        self.seen.update([kind, "shard kill"])

    def _run_until(self, is_done, seconds, complaint):
        end = self.now + seconds
        while not is_done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if self.now > end:
                copies = [each for pair in self.shards for each in pair.copies if each.copy]
                standings = [each.copy.standings.own() for each in copies]
                raise Violation(Invariant.PROGRESS, f"{complaint}: {standings}, {self.arbiter.text}")

    def run(self):
        self._run_until(
            lambda: not any(each.alive for each in self.processes),
            _LONGEST_RUN_SECONDS,
            "the clients are stuck",
        )
        self._run_until(
            lambda: all(event[2] != self.deliver for event in self._events), _LONGEST_RUN_SECONDS, ""
        )
        self.mend()

    def mend(self):
        """Without further faults, every pair gets in step by itself."""
        faults, self._faults_left = self._faults_left, Counter()
        calm = max([self.now, *self.cut_until.values()])
        calm = max([calm, *(each.tasks.paused_until for pair in self.shards for each in pair.copies)])
        due, quiet = [calm], [0]

        def is_done():
            if self.now >= due[0]:
                due[0] = self.now + 5 * HOP
                is_level = all(
                    len({each.core and each.core.pair.number for each in p.copies}) == 1 for p in self.shards
                )
                quiet[0] = quiet[0] + 1 if is_level and all(pair.is_in_step for pair in self.shards) else 0
            return quiet[0] > 2

        self._run_until(is_done, _LONGEST_MENDING_SECONDS, "a pair does not get in step")
        self._faults_left = faults

    def close(self):
        for process in self.processes:
            process.run.close()
        for pair in self.shards:
            for each in pair.copies:
                each.stop()
