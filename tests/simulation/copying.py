"""A saver of a series and a reader of changes, beside ranks whose ids are admitted, deleted and expire."""

import shutil
from collections import defaultdict
from unittest import mock

import numpy as np

import pserver
from pserver.shard.core import frozen_view
from pserver.shard.core.shard import ShardCore, new_lineage
from pserver.shard.tables import history, table
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ViewLost
from pserver_proto.tables.spec import TableSpec
from pserver_trainer.batches.bare_ids import cut_delete
from pserver_trainer.batches.pushes import cut_gradients
from pserver_trainer.batches.routing import Router
from pserver_trainer.checkpoint.folders.series import NextInSeries, SeriesFolder
from pserver_trainer.checkpoint.manifest import read_manifest
from pserver_trainer.protocol.shards import unshared
from pserver_trainer.protocol.tables import open_table
from pserver_trainer.protocol.views import Reader, Wanted
from tests.direct import catalog, connect, drop_tables, stored_rows

from .invariants import Invariant, require
from .ledger import FLOAT, again, end_with, outcome_of
from .scenarios import insist, save, seat, start
from .simulator import HOP

STEPS, IDS, KEEP = 12, 10, 2
TURNS = 4
"""How often the saver saves, and the reader reads."""


class Rounds:
    """What each shard held after each round, as its scans show it, which use no view and no history."""

    def __init__(self, world):
        self.world = world
        self._held = defaultdict(dict)
        self.acknowledged = 0
        """The step of the last push that has returned."""
        world.after_request = self._note

    def _note(self, shard):
        job = shard.core.rounds.job
        held = self._held[job.run, job.round, job.step]
        if shard.index not in held:
            held[shard.index] = stored_rows(shard.core)

    def check(self, found, step, earliest, *, values_only=False):
        """`found` must be what all shards held after one round of this step. Deletes are rounds within a step."""
        require(step >= earliest, Invariant.FRESH, f"a copy has step {step}, and began after step {earliest}")
        candidates = [
            {key: row for rows in held.values() for key, row in rows.items()}
            for (_, _, its_step), held in self._held.items()
            if its_step == step and len(held) == self.world.count
        ]
        if values_only:
            candidates = [
                {key: row["values"] for (_, content, key), row in rows.items() if content == pb.Scan.ROWS}
                for rows in candidates
            ]
        require(found in candidates, Invariant.WHOLE, f"a copy of step {step} holds {found}: {candidates}")


def copying(world, folders):
    """Views take several pieces here, and some histories know only the last few removals."""

    def sweep_seldom(self, size):
        """As in a large table, rows that have expired keep their slots for a while."""
        if self.steps % 4 == 0:
            sweep(self, size)

    sweep = table.Table.sweep
    kept_removals = world.random.choice([1, history.KEPT_REMOVALS, history.KEPT_REMOVALS])
    root = folders.scratch.with_name("series")
    shutil.rmtree(root, ignore_errors=True)
    with (
        mock.patch.object(table, "ROW_FILE_BYTES", world.random.choice([100, 200, 1000])),
        mock.patch.object(frozen_view, "ROW_FILE_BYTES", world.random.choice([16, 2000])),
        mock.patch.object(history, "KEPT_REMOVALS", kept_removals),
        mock.patch.object(table.Table, "sweep", sweep_seldom),
        mock.patch("os.fsync"),
    ):
        _run(world, root, forgetful=kept_removals == 1)


def _run(world, root, *, forgetful):
    size, pick = world.random.randint(1, 2), world.random.choice
    lifetime = {"admit_after": pick([1, 1, 2]), "expire_after": pick([None, None, 3])}
    height, optimizer = pick([None, IDS + STEPS]), pserver.SGD(lr=1, momentum=0.5)
    options = {"placement": "hash", **lifetime, **world.storage()}
    spec = TableSpec("copied", height, 1, FLOAT, optimizer, pserver.Zeros(), **options)
    router, series = Router(spec, world.count, pb.FLOAT64), pserver.Checkpoints(root, keep=KEEP)

    def set_up(session):
        yield from session.open()
        yield from open_table(session.shards, spec.name, spec, may_create=True)

    def rank(session):
        yield from again(session.open)
        deleted_at = None
        while (step := session.step) < STEPS:
            if step % 3 == 2 and deleted_at != step:
                # A restarted rank knows a delete by its ids, so the last one tells the steps apart.
                doomed = [(step + session.seat.rank) % IDS, 3 * step % IDS, IDS + step]
                yield from insist(session, lambda: cut_delete(router, doomed, unshared))  # noqa: B023
                deleted_at = step
            ids = np.array(world.random.sample(range(IDS), pick([0, 2, 4]) if step > 1 else IDS), np.int64)
            gradient = ids, np.full((len(ids), 1), world.random.random())
            write = cut_gradients([(router, gradient, 1.0)], None, world.count, unshared)
            if (yield from outcome_of(session.write(write), session)):
                rounds.acknowledged = max(rounds.acknowledged, step + 1)
        yield from end_with(session.leave())

    def await_a_step(session, seen):
        for _ in range(20):
            if rounds.acknowledged <= min(seen, STEPS - 1):
                yield from session.shards.ask(session.shards.each())

    def check_checkpoint(step, earliest):
        client = connect([core := ShardCore(catalog(disk=world.tier), new_lineage())])
        series.load(client, step)
        rounds.check(stored_rows(core), client.step, earliest)
        drop_tables(core)
        return client.step

    def saver(session):
        yield from session.open()
        step = 0
        for _ in range(TURNS):
            yield from await_a_step(session, step)
            earliest, kills = rounds.acknowledged, world.seen["shard kill"]
            try:
                yield from save(session, NextInSeries(SeriesFolder(root), KEEP), None)
            except pserver.CheckpointError:
                assert world.seen["shard kill"] >= kills + 2, "only restarts may stop a save"
                continue
            step = check_checkpoint(None, earliest)
            manifest = read_manifest(root / series.path(step))
            world.seen["increment mid-job"] += bool(manifest.base) and step < STEPS
            world.seen["increment with removals"] += any(saved.removed for saved in manifest.tables)
            world.seen["step during a save"] += rounds.acknowledged > step + 1

    def follower(session):
        yield from session.open()
        copy, since, lives, step = {}, {}, None, 0
        for _ in range(TURNS):
            yield from await_a_step(session, step)
            reader, earliest, lives_before = Reader(session.shards), rounds.acknowledged, _lives(world)
            view = yield from reader.freeze(Wanted([spec.name], values_only=True, track=True, since=since))
            viewed, pieces = view.tables[spec.name], []
            if since and not viewed.changes_only:
                restarted = lives != _lives(world)
                assert restarted or forgetful, "a cursor has expired without a cause"
                world.seen["cursor lost to a restart" if restarted else "cursor lost to removals"] += 1
            try:
                while not view.is_read:
                    pieces += yield from view.read(unshared)
            except ViewLost as error:
                is_true = lives_before != _lives(world) if "restarted" in str(error) else "late" in str(error)
                assert is_true, f"the view was lost for another reason: {error}"
                world.seen["view lost"] += 1
            else:
                copy = _updated(copy if viewed.changes_only else {}, pieces)
                rounds.check(copy, view.step, earliest, values_only=True)
                since, lives, step = {spec.name: viewed.cursor}, lives_before, view.step
                world.seen["changes mid-job"] += viewed.changes_only and step < STEPS
            yield from reader.close()

    world.alone(set_up, mode="async")
    world.hunt_readers()
    rounds = Rounds(world)
    for me in range(size):
        start(world, rank, seat(me, size))
    for script in (saver, follower):
        world.spawn(script, {"mode": "read"}, restart=None, after=world.random.uniform(0, 30 * HOP))
    world.run()
    for step in series.steps():
        check_checkpoint(step, 0)


def _lives(world):
    return [shard.life for shard in world.shards]


def _updated(copy, pieces):
    named = [key for piece in pieces for key in piece.records["ids"].tolist()]
    require(len(set(named)) == len(named), Invariant.WHOLE, f"the changes name some ids twice: {named}")
    copy = {key: row for key, row in copy.items() if key not in named}
    for piece in pieces:
        if not piece.removed:
            rows = (row.tobytes() for row in piece.records["values"])
            copy.update(zip(piece.records["ids"].tolist(), rows, strict=True))
    return copy
