"""A cluster that moves once or twice, to any number of shards, while it is trained and read."""

import contextlib
from unittest import mock

import numpy as np

import pserver
from pserver.shard.core import move_stage
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_trainer.batches.bare_ids import cut_delete
from pserver_trainer.batches.pulls import pull
from pserver_trainer.batches.pushes import cut_gradients
from pserver_trainer.batches.routing import Router
from pserver_trainer.move import attempt
from pserver_trainer.move.mover import Mover
from pserver_trainer.move.progress import Progress
from pserver_trainer.protocol.shards import following, on_newest, unshared
from pserver_trainer.protocol.tables import drop_table, open_table
from pserver_trainer.tally import Tally
from tests.direct import drop_tables, stored_rows

from .invariants import Invariant, require
from .ledger import FLOAT, WAITS, again, end_with
from .scenarios import seat
from .simulator import HOP, World

STEPS, IDS = 14, 6
ALL = np.arange(IDS)
PAUSE_SECONDS = 0.8


class Watcher(Progress):
    def __init__(self, journey, leg):
        self.journey, self.leg = journey, leg

    def begin_pass(self, view):
        self.journey.events.add((self.leg, "pass"))

    def pausing(self):
        self.journey.events.add((self.leg, "pause"))
        if self.journey.world.random.random() < 0.4:
            self.journey.world.lose_answers_to_writes()

    def starting_again(self, reason):
        self.journey.world.seen["setback"] += 1


class Journey:
    """The clusters that the tables go through, and the movers that take them there."""

    def __init__(self, world):
        self.world, pick = world, world.random.choice
        self.clusters = [
            world.addresses,
            *(world.add_cluster(pick([1, 2, 3])) for _ in range(pick([1, 1, 2]))),
        ]
        self.begun, self.stalls, self.dawdles = 0, pick([0, 0, 1, 2]), pick([0, 0, 1])
        self.events = set()
        world.hunt_moves()
        world.after_request = self._note
        self._start(0, after=world.random.uniform(0, 20 * HOP))
        if world.random.random() < 0.15:
            world.seen["two movers"] += 1
            world.spawn(lambda _: self._move(0), {"mode": "read"}, after=world.random.uniform(0, 100 * HOP))

    def _start(self, leg, after=0.0):
        if leg == self.begun and leg + 1 < len(self.clusters):
            self.begun += 1
            self.world.spawn(lambda _: self._move(leg), {"mode": "read"}, after=after)

    def _move(self, leg):
        """An operator runs the command until it succeeds."""
        world = self.world
        while True:
            old, new = map(world.dial, self.clusters[leg : leg + 2])
            old.step_timeout = new.step_timeout = 1800.0
            try:
                yield from self._stalling(Mover(old, new, Watcher(self, leg)).run(), old)
                break
            except pserver.PServerError as error:
                # Two movers may set each other back until one has used up its attempts.
                is_worn_out = world.seen["two movers"] and "the move was given up" in str(error)
                if not (isinstance(error, pserver.JobConflict) or is_worn_out):
                    raise
                world.seen["mover overtaken"] += 1
                yield world.random.uniform(1, 4)
        self._start(leg + 1)

    def _stalling(self, operation, old):
        """The mover may be slow to pause, or stand still in the pause for longer than shard 0 waits for it."""
        messages, carries = next(operation), []
        with contextlib.closing(operation), contextlib.suppress(StopIteration):
            while True:
                request = next(iter(messages.values())).request
                is_in_pause = old.despite_move
                if self.stalls and is_in_pause and self.world.random.random() < 0.1:
                    self.stalls -= 1
                    self.world.seen["mover stalls"] += 1
                    yield 2 * PAUSE_SECONDS
                elif request.move.stage == pb.Move.PAUSED and 0 in messages and self.dawdles:
                    self.dawdles -= 1
                    yield 80 * HOP
                try:
                    if request.carry.HasField("rows"):
                        carries.append(messages)
                    elif request.carry.HasField("state") and carries and self.world.random.random() < 0.7:
                        self.world.seen["very late carry"] += 1
                        yield self.world.random.choice(carries)
                    answers = yield messages
                except pserver.PServerError as error:
                    messages = operation.throw(error)
                else:
                    messages = operation.send(answers)

    def pace(self, step):
        """Hold a trainer back at some steps, so that its next ones meet each move's first pass and its pause."""
        leg, event = {1: (0, "pass"), 4: (0, "pause"), 8: (1, "pass"), 11: (1, "pause")}.get(step, (2, ""))
        while leg < len(self.clusters) - 1 and (leg, event) not in self.events:
            yield 3 * HOP

    def _note(self, shard):
        seen, move, rounds = self.world.seen, shard.core.move.record, shard.core.rounds
        seen["torn write"] |= bool(move.torn)
        seen["given up"] |= move.stage == pb.Move.STAYED
        seen["left mid-round"] |= move.stage == pb.Move.LEFT and bool(rounds.parts)
        seen["leaving part carried"] |= move.stage == pb.Move.ARRIVING and any(
            each.part.kind == pb.Part.LEAVE for each in rounds.parts.values()
        )

    def last_cores(self):
        """Restarted, once exactly that cluster is known to serve."""
        for addresses in self.clusters:
            for shard in map(self.world.by_address.get, addresses):
                wanted = pb.Move.ARRIVED if addresses is self.clusters[-1] else pb.Move.LEFT
                require(shard.core.move.record.stage == wanted, Invariant.PROGRESS, shard.core.move.record)
                shard.start()
                require(shard.core.move.record.stage == wanted, Invariant.DURABLE, shard.core.move.record)
        return [self.world.by_address[address].core for address in self.clusters[-1]]


def contents_of(cores):
    """The rows, ages, optimizer state and waiting counts of all tables, and the counts of their steps."""
    rows = {key: row for core in cores for key, row in stored_rows(core).items()}
    return rows, {(table.spec.name, table.steps) for core in cores for table in core.catalog}


def call(session, start):
    """As a client makes a call that writes. One that is left open is finished. Returns whether it surely counts."""
    try:
        yield from following(session, start)
    except pserver.OutcomeUnknown:
        while (session.member or session.writer).pending or (session.member and session.member.postponed):
            with contextlib.suppress(pserver.OutOfSpace, *WAITS):
                yield from following(session, session.settle)
        return False
    except (*WAITS, pserver.OutOfSpace):
        return False
    return True


class Model:
    """Tables with every kind of state, and batches that depend on the rank and the step alone.

    Every push also adds 1 to its own column in each row of `marks`, which so shows exactly what has been applied.
    """

    def __init__(self, world):
        pick, storage, init = world.random.choice, world.storage(), pserver.Normal(std=1, seed=1)
        lifetime = {"admit_after": pick([1, 2]), "expire_after": pick([None, 3])}
        sections = pick([None, (IDS, *[0] * (world.count - 1))])
        specs = [
            TableSpec(
                "marks", IDS, 3 * STEPS, FLOAT, pserver.SGD(lr=1), pserver.Zeros(), sections, "sum", **storage
            ),
            TableSpec("dense", IDS, 1, FLOAT, pserver.Adam(), init, placement="hash", **storage),
            TableSpec("sparse", None, 1, FLOAT, pserver.Adagrad(), init, **lifetime, **storage),
        ]
        self.world, self.acknowledged = world, set()
        self.pace = lambda step: ()
        self.routers = [Router(spec, world.count, pb.FLOAT64) for spec in specs]

    def create(self, session):
        yield from session.open()
        for router in self.routers:
            yield from open_table(session.shards, router.spec.name, router.spec, may_create=True)

    def _batch(self, session, me, step):
        shards, rng = session.shards, np.random.default_rng([me, step])
        mark = np.zeros((IDS, 3 * STEPS))
        mark[:, 3 * step + me] = -1
        gradients = [(ALL, mark), *((rng.integers(0, n, 3), rng.standard_normal((3, 1))) for n in (IDS, 12))]
        listed = [
            (router.on(shards), each, 1.0) for router, each in zip(self.routers, gradients, strict=True)
        ]
        if me and not session.member:
            del listed[me]  # Then the old shards may be ahead of each other in different tables.
        return session.write(cut_gradients(listed, None, shards.count, unshared))

    def _delete(self, session, step):
        # A restarted rank knows a delete by its ids, so the last one tells the steps apart.
        ids = [step % 12, 5 * step % 12, 100 + step]
        return session.write(cut_delete(self.routers[2].on(session.shards), ids, unshared), assign=True)

    def train(self, session, me, steps):
        yield from again(lambda: following(session, session.open))
        deleted_at = None
        while (step := session.step) < steps:
            yield from self.pace(step)
            if step % 4 == 3 and deleted_at != step:
                before = session.member and session.member.round
                is_done = yield from call(session, lambda: self._delete(session, step))
                is_past = (
                    session.member and session.member.round > before and not session.member._lacked_space
                )
                deleted_at = step if is_done or is_past else None
            elif (yield from call(session, lambda: self._batch(session, me, step))):
                self.acknowledged.add(3 * step + me)
                self.world.seen["push after a move"] += bool(session.shards.despite_move)
        yield from end_with(following(session, session.leave))

    def read(self, session, *, whole):
        yield from again(lambda: on_newest(session.shards, lambda shards: shards.open(bind=False)))
        for turn in range(STEPS):
            yield from self.pace(turn)
            yield self.world.random.uniform(0, 10 * HOP)
            acknowledged = sorted(self.acknowledged)
            (rows,) = yield from again(lambda: on_newest(session.shards, self._pull_marks))
            require((rows[:, acknowledged] >= 1).all(), Invariant.FRESH, f"a read misses a push: {rows}")
            require(not whole or (rows == rows[0]).all(), Invariant.WHOLE, f"a read shows a mixture: {rows}")

    def _pull_marks(self, shards):
        return pull(shards, [(self.routers[0].on(shards), ALL)], unshared, Tally())

    def undisturbed(self, scripts):
        """What the same scripts leave on shards that never fail and never move."""
        calm, acknowledged = (
            World(0, self.world.count, calm=True, tier=self.world.tier),
            set(self.acknowledged),
        )
        calm.step_timeout, self.pace = 1800.0, lambda step: ()
        calm.alone(self.create, mode="async")
        for script, options in scripts:
            calm.spawn(script, options, restart=None)
        calm.run()
        self.acknowledged = acknowledged
        found = contents_of([shard.core for shard in calm.shards])
        for shard in calm.shards:
            drop_tables(shard.core)
        return found


def _run(world, model, scripts, *, restart, whole):
    """Returns the shards that the tables end on."""
    world.alone(model.create, mode="async")
    with (
        mock.patch.object(move_stage, "PAUSE_SECONDS", PAUSE_SECONDS),
        mock.patch.object(attempt, "_ALIVE_SECONDS", 0.1),
        mock.patch.object(attempt, "SHORT_PASS_SECONDS", 0),
        mock.patch.object(attempt, "SMALL_PASS_BYTES", world.random.choice([1 << 20, 1 << 20, 1000])),
        mock.patch.object(attempt, "MAX_PASSES", 4),
    ):
        journey = Journey(world)
        model.pace, begin = journey.pace, world.random.uniform(0, 40 * HOP)
        for script, options in scripts:
            world.spawn(script, options, restart=restart, after=begin + world.delay(slow=0.2))
        world.spawn(
            lambda session: model.read(session, whole=whole), {"mode": "read"}, restart=None, after=begin
        )
        world.run()
    return journey.last_cores()


def _require_same(found, expected):
    differing = {key for key in {*found[0], *expected[0]} if found[0].get(key) != expected[0].get(key)}
    require(not differing, Invariant.ONCE, f"these differ from an undisturbed run's: {sorted(differing)}")
    require(found[1] == expected[1], Invariant.ONCE, f"the counts of steps are {found[1]}, not {expected[1]}")


def moving_a_job(world, folders):
    """Ranks of which some leave early end in the bits of an undisturbed run."""
    model, size = Model(world), world.random.choice([1, 2, 2, 3])
    counts = [STEPS, *(world.random.choice([2, 4, 4, 4, 5, 11, STEPS]) for _ in range(size - 1))]

    def rank(session):
        return model.train(session, session.seat.rank, counts[session.seat.rank])

    scripts = [(rank, seat(me, size)) for me in range(size)]
    cores = _run(world, model, scripts, restart=True, whole=True)
    require(not any(core.rounds.running for core in cores), Invariant.PROGRESS, "the job has not ended")
    _require_same(contents_of(cores), model.undisturbed(scripts))


def moving_writers(world, folders):
    """Every push of asynchronous writers is applied and counted once. A lone writer ends in the same bits too."""
    model, size = Model(world), world.random.choice([1, 1, 2, 3])
    world.slow = 0.15  # So that many pauses find a write on only some shards.

    def writer(me):
        return lambda session: model.train(session, me, STEPS)

    scripts = [(writer(me), {"mode": "async"}) for me in range(size)]
    (rows, steps) = contents_of(_run(world, model, scripts, restart=None, whole=False))
    expected_rows, expected_steps = model.undisturbed(scripts)
    if size > 1:  # The order of their pushes decides the other tables.
        rows, expected_rows = (
            {k: v for k, v in each.items() if k[0] == "marks"} for each in (rows, expected_rows)
        )
    _require_same((rows, steps), (expected_rows, expected_steps))


def moving_half_way(world, folders):
    """The mover dies for good at some point of the pause, and the job still ends, on one cluster or the other."""
    model, new = Model(world), world.add_cluster(2)
    scripts = [(lambda session: model.train(session, 0, STEPS), seat(0, 1))]

    def mover(_):
        old = world.dial(world.addresses)
        old.step_timeout = 1800.0
        operation = Mover(old, world.dial(new), Progress()).run()
        messages, left = next(operation), world.random.randint(1, 10)
        with contextlib.suppress(StopIteration):
            while left := left - world.shards[0].core.move.is_closed:
                messages = operation.send((yield messages))

    world.alone(model.create, mode="async")
    with mock.patch.object(move_stage, "PAUSE_SECONDS", PAUSE_SECONDS):
        world.spawn(mover, {"mode": "read"}, restart=None)
        world.spawn(*scripts[0], after=world.random.uniform(0, 60 * HOP))
        world.run()
    has_moved = world.shards[0].core.move.record.stage == pb.Move.LEFT
    world.seen["deserted once decided" if has_moved else "deserted undecided"] += 1
    cores = [world.by_address[address].core for address in (new if has_moved else world.addresses)]
    _require_same(contents_of(cores), model.undisturbed(scripts))


def moving_new_tables(world, folders):
    """A table is dropped and made again, each time with other rows, while the cluster moves."""
    model = Model(world)
    spec = TableSpec("remade", None, 1, FLOAT, pserver.SGD(lr=1), pserver.Zeros(), **world.storage())
    router = Router(spec, world.count, pb.FLOAT64)
    turns = world.random.choice([2, 2, 3])

    def push(session, turn):
        gradient = (100 * turn + ALL, np.ones((IDS, 1)))
        return session.write(
            cut_gradients([(router.on(session.shards), gradient, 1.0)], None, session.shards.count, unshared)
        )

    def remaker(session):
        yield from again(lambda: following(session, session.open))
        for turn in range(turns):
            yield from model.pace(4 * turn)
            yield from again(lambda: on_newest(session.shards, lambda shards: drop_table(shards, spec.name)))
            yield from again(
                lambda: on_newest(
                    session.shards, lambda shards: open_table(shards, spec.name, spec, may_create=True)
                )
            )
            while session.step == turn:
                yield from call(session, lambda: push(session, session.step))

    scripts = [(remaker, {"mode": "async"})]
    _require_same(
        contents_of(_run(world, model, scripts, restart=None, whole=False)), model.undisturbed(scripts)
    )
