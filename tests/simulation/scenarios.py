"""Scripts for the simulator, and what must hold whatever it does to them.

The table `ledger` has a row on each shard and a column for each push. A push adds a token to its own column, and
a new token whenever it is computed again, so a row tells exactly which attempts were applied, and how often.
"""

import contextlib
import itertools
from collections import defaultdict
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import pserver
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import values_of
from pserver_trainer.checkpoint.loading import load
from pserver_trainer.checkpoint.manifest import read_manifest
from pserver_trainer.checkpoint.saving import save
from pserver_trainer.protocol.session import Seat, ShardedWrite
from pserver_trainer.protocol.shards import Message
from pserver_trainer.protocol.tables import open_table

from .invariants import Invariant, require
from .simulator import HOP, Interrupt, World

STEPS, RANKS, SAVED_STEP = 4, 3, 2
_FLOAT = np.dtype("float64")
_WAITS = (pserver.ShardUnavailable, pserver.StepTimeout)
_SAVED = np.zeros((STEPS, RANKS))
_SAVED[:SAVED_STEP] = 5


def _sharded(world, values, fingerprint=0):
    """The same `values[table]` for that table's row on every shard."""
    rows, payloads = [], []
    for shard in range(world.count):
        listed, data = [], b""
        for table, row in values.items():
            at = {"ids_at": len(data), "values_at": len(data) + 8}
            listed.append(pb.Rows(table=table, count=1, dim=row.size, number=pb.FLOAT64, **at))
            data += np.int64(shard).tobytes() + row.tobytes()
        rows.append(listed)
        payloads.append(np.frombuffer(data, np.uint8).copy())
    return ShardedWrite(rows, payloads, 4096, fingerprint)


def _create(world, session, names=("ledger", "counter")):
    for name in names:
        dim = STEPS * RANKS if name == "ledger" else 1
        spec = TableSpec(name, world.count, dim, _FLOAT, pserver.SGD(lr=1), pserver.Zeros(), reduce="sum")
        yield from open_table(session.shards, name, spec, may_create=True)


def _pull(session, table="ledger"):
    pull = pb.Pull(rows=[pb.Rows(table=table, count=1)])
    ids = [np.array([shard]).view(np.uint8) for shard in range(session.shards.count)]
    answers = yield from session.shards.read(
        {s: Message(pb.Request(pull=pull), i) for s, i in enumerate(ids)}
    )
    rows = [values_of(reply.rows[0], data, _FLOAT)[0] for _, (reply, data) in sorted(answers.items())]
    return np.array(rows).reshape(len(rows), STEPS, RANKS) if table == "ledger" else np.array(rows)[:, 0]


def _one(rows):
    require((rows == rows[0]).all(), Invariant.WHOLE, f"the shards show a mixture: {rows}")
    return rows[0]


def _again(start):
    """Repeat an operation that has changed nothing, or that is safe to repeat."""
    while True:
        with contextlib.suppress(*_WAITS):
            return (yield from start())


def _finish(session):
    """Finish the write that was left open, if there is one."""
    while (session.member or session.writer).pending or (session.member and session.member.postponed):
        with contextlib.suppress(pserver.OutOfSpace):
            yield from _again(session.settle)


def _write(operation, session):
    """False if the write is known not to be applied, True if it is known to be, and None if it was in doubt."""
    try:
        yield from operation
    except pserver.OutcomeUnknown:
        yield from _finish(session)
        return None
    except (*_WAITS, pserver.StepRefused):
        return False
    return True


class Ledger:
    def __init__(self, world):
        self.world, self._tokens = world, itertools.count(10_000)
        self.sent, self.acknowledged, self.readings = defaultdict(set), {}, []

    def push(self, session, step, rank, *, bad=False):
        row = np.zeros((STEPS, RANKS))
        token = row[step, rank] = next(self._tokens)
        self.sent[step, rank].add(token)
        if not bad:
            operation = session.write(_sharded(self.world, {"ledger": -row, "counter": -np.ones(1)}))
        elif self.world.random.random() < 0.5:
            operation = session.refuse(BadValue("a bad batch"))
        else:
            operation = session.skip_step("a bad batch")
            self.world.seen["skip"] += 1
        outcome = yield from _write(operation, session)
        if outcome and not bad:
            require(
                (step, rank) not in self.acknowledged,
                Invariant.ONCE,
                f"rank {rank} has made step {step} twice",
            )
            self.acknowledged[step, rank] = token
        elif outcome is False:
            self.sent[step, rank].remove(token)
        return outcome

    def read(self, session):
        acknowledged = dict(self.acknowledged)
        row = _one((yield from _again(lambda: _pull(session))))
        for place, token in acknowledged.items():
            require(row[place] == token, Invariant.FRESH, f"a read misses push {place}: {row}")
        self.readings.append(row)

    def reader(self, session):
        yield from session.open()
        for _ in range(4):
            with contextlib.suppress(pserver.TableNotFound):
                yield from self.read(session)

    def check(self, final, expected):
        """`expected` says which pushes must have been applied."""
        for place in np.ndindex(STEPS, RANKS):
            allowed = self.sent[place] if expected[place] else {0}
            if place in self.acknowledged:
                allowed = allowed & {self.acknowledged[place]}
            require(final[place] in allowed, Invariant.ONCE, f"push {place} is not one of {allowed}: {final}")
        for row in self.readings:
            whole = any(_is_start_of(row, final, steps) for steps in range(STEPS + 1))
            require(whole, Invariant.WHOLE, f"a read showed {row}")


def _is_start_of(row, final, steps):
    return (row[:steps] == final[:steps]).all() and not row[steps:].any()


def _start(world, script, options, **settings):
    world.spawn(script, options, after=world.delay(slow=0.2), **settings)


def _connect(session):
    yield from _again(session.open)


def _final(world, *, job_has_ended=True):
    """Both tables as a new client sees them, which must be what every shard's storage gives too."""
    found = []

    def look(session):
        yield from session.open()
        found.append(((yield from _pull(session)), (yield from _pull(session, "counter"))))

    world.alone(look, mode="read")
    for shard in world.shards:
        shard.start()
        require(
            not (job_has_ended and shard.core.rounds.running), Invariant.PROGRESS, "the job has not ended"
        )
    world.alone(look, mode="read")
    require(all(map(np.array_equal, *found)), Invariant.DURABLE, found)
    return found[0]


def _seat(rank, size, job="job", **options):
    return {"mode": "sync", "seat": Seat(job, rank, size), **options}


def training(world, folders):
    """Set-up assigns, uneven step counts, a bad batch, an assign half-way, a reader and perhaps a saver."""
    size, ledger = world.random.choice([1, 2, 2, 2, 3]), Ledger(world)
    counts = [STEPS, *(world.random.choice([1, STEPS - 1, STEPS, STEPS]) for _ in range(size - 1))]
    world.random.shuffle(counts)
    bad_step = world.random.choice([0, 2, STEPS, STEPS])

    def assign(session, table, row, fingerprint):
        while True:
            operation = session.write(_sharded(world, {table: row}, fingerprint), assign=True)
            outcome = yield from _write(operation, session)
            if outcome or (outcome is None and not session.shards._commit.refusal):
                return

    def rank(session):
        me = session.seat.rank
        yield from _connect(session)
        yield from _again(lambda: _create(world, session))
        yield from assign(session, "ledger", np.zeros(STEPS * RANKS), 1)
        assigned = False
        while (step := session.step) < counts[me]:
            if step == 1 and not assigned:
                yield from assign(session, "counter", np.full(1, 100.0), 2)
                assigned = True
            if world.random.random() < 0.3:
                yield from ledger.read(session)
            yield from ledger.push(session, step, me, bad=step == bad_step and me == counts.index(STEPS))
        yield from session.leave()

    def saver(session):
        yield from session.open()
        try:
            yield from save(session, folders.scratch, None)
        except pserver.CheckpointError:
            assert world.seen["shard kill"] >= 5, "only a restart in each of its tries may stop a save"
            return
        manifest = read_manifest(folders.scratch)
        for table in manifest.tables:
            if table.spec.name == "ledger":
                rows = [load_file(folders.scratch / part.file)["values"] for part in table.row_files]
                saved.append((manifest.step, _one(np.concatenate(rows)).reshape(STEPS, RANKS)))

    saved = []
    for me in range(size):
        _start(world, rank, _seat(me, size))
    world.spawn(ledger.reader, {"mode": "read"}, restart=None, after=world.random.uniform(0, 150 * HOP))
    if world.random.random() < 0.2:
        world.spawn(saver, {"mode": "read"}, restart=None, after=world.random.uniform(40 * HOP, 150 * HOP))
    world.run()
    final, counter = map(_one, _final(world))
    expected = np.arange(STEPS)[:, None] < [*counts, 0, 0][:RANKS]
    expected[bad_step : bad_step + 1] = False
    ledger.check(final, expected)
    assert counter == 100 + expected[1:].sum()
    for step, row in saved:
        assert _is_start_of(row, final, step), f"the checkpoint of step {step} holds {row}"
        world.seen["checkpoint mid-job"] += 0 < step < STEPS


def contention(world, folders):
    """Nothing but pushes, with ranks killed in half of them."""
    ledger = Ledger(world)

    def rank(session):
        yield from _connect(session)
        while (step := session.step) < STEPS:
            yield from ledger.push(session, step, session.seat.rank)

    _set_up(world)
    world.hunt_pushes()
    for me in range(2):
        _start(world, rank, _seat(me, 2))
    world.run()
    ledger.check(_one(_final(world, job_has_ended=False)[0]), np.tile([True, True, False], (STEPS, 1)))


def _set_up(world):
    def create(session):
        yield from session.open()
        yield from _create(world, session)

    world.alone(create, mode="async")


def write_checkpoint(folder, shards):
    world = World(0, shards, calm=True)

    def script(session):
        yield from session.open()
        yield from _create(world, session)
        for _ in range(SAVED_STEP):
            yield from session.write(_sharded(world, {"ledger": -_SAVED / SAVED_STEP}))
        yield from save(session, folder, b"dense")

    world.alone(script, mode="async")


def resuming(world, folders):
    """The ranks load a checkpoint over other rows, and train on from its step."""
    size, ledger = world.random.choice([1, 2, 2, 3]), Ledger(world)

    def litter(session):
        yield from session.open()
        yield from _create(world, session)
        yield from session.write(_sharded(world, {"ledger": np.full(STEPS * RANKS, 9.0)}), assign=True)

    def rank(session):
        yield from _connect(session)
        yield from _again(lambda: _create(world, session))
        if session.step <= SAVED_STEP:
            extra = yield from _again(lambda: load(session, folders.saved(world), None, optimizer_state=True))
            assert (extra, session.step) == (b"dense", SAVED_STEP)
        while (step := session.step) < STEPS:
            yield from ledger.read(session)
            yield from ledger.push(session, step, session.seat.rank)
        yield from session.leave()

    def reader(session):
        yield from session.open()
        for _ in range(4):
            if not ((row := _one((yield from _again(lambda: _pull(session))))) == 9).all():
                ledger.readings.append(row)

    world.alone(litter, mode="async")
    for me in range(size):
        _start(world, rank, _seat(me, size))
    world.spawn(reader, {"mode": "read"}, restart=None, after=world.random.uniform(20 * HOP, 120 * HOP))
    world.run()
    expected = np.ones((STEPS, RANKS), bool)
    expected[SAVED_STEP:, size:] = False
    ledger.sent.update({place: {5} for place in np.ndindex(SAVED_STEP, RANKS)})
    ledger.check(_one(_final(world)[0]), expected)


def replacing(world, folders):
    """A job of two ranks is ended at some moment by a takeover, or by a load from outside."""
    old, new, by_load, joined = Ledger(world), Ledger(world), world.random.random() < 0.4, []

    def rank(session):
        with contextlib.suppress(pserver.JobConflict):
            yield from _connect(session)
            joined.append(session)
            while (step := session.step) < STEPS - 1:
                yield from old.push(session, step, session.seat.rank)

    def taker(session):
        session.takeover = "taken" not in joined
        yield from _connect(session)
        joined.append("taken")
        while (step := session.step) < 2:
            yield from new.push(session, step, 2)
        yield from session.leave()

    def loader(session):
        yield from _connect(session)
        yield from _again(lambda: load(session, folders.saved(world), None, optimizer_state=True))

    def strike():
        # A rank that is yet to join would rightly start a job of its own.
        for process in world.processes:
            process.restart = False
            if process.alive and process.script is rank and process.session not in joined:
                process.end(killed=True)
        if by_load:
            world.spawn(loader, {"mode": "async", "takeover": True})
        else:
            world.spawn(taker, _seat(0, 1, "other"))

    _set_up(world)
    for me in range(2):
        _start(world, rank, _seat(me, 2))
    world.later(world.random.uniform(0, 60 * HOP), strike)
    world.run()
    final = _one(_final(world)[0])
    world.seen["load from outside" if by_load else "takeover"] += 1
    if by_load:
        assert (final == _SAVED).all()
        return
    steps = np.arange(STEPS)[:, None]
    old.check(final * [1, 1, 0], (steps < np.count_nonzero(final[:, 0])) & [True, True, False])
    new.check(final * [0, 0, 1], (steps < 2) & [False, False, True])


def asynchronous(world, folders):
    """Writers that are never restarted, with full disks. Only a killed one's last push may be on some shards."""
    ledger, outcomes, columns = Ledger(world), {}, iter(range(RANKS))

    def writer(session):
        me = next(columns)
        yield from _connect(session)
        yield from _again(lambda: _create(world, session))
        for step in range(STEPS):
            outcomes[step, me], before = "open", session.step
            with contextlib.suppress(pserver.OutOfSpace):
                yield from ledger.push(session, step, me)
            outcomes[step, me] = session.step - before
            if token := ledger.acknowledged.get((step, me)):
                seen = (yield from _again(lambda: _pull(session)))[:, step, me]
                require(seen.all(), Invariant.FRESH, f"a read misses push {token}: {seen}")
        with contextlib.suppress(*_WAITS):
            yield from session.writer.leave()

    _set_up(world)
    for _ in range(RANKS):
        _start(world, writer, {"mode": "async"}, restart=False)
    world.run()
    for row in _final(world)[0]:
        for place in np.ndindex(STEPS, RANKS):
            allowed = {0: {0}, 1: ledger.sent[place], "open": {0, *ledger.sent[place]}}[
                outcomes.get(place, 0)
            ]
            require(row[place] in allowed, Invariant.ONCE, f"push {place} is {row[place]}, not in {allowed}")
    assert all(outcomes[place] == 1 for place in ledger.acknowledged)


def by_the_table(world, folders):
    """Callers who do what the table of errors in docs/guarantees.md says get every batch applied exactly once."""
    mode, size = world.random.choice(["async", "sync"]), world.random.randint(1, 2)
    columns = iter(range(size))

    def caller(session):
        me = session.seat.rank if session.seat else next(columns)
        yield from _connect(session)
        world.careful.add(session)
        batch, last_error = 0, None
        while batch < STEPS:
            row = np.zeros((STEPS, RANKS))
            row[batch, me] = 1
            try:
                yield from session.write(_sharded(world, {"ledger": -row}))
                batch, last_error = batch + 1, None
            except Interrupt:
                batch = session.step
            except (pserver.OutOfSpace, pserver.AccessDenied, *_WAITS) as error:
                world.seen[f"{type(error).__name__} after {type(last_error).__name__}"] += 1
                batch, last_error = batch + isinstance(error, pserver.OutcomeUnknown), error
            require(
                session.step == batch,
                Invariant.ONCE,
                f"batch {batch} is next, but the step is {session.step}",
            )
        world.careful.remove(session)
        yield from _finish(session)

    _set_up(world)
    world.hunt_callers()
    for me in range(size):
        _start(world, caller, _seat(me, size) if mode == "sync" else {"mode": mode}, restart=False)
    world.run()
    final = _one(_final(world, job_has_ended=False)[0])
    require((final == (np.arange(RANKS) < size)).all(), Invariant.ONCE, final)


SCENARIOS = [training, resuming, contention, replacing, training, asynchronous, by_the_table]


class Folders:
    def __init__(self, root):
        self._root, self.scratch = root, root / "scratch"
        for shards in (1, 2, 3):
            write_checkpoint(root / str(shards), shards)

    def saved(self, world):
        return self._root / str(world.count)


def simulate(seed, folders, scenario=None):
    world, scenario = World(seed), scenario or SCENARIOS[seed % len(SCENARIOS)]
    try:
        with mock.patch("secrets.randbits", world.random.getrandbits):
            scenario(world, folders)
    except Exception as error:
        error.add_note(f"in {scenario.__name__} with seed {seed}, after {dict(world.seen)}")
        raise
    finally:
        for process in world.processes:
            process.run.close()
    return world.seen
