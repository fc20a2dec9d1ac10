"""Jobs whose launcher starts another number of ranks at any moment, and what must hold of them."""

import contextlib
from collections import defaultdict

import numpy as np

import pserver
from pserver_trainer.checkpoint.load.loading import load

from .invariants import Invariant, require
from .ledger import RANKS, STEPS, Ledger, again, create_tables, one_row, pull_rows, sharded
from .scenarios import SAVED_STEP, _final, _set_up, insist, seat, start
from .simulator import HOP


def _launch(world, script, size, *, survivors, resize=True):
    """Start ranks in place of all earlier ones. Of those, the `survivors` go on until a shard refuses them."""
    for process in world.processes:
        process.restart = False
        if process.alive and not survivors(process):
            process.end(killed=True)
    if any(shard.core.rounds.job.resizing for shard in world.shards):
        world.seen["start after a retirement"] += 1
    if len({shard.core.rounds.job.run for shard in world.shards}) > 1:
        world.seen["start after half a join"] += 1
    if any(member.left for member in world.shards[0].core.rounds.job.members):
        world.seen["start with ranks gone" if world.shards[0].core.rounds.running else "start when over"] += 1
    for me in range(size):
        start(world, script, seat(me, size, resize=resize))


def resizing(world, folders):
    """Three launches. Each rank's assigns have ids of its own: two at every start, and one before each later step."""
    pick, ledger, runs_of_assign = world.random.choice, Ledger(world), defaultdict(set)
    first = world.random.randint(1, RANKS)
    second = pick([size for size in range(1, RANKS + 1) if size != first])
    last = pick([first, world.random.randint(1, RANKS)])
    # A rank that has left comes back only in a new run, and another size without `resize` replaces a finished job.
    leaving = pick([(), range(1, RANKS), range(RANKS)]) if last != first else ()
    last_resizes = last != first or pick([True, False])

    def assign(session, table, value, call):
        _, me, size, _ = session.seat
        row = np.full(STEPS * RANKS if table == "ledger" else 1, float(value))
        yield from insist(
            session, lambda: sharded(world, {table: row}, 1000 * call + 100 * size + 2 * me + 1)
        )

    def train(session, *, leaves_at=None):
        _, me, size, _ = session.seat
        yield from again(session.open)
        yield from assign(session, "ledger", 0, call=1)
        yield from assign(session, "counter", size, call=2)
        assigned = 0
        while (step := session.step) < STEPS:
            if leaves_at is not None and step >= leaves_at:
                yield from session.leave()
                return
            if step > assigned:
                before = session.member.round
                yield from assign(session, "counter", 100 * step, call=3)
                if session.member.round > before:
                    runs_of_assign[step].add(session.member.job.run)
                assigned = step
            counter = None if step else one_row((yield from again(lambda: pull_rows(session, "counter"))))
            if (yield from ledger.push(session, step, me)) and not step:
                require(counter == size, Invariant.WHOLE, f"{size} ranks train on the set-up of {counter}")

    def first_rank(session):
        with contextlib.suppress(pserver.JobConflict):
            yield from train(session, leaves_at=1 if session.seat.rank in leaving else None)

    def second_rank(session):
        with contextlib.suppress(pserver.JobConflict):
            yield from train(session)

    def last_rank(session):
        while True:
            try:
                yield from train(session)
                break
            except pserver.JobConflict:
                world.seen["fenced by a straggler"] += session.resize
                session.resize = True
        yield from session.leave()

    def launch(script, size, resize=True):
        share = pick([0, 0.5, 1])
        _launch(world, script, size, survivors=lambda _: world.random.random() < share, resize=resize)

    _set_up(world)
    launch(first_rank, first)
    moment = world.random.uniform(0, 150 * HOP)
    world.later(moment, launch, second_rank, second)
    moment += world.random.uniform(10 * HOP, pick([30, 30, 120]) * HOP)
    world.later(moment, launch, last_rank, last, last_resizes)
    world.run()

    final, counter = map(one_row, _final(world, job_has_ended=False))
    widths = np.count_nonzero(final, axis=1)
    allowed = {first, second, last, *([1] if leaving else [])}
    require(set(widths) <= allowed, Invariant.ONCE, f"the steps have {widths} ranks, not {allowed}")
    ledger.check(final, np.arange(RANKS) < widths[:, None])
    require(counter == 100 * (STEPS - 1) + widths[-1], Invariant.ONCE, f"the counter is {counter}")
    repeated = [step for step, runs in runs_of_assign.items() if len(runs) > 1]
    require(not repeated, Invariant.ONCE, f"the assigns of steps {repeated} were made twice")
    world.seen["steps of two sizes"] += len(set(widths)) > 1


def resizing_in_a_load(world, folders):
    """The new ranks finish a load that the old ones have begun, and otherwise train on the tables as they are."""
    ledger, loaded = Ledger(world), []
    old, new = world.random.sample(range(1, RANKS + 1), 2)

    def load_checkpoint(session):
        yield from again(lambda: load(session, folders.saved(world), None, optimizer_state=True))

    def old_rank(session):
        with contextlib.suppress(pserver.JobConflict, pserver.CheckpointError):
            yield from again(session.open)
            yield from load_checkpoint(session)

    def new_rank(session):
        yield from again(session.open)
        yield from again(lambda: create_tables(world, session))
        if session.member.job.loading:
            world.seen["resize in a load"] += 1
            yield from load_checkpoint(session)
        loaded.append(session.step)
        while (step := session.step) < STEPS:
            yield from ledger.push(session, step, session.seat.rank)
        yield from session.leave()

    def strike():
        _launch(
            world, new_rank, new, survivors=lambda process: process.script is old_rank and joined(process)
        )

    def joined(process):
        return process.session.member and process.session.member.round and not process.session.step

    _set_up(world)
    _launch(world, old_rank, old, survivors=lambda _: False)
    world.later(world.random.uniform(20 * HOP, 70 * HOP), strike)
    world.run()
    expected = np.tile(np.arange(RANKS) < new, (STEPS, 1))
    if min(loaded):
        expected[:SAVED_STEP] = True
        ledger.sent.update({place: {5} for place in np.ndindex(SAVED_STEP, RANKS)})
    ledger.check(one_row(_final(world)[0]), expected)
