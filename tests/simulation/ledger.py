"""The tables that the simulator's scripts train, and the record of what was sent to them.

The table `ledger` has a row on each shard and a column for each push. A push adds a token to its own column, and
a new token whenever it is computed again, so a row tells exactly which attempts were applied, and how often.
"""

import contextlib
from collections import defaultdict

import numpy as np

import pserver
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import values_of
from pserver_trainer.batches.pulls import early_rows, fetch, pull
from pserver_trainer.batches.routing import Router
from pserver_trainer.protocol.session import ShardedWrite
from pserver_trainer.protocol.shards import Message, unshared
from pserver_trainer.protocol.tables import open_table
from pserver_trainer.tally import Tally

from .invariants import Invariant, require

STEPS, RANKS = 4, 3
FLOAT = np.dtype("float64")
WAITS = (pserver.ShardUnavailable, pserver.StepTimeout)


def sharded(world, values, fingerprint=0):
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


def _spec(world, name):
    dim = STEPS * RANKS if name == "ledger" else 1
    options = {"reduce": "sum", **world.storage("float16")}
    return TableSpec(name, world.count, dim, FLOAT, pserver.SGD(lr=1), pserver.Zeros(), **options)


def create_tables(world, session, names=("ledger", "counter")):
    for name in names:
        yield from open_table(session.shards, name, _spec(world, name), may_create=True)


class Ahead:
    """Some ids of a table, whose rows a script fetches ahead of its pulls."""

    def __init__(self, world, spec, ids):
        self.world, self.ids, self.router = world, ids, Router(spec, world.count, pb.FLOAT64)
        self.early = early_rows(self.router, ids)

    def fetch(self, session):
        """A fetch that fails leaves the rows as they were."""
        with contextlib.suppress(*WAITS):
            yield from fetch(session.shards, [self.early], unshared, Tally())

    def pull(self, session, *, plain=False):
        early, tally = None if plain else self.early, Tally()
        before = {shard: version.history for shard, version in self.early.versions.items()}
        wanted = [(self.router, self.ids)]
        (rows,) = yield from again(lambda: pull(session.shards, wanted, unshared, tally, lambda *_: early))
        if early and before:
            self.world.seen["early rows patched"] += 0 < tally.rows < len(early.plan.grouped)
            self.world.seen["history lost"] += any(early.versions[s].history != before[s] for s in before)
        return rows.copy()


def pull_rows(session, table="ledger"):
    wanted = pb.Pull(rows=[pb.Rows(table=table, count=1)])
    ids = [np.array([shard]).view(np.uint8) for shard in range(session.shards.count)]
    answers = yield from session.shards.read(
        {s: Message(pb.Request(pull=wanted), i) for s, i in enumerate(ids)}
    )
    rows = [values_of(reply.rows[0], data, FLOAT)[0] for _, (reply, data) in sorted(answers.items())]
    return np.array(rows).reshape(len(rows), STEPS, RANKS) if table == "ledger" else np.array(rows)[:, 0]


def one_row(rows):
    require((rows == rows[0]).all(), Invariant.WHOLE, f"the shards show a mixture: {rows}")
    return rows[0]


def again(start):
    """Repeat an operation that has changed nothing, or that is safe to repeat."""
    while True:
        with contextlib.suppress(*WAITS):
            return (yield from start())


def end_with(leaving):
    """A rank's last operation. If shards hold it up for too long, the process fails, and is started again."""
    try:
        yield from leaving
    except pserver.StepTimeout as error:
        raise pserver.ShardUnavailable("the process ends with an error") from error


def finish(session):
    """Finish the write that was left open, if there is one."""
    while (session.member or session.writer).pending or (session.member and session.member.postponed):
        with contextlib.suppress(pserver.OutOfSpace):
            yield from again(session.settle)


def outcome_of(operation, session):
    """False if the write is known not to be applied, True if it is known to be, and None if it was in doubt."""
    try:
        yield from operation
    except pserver.OutcomeUnknown:
        yield from finish(session)
        return None
    except (*WAITS, pserver.StepRefused):
        return False
    return True


class Ledger:
    def __init__(self, world):
        self.world, self._tokens = (
            world,
            iter(range(1024, 2048)),
        )  # Exact in float16, and none is a sum of others.
        self.sent, self.acknowledged, self.readings = defaultdict(set), {}, []
        self._ahead = defaultdict(lambda: Ahead(world, _spec(world, "ledger"), np.arange(world.count)))

    def push(self, session, step, rank, *, bad=False):
        row = np.zeros((STEPS, RANKS))
        token = row[step, rank] = next(self._tokens)
        self.sent[step, rank].add(token)
        if not bad:
            operation = session.write(sharded(self.world, {"ledger": -row, "counter": -np.ones(1)}))
        elif self.world.random.random() < 0.5:
            operation = session.refuse(BadValue("a bad batch"))
        else:
            operation = session.skip_step("a bad batch")
            self.world.seen["skip"] += 1
        outcome = yield from outcome_of(operation, session)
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
        """Most reads patch the rows of the session's earlier ones, whatever has happened since."""
        ahead = self._ahead[session]
        if self.world.random.random() < 0.3:
            yield from ahead.fetch(session)
        acknowledged = dict(self.acknowledged)
        rows = yield from ahead.pull(session, plain=self.world.random.random() < 0.3)
        row = one_row(rows.reshape(-1, STEPS, RANKS))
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
            whole = any(is_start_of(row, final, steps) for steps in range(STEPS + 1))
            require(whole, Invariant.WHOLE, f"a read showed {row}")


def is_start_of(row, final, steps):
    return (row[:steps] == final[:steps]).all() and not row[steps:].any()
