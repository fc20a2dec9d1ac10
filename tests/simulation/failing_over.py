"""Runs the simulator's scenarios on shards with standbys, and adds some that only those need."""

import contextlib
from unittest import mock

import numpy as np

import pserver
from pserver.shard.core import feed
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_trainer.batches.bare_ids import cut_delete
from pserver_trainer.batches.pushes import cut_gradients
from pserver_trainer.batches.routing import Router
from pserver_trainer.protocol.shards import unshared
from pserver_trainer.protocol.tables import open_table

from . import scenarios
from .ledger import FLOAT, WAITS, again, outcome_of
from .pairs import PairedWorld


def churning(world, folders):
    """Writers keep copies from joining in one pass, while ids are admitted, expire and are deleted."""
    lifetime = {"admit_after": 2, "expire_after": world.random.choice([None, 3])}
    spec = TableSpec(
        "churn", None, 2, FLOAT, pserver.Adagrad(), pserver.Zeros(), **lifetime, **world.storage()
    )
    router = Router(spec, world.count, pb.FLOAT64)

    def writer(session):
        yield from again(session.open)
        yield from again(lambda: open_table(session.shards, spec.name, spec, may_create=True))
        for _ in range(20):
            ids = np.array(world.random.choices(range(12), k=4), np.int64)
            if deletes := world.random.random() < 0.2:
                write = cut_delete(router, ids, unshared)
            else:
                write = cut_gradients([(router, (ids, np.ones((4, 2))), 1.0)], None, world.count, unshared)
            yield from outcome_of(session.write(write, assign=deletes), session)

    for _ in range(4):
        scenarios.start(world, writer, {"mode": "async"}, restart=None)
    world.run()
    for pair in world.shards:
        pair.start()


def looking(world, folders):
    """Clients that only look, so that they outlive power cuts without --fsync, after which records may be lost."""

    def reader(session):
        for _ in range(60):
            with contextlib.suppress(*WAITS):
                yield from session.shards.ask(session.shards.each())

    for _ in range(3):
        scenarios.start(world, reader, {"mode": "read"}, restart=None)
    world.run()


SCENARIOS = [
    scenarios.training,
    churning,
    scenarios.asynchronous,
    scenarios.resuming,
    looking,
    scenarios.contention,
    scenarios.deleting,
    scenarios.looking_ahead,
]


def simulate_pairs(seed, folders, scenario=None):
    scenario, world = scenario or SCENARIOS[seed % len(SCENARIOS)], PairedWorld.__new__(PairedWorld)
    with (
        mock.patch("secrets.randbits", lambda bits: world.random.getrandbits(bits)),
        mock.patch.object(feed, "MAX_BYTES", (2 + seed % 3 * 10) * feed._LEAST_BYTES),
        mock.patch.object(feed, "_BATCH_BYTES", (1 + seed % 2 * 10) * feed._LEAST_BYTES),
    ):
        try:
            world.__init__(seed, folders.tier, "cached" if scenario is looking else None)
            scenario(world, folders)
        except Exception as error:
            error.add_note(
                f"in {scenario.__name__} with seed {seed} and {world.disks}, after {dict(world.seen)}"
            )
            raise
        finally:
            world.close()
    return world.seen
