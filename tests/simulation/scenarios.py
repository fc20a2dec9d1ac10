"""Scripts for the simulator, and what must hold whatever it does to them."""

import contextlib
from unittest import mock

import numpy as np

import pserver
from pserver.shard.disk.store import DiskTier
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ViewLost
from pserver_proto.tables.spec import TableSpec
from pserver_trainer.batches.bare_ids import contains, cut_delete, state
from pserver_trainer.batches.pushes import cut_gradients
from pserver_trainer.checkpoint.folders.chain import Link
from pserver_trainer.checkpoint.folders.folder import folder_at
from pserver_trainer.checkpoint.load.loading import load
from pserver_trainer.checkpoint.manifest import read_manifest
from pserver_trainer.checkpoint.saving import saving
from pserver_trainer.checkpoint.source import Source
from pserver_trainer.copies import FROZEN_TRIES, HELD_TRIES, freeze, read_held
from pserver_trainer.protocol.session import Seat
from pserver_trainer.protocol.shards import unshared
from pserver_trainer.protocol.tables import open_table
from pserver_trainer.protocol.views import Reader
from tests.direct import drop_tables

from .invariants import Invariant, require
from .ledger import (
    FLOAT,
    RANKS,
    STEPS,
    WAITS,
    Ahead,
    Ledger,
    again,
    create_tables,
    end_with,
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


def save(session, destination, extra):
    """As `Copies.make`, which needs a transport."""
    with saving(destination, extra, None, 1.0) as copy:
        for _ in range(FROZEN_TRIES):
            reader = Reader(session.shards)
            view = yield from freeze(session, reader, copy.wanted)
            with contextlib.suppress(ViewLost):
                manifest = yield from copy.read(view, unshared)
                yield from reader.close()
                break
        else:
            manifest = yield from read_held(session, copy, unshared)
        copy.finish(manifest)


def start(world, script, options, **settings):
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


def seat(rank, size, job="job", **options):
    return {"mode": "sync", "seat": Seat(job, rank, size), **options}


def insist(session, cut):
    """Make an assign or a delete, and again if it has been refused."""
    while True:
        outcome = yield from outcome_of(session.write(cut(), assign=True), session)
        if outcome or (outcome is None and not (session.member and session.shards._commit.refusal)):
            return


def training(world, folders):
    """Set-up assigns, uneven step counts, a bad batch, an assign half-way, a reader and perhaps a saver."""
    size, ledger = world.random.choice([1, 2, 2, 2, 3]), Ledger(world)
    counts = [STEPS, *(world.random.choice([1, STEPS - 1, STEPS, STEPS]) for _ in range(size - 1))]
    world.random.shuffle(counts)
    bad_step = world.random.choice([0, 2, STEPS, STEPS])

    def assign(session, table, row, fingerprint):
        yield from insist(session, lambda: sharded(world, {table: row}, fingerprint))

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
        yield from end_with(session.leave())

    def saver(session):
        yield from session.open()
        try:
            yield from save(session, folder_at(folders.scratch), None)
        except pserver.CheckpointError:
            assert world.seen["shard kill"] >= HELD_TRIES, "only restarts may stop a save"
            return
        manifest = read_manifest(folders.scratch)
        if any(table.spec.name == "ledger" for table in manifest.tables):
            with pserver.open_checkpoint(folders.scratch) as checkpoint:
                rows = checkpoint.table("ledger").to_dense()
            saved.append((manifest.step, one_row(rows).reshape(STEPS, RANKS)))

    saved = []
    for me in range(size):
        start(world, rank, seat(me, size))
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
        start(world, rank, seat(me, 2))
    world.run()
    ledger.check(one_row(_final(world, job_has_ended=False)[0]), np.tile([True, True, False], (STEPS, 1)))


def _set_up(world):
    def create(session):
        yield from session.open()
        yield from create_tables(world, session)

    world.alone(create, mode="async")


def write_checkpoint(folder, shards, tier):
    world = World(0, shards, calm=True, tier=tier)

    def script(session):
        yield from session.open()
        yield from create_tables(world, session)
        for _ in range(SAVED_STEP):
            yield from session.write(sharded(world, {"ledger": -_SAVED / SAVED_STEP}))
        yield from save(session, folder_at(folder), b"dense")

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
        yield from end_with(session.leave())

    def reader(session):
        yield from session.open()
        for _ in range(4):
            if not ((row := one_row((yield from again(lambda: pull_rows(session))))) == 9).all():
                ledger.readings.append(row)

    world.alone(litter, mode="async")
    for me in range(size):
        start(world, rank, seat(me, size))
    world.spawn(reader, {"mode": "read"}, restart=None, after=world.random.uniform(20 * HOP, 120 * HOP))
    world.run()
    expected = np.ones((STEPS, RANKS), bool)
    expected[SAVED_STEP:, size:] = False
    ledger.sent.update({place: {5} for place in np.ndindex(SAVED_STEP, RANKS)})
    ledger.check(one_row(_final(world)[0]), expected)


def deserting(world, folders):
    """Rank 0 leaves between the two rounds of a load, so rank 1 must load again, alone."""
    folder = folders.saved(world)

    def deserter(session):
        def begin():
            yield from session.settle()
            mark = Source(
                [Link(folder_at(folder), read_manifest(folder))], None, optimizer_state=True
            ).fingerprint
            return (yield from session.member.run_bare_round(kind=pb.Part.LOAD, mark=mark))

        yield from _connect(session)
        yield from again(begin)
        yield from again(session.leave)

    def survivor(session):
        yield from _connect(session)
        while session.step != SAVED_STEP:
            with contextlib.suppress(pserver.CheckpointError):
                yield from again(lambda: load(session, folder, None, optimizer_state=True))

    _set_up(world)
    start(world, deserter, seat(0, 2), restart=None)
    start(world, survivor, seat(1, 2))
    world.run()
    final = one_row(_final(world, job_has_ended=False)[0])
    require((final == _SAVED).all(), Invariant.FRESH, f"the load has returned, but a read shows {final}")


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
        yield from end_with(session.leave())

    def loader(session):
        yield from _connect(session)
        while True:
            with contextlib.suppress(pserver.OutOfSpace):
                yield from again(lambda: load(session, folders.saved(world), None, optimizer_state=True))
                return

    def strike():
        # A rank that is yet to join would rightly start a job of its own.
        for process in world.processes:
            process.restart = False
            if process.alive and process.script is rank and process.session not in joined:
                process.end(killed=True)
        if by_load:
            world.spawn(loader, {"mode": "async", "takeover": True})
        else:
            world.spawn(taker, seat(0, 1, "other"))

    _set_up(world)
    for me in range(2):
        start(world, rank, seat(me, 2))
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
        start(world, writer, {"mode": "async"}, restart=False)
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
        start(world, caller, seat(me, size) if mode == "sync" else {"mode": mode}, restart=False)
    world.run()
    final = one_row(_final(world, job_has_ended=False)[0])
    require((final == (np.arange(RANKS) < size)).all(), Invariant.ONCE, final)


def looking_ahead(world, folders):
    """Ranks fetch rows before a step and pull them after it, while ids are admitted and expire."""
    size, pick = world.random.randint(1, 2), world.random.choice
    lifetime = {"admit_after": pick([1, 2]), "expire_after": pick([None, 1, 2])}
    optimizer, options = (
        pserver.RowwiseAdam() if world.tier else pserver.SGD(lr=1),
        lifetime | world.storage(),
    )
    spec = TableSpec("fleeting", pick([None, 6]), 2, FLOAT, optimizer, pserver.Zeros(), **options)

    def some_ids(count):
        return np.array(world.random.choices(range(6), k=count), np.int64)

    def rank(session):
        yield from _connect(session)
        yield from again(lambda: open_table(session.shards, spec.name, spec, may_create=True))
        while session.step < STEPS:
            ahead, ids = Ahead(world, spec, some_ids(8)), some_ids(pick([0, 2, 4]))
            yield from ahead.fetch(session)
            gradient = ids, np.full((len(ids), 2), world.random.random())
            write = cut_gradients([(ahead.router, gradient, 1.0)], None, world.count, unshared)
            yield from outcome_of(session.write(write), session)
            if world.random.random() < 0.5:
                yield from ahead.fetch(session)
            found = yield from ahead.pull(session)
            # No step can come between the two pulls, since it would need this rank.
            plain = yield from ahead.pull(session, plain=True)
            require((found == plain).all(), Invariant.FRESH, f"early rows give {found}, not {plain}")
        yield from end_with(session.leave())

    for me in range(size):
        start(world, rank, seat(me, size))
    world.run()


def deleting(world, folders):
    """Every step adds 1 to every id. Each rank deletes its own ids at every start, and others half-way."""
    mode, height = world.random.choice(["async", "sync", "sync"]), world.random.choice([None, None, 8])
    size, ids = world.random.randint(1, 2) if mode == "sync" else 1, np.arange(8)
    # With a momentum of 1, `u` counts an id's steps since it was last new.
    spec = TableSpec(
        "pruned", height, 1, FLOAT, pserver.SGD(lr=1, momentum=1), pserver.Zeros(), **world.storage()
    )
    doomed = [[0, 7], [7, 3]][:size]

    def trainer(session):
        me, ahead = session.seat.rank if session.seat else 0, Ahead(world, spec, ids)
        router, has_deleted = ahead.router, False
        yield from _connect(session)
        yield from again(lambda: open_table(session.shards, spec.name, spec, may_create=True))
        yield from insist(session, lambda: cut_delete(router, [me + 4], unshared))
        while (step := session.step) < STEPS:
            if step == 2 and not has_deleted:
                yield from ahead.fetch(session)
                yield from insist(session, lambda: cut_delete(router, doomed[me], unshared))
                has_deleted, gone = True, np.isin(ids, doomed)
                found = yield from ahead.pull(session)
                stored = yield from again(lambda: contains(session.shards, router, ids, unshared))
                # No step can come before these reads, since it would need this rank.
                require((found[:, 0] == 3 * ~gone).all(), Invariant.FRESH, f"a delete leaves {found}")
                require((stored == ~gone | bool(height)).all(), Invariant.FRESH, stored)
                world.seen["delete"] += 1
            write = cut_gradients([(router, (ids, -np.ones((8, 1))), 1.0)], None, world.count, unshared)
            yield from outcome_of(session.write(write), session)
        yield from end_with(session.leave())

    def look(session):
        yield from session.open()
        steps = -(yield from state(session.shards, Ahead(world, spec, ids).router, ids, unshared))["u"][:, 0]
        require((steps == STEPS - 2 * np.isin(ids, doomed)).all(), Invariant.ONCE, f"the ids count {steps}")

    for me in range(size):
        start(
            world,
            trainer,
            seat(me, size) if mode == "sync" else {"mode": mode},
            restart=mode == "sync" or None,
        )
    world.run()
    for shard in world.shards:
        shard.start()
    world.alone(look, mode="read")


SCENARIOS = [
    training,
    resuming,
    contention,
    replacing,
    training,
    asynchronous,
    by_the_table,
    looking_ahead,
    deleting,
]


class Folders:
    def __init__(self, root, *, on_disk=False):
        # A table's cache holds a row or two, and so does a segment.
        self.tier = DiskTier(root / "rows", 100, segment_bytes=100) if on_disk else None
        self._root, self.scratch = root, root / "scratch"
        for shards in (1, 2, 3):
            write_checkpoint(root / str(shards), shards, self.tier)

    def saved(self, world):
        return self._root / str(world.count)


def simulate(seed, folders, scenario=None):
    world, scenario = World(seed, tier=folders.tier), scenario or SCENARIOS[seed % len(SCENARIOS)]
    try:
        with mock.patch("secrets.randbits", world.random.getrandbits):
            scenario(world, folders)
    except Exception as error:
        error.add_note(f"in {scenario.__name__} with seed {seed}, after {dict(world.seen)}")
        raise
    finally:
        for process in world.processes:
            process.run.close()
        for shard in world.by_address.values():
            drop_tables(shard.core)
    return world.seen
