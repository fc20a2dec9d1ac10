"""Scripts for the simulator, and what must hold whatever it does to them."""

import contextlib
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import pserver
from pserver_trainer.checkpoint.loading import load
from pserver_trainer.checkpoint.manifest import read_manifest
from pserver_trainer.checkpoint.saving import save
from pserver_trainer.protocol.session import Seat

from .invariants import Invariant, require
from .ledger import (
    RANKS,
    STEPS,
    WAITS,
    Ledger,
    again,
    create_tables,
    finish,
    is_start_of,
    one_row,
    outcome_of,
    pull_rows,
    sharded,
)
from .simulator import HOP, Interrupt, World

SAVED_STEP = 2
_SAVED = np.zeros((STEPS, RANKS))
_SAVED[:SAVED_STEP] = 5


def _start(world, script, options, **settings):
    world.spawn(script, options, after=world.delay(slow=0.2), **settings)


def _connect(session):
    yield from again(session.open)


def _final(world, *, job_has_ended=True):
    """Both tables as a new client sees them, which must be what every shard's storage gives too."""
    found = []

    def look(session):
        yield from session.open()
        found.append(((yield from pull_rows(session)), (yield from pull_rows(session, "counter"))))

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
            operation = session.write(sharded(world, {table: row}, fingerprint), assign=True)
            outcome = yield from outcome_of(operation, session)
            if outcome or (outcome is None and not session.shards._commit.refusal):
                return

    def rank(session):
        me = session.seat.rank
        yield from _connect(session)
        yield from again(lambda: create_tables(world, session))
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
                saved.append((manifest.step, one_row(np.concatenate(rows)).reshape(STEPS, RANKS)))

    saved = []
    for me in range(size):
        _start(world, rank, _seat(me, size))
    world.spawn(ledger.reader, {"mode": "read"}, restart=None, after=world.random.uniform(0, 150 * HOP))
    if world.random.random() < 0.2:
        world.spawn(saver, {"mode": "read"}, restart=None, after=world.random.uniform(40 * HOP, 150 * HOP))
    world.run()
    final, counter = map(one_row, _final(world))
    expected = np.arange(STEPS)[:, None] < [*counts, 0, 0][:RANKS]
    expected[bad_step : bad_step + 1] = False
    ledger.check(final, expected)
    assert counter == 100 + expected[1:].sum()
    for step, row in saved:
        assert is_start_of(row, final, step), f"the checkpoint of step {step} holds {row}"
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
    ledger.check(one_row(_final(world, job_has_ended=False)[0]), np.tile([True, True, False], (STEPS, 1)))


def _set_up(world):
    def create(session):
        yield from session.open()
        yield from create_tables(world, session)

    world.alone(create, mode="async")


def write_checkpoint(folder, shards):
    world = World(0, shards, calm=True)

    def script(session):
        yield from session.open()
        yield from create_tables(world, session)
        for _ in range(SAVED_STEP):
            yield from session.write(sharded(world, {"ledger": -_SAVED / SAVED_STEP}))
        yield from save(session, folder, b"dense")

    world.alone(script, mode="async")


def resuming(world, folders):
    """The ranks load a checkpoint over other rows, and train on from its step."""
    size, ledger = world.random.choice([1, 2, 2, 3]), Ledger(world)

    def litter(session):
        yield from session.open()
        yield from create_tables(world, session)
        yield from session.write(sharded(world, {"ledger": np.full(STEPS * RANKS, 9.0)}), assign=True)

    def rank(session):
        yield from _connect(session)
        yield from again(lambda: create_tables(world, session))
        if session.step <= SAVED_STEP:
            extra = yield from again(lambda: load(session, folders.saved(world), None, optimizer_state=True))
            assert (extra, session.step) == (b"dense", SAVED_STEP)
        while (step := session.step) < STEPS:
            yield from ledger.read(session)
            yield from ledger.push(session, step, session.seat.rank)
        yield from session.leave()

    def reader(session):
        yield from session.open()
        for _ in range(4):
            if not ((row := one_row((yield from again(lambda: pull_rows(session))))) == 9).all():
                ledger.readings.append(row)

    world.alone(litter, mode="async")
    for me in range(size):
        _start(world, rank, _seat(me, size))
    world.spawn(reader, {"mode": "read"}, restart=None, after=world.random.uniform(20 * HOP, 120 * HOP))
    world.run()
    expected = np.ones((STEPS, RANKS), bool)
    expected[SAVED_STEP:, size:] = False
    ledger.sent.update({place: {5} for place in np.ndindex(SAVED_STEP, RANKS)})
    ledger.check(one_row(_final(world)[0]), expected)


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
        yield from again(lambda: load(session, folders.saved(world), None, optimizer_state=True))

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
    final = one_row(_final(world)[0])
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
        yield from again(lambda: create_tables(world, session))
        for step in range(STEPS):
            outcomes[step, me], before = "open", session.step
            with contextlib.suppress(pserver.OutOfSpace):
                yield from ledger.push(session, step, me)
            outcomes[step, me] = session.step - before
            if token := ledger.acknowledged.get((step, me)):
                seen = (yield from again(lambda: pull_rows(session)))[:, step, me]
                require(seen.all(), Invariant.FRESH, f"a read misses push {token}: {seen}")
        with contextlib.suppress(*WAITS):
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
                yield from session.write(sharded(world, {"ledger": -row}))
                batch, last_error = batch + 1, None
            except Interrupt:
                batch = session.step
            except (pserver.OutOfSpace, pserver.AccessDenied, *WAITS) as error:
                world.seen[f"{type(error).__name__} after {type(last_error).__name__}"] += 1
                batch, last_error = batch + isinstance(error, pserver.OutcomeUnknown), error
            require(
                session.step == batch,
                Invariant.ONCE,
                f"batch {batch} is next, but the step is {session.step}",
            )
        world.careful.remove(session)
        yield from finish(session)

    _set_up(world)
    world.hunt_callers()
    for me in range(size):
        _start(world, caller, _seat(me, size) if mode == "sync" else {"mode": mode}, restart=False)
    world.run()
    final = one_row(_final(world, job_has_ended=False)[0])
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
