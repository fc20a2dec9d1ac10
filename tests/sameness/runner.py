"""Runs operations on real shard processes, through the public API alone."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pserver
from tests.sameness.operations import (
    REFUSED,
    Assign,
    Count,
    Create,
    Drop,
    Load,
    Outcome,
    Pull,
    Push,
    Restart,
    Save,
    Scan,
)
from tests.sameness.program import TABLES
from tests.support import wait_until


def build(recipe):
    """The optimizer or initializer for a class's name and its arguments."""
    name, arguments = recipe
    return getattr(pserver, name)(**arguments)


class Rank:
    """One client, and its share of each operation."""

    def __init__(self, client, checkpoints):
        self.client = client
        self.checkpoints = checkpoints
        self.handles = {}

    def run(self, operation):
        result = self.perform(operation)
        return Outcome(result, self.client.step)

    def perform(self, operation):
        match operation:
            case Create(table):
                self.handles[table] = self.create(operation)
            case Drop(table):
                self.handles.pop(table, None)
                self.client.drop_table(table)
            case Push(gradients, lr):
                return self.push(gradients[self.client.rank], lr)
            case Assign(table, rows):
                own = rows[self.client.rank]
                self.table(table).assign(own.ids, own.values)
            case Pull(ids):
                found = self.client.pull({self.table(table): ids[table] for table in ids})
                return {table.name: rows for table, rows in found.items()}
            case Scan(table):
                return self.scan(self.table(table))
            case Count(table):
                return self.table(table).count()
            case Save(checkpoint, extra):
                if self.client.rank == 0:
                    self.client.save(self.checkpoints / checkpoint, extra=extra)
            case Load(checkpoint, tables, optimizer_state):
                path = self.checkpoints / checkpoint
                return self.client.load(path, tables=tables, optimizer_state=optimizer_state)
            case Restart():
                pass  # The runner has done it, and the client must go on by itself.
            case _:
                raise NotImplementedError(f"a rank has no case for {operation}")
        return None

    def table(self, name):
        """Handles are kept through loads and restarts. A table that a load has brought back needs a new one."""
        if name not in self.handles:
            self.handles[name] = self.client.table(name)
        return self.handles[name]

    def create(self, spec):
        return self.client.table(
            spec.table,
            height=spec.height,
            dim=spec.dim,
            dtype=spec.dtype,
            optimizer=build(spec.optimizer),
            init=build(spec.init),
            placement=spec.placement,
            reduce=spec.reduce,
            admit_after=spec.admit_after,
            expire_after=spec.expire_after,
        )

    def push(self, gradients, lr):
        by_handle = {self.table(name): (rows.ids, rows.values) for name, rows in gradients.items()}
        if isinstance(lr, dict):
            lr = {self.table(name): rate for name, rate in lr.items()}
        try:
            self.client.push(by_handle, lr=lr)
        except pserver.StepRefused:
            return REFUSED
        return None

    def scan(self, table):
        ids = np.empty(0, np.int64)
        values = np.empty((0, table.dim), table.dtype)
        for more_ids, more_values in table.scan():
            ids = np.concatenate([ids, more_ids])
            values = np.concatenate([values, more_values])
        order = np.argsort(ids)
        return {"ids": ids[order], "values": values[order]}


class Runner:
    """The shards of one configuration. They run one program after another, because starting them is slow."""

    def __init__(self, configuration, folder):
        self.configuration = configuration
        self.checkpoints = folder / "checkpoints"
        self.data_dir = folder / "data" if configuration.durable else None
        self.cluster = pserver.LocalCluster(
            configuration.shards, data_dir=self.data_dir, serve_args=configuration.serve_args
        )
        self.pids_seen = set(self.cluster.pids)
        self.ranks = []

    def close(self):
        self.cluster.close()

    @property
    def restarts(self):
        """How many processes have taken the place of an earlier one."""
        return len(self.pids_seen) - self.configuration.shards

    def connect(self, **arguments):
        return pserver.connect(
            self.cluster.addresses, step_timeout=60, **self.configuration.connect_args, **arguments
        )

    @contextlib.contextmanager
    def clients_for(self, program):
        """Clear the shards and connect the program's ranks. `run` may be called inside the block."""
        # A job starts at the step of an asynchronous load before it. This one takes that step away with it.
        with self.connect(mode="sync") as cleaner:
            for table in TABLES:
                cleaner.drop_table(table)
        with contextlib.ExitStack() as stack:
            self.ranks = []
            for rank in range(program.ranks):
                seat = {"job": f"seed-{program.seed}", "rank": rank, "world_size": program.ranks}
                client = self.connect(mode="sync", **seat) if program.mode == "sync" else self.connect()
                self.ranks.append(Rank(stack.enter_context(client), self.checkpoints))
            yield

    def run(self, operation):
        """Run an operation on all ranks at once, and give the Outcome of each."""
        if isinstance(operation, Restart):
            self.restart(operation.shard % self.configuration.shards)
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            return list(threads.map(lambda rank: rank.run(operation), self.ranks))

    def restart(self, shard):
        """A shard without a data directory comes back empty, so a checkpoint carries its tables over."""
        self.wait_for_evidence()
        if not self.configuration.durable:
            self.run(Save("restart", extra=b""))
        os.kill(self.cluster.pids[shard], signal.SIGKILL)
        self.cluster.restart(shard)
        self.pids_seen.update(self.cluster.pids)
        if not self.configuration.durable:
            self.run(Load("restart", tables=None, optimizer_state=True))

    def wait_for_evidence(self):
        wait_until(lambda: self.configuration.evidence(self))
