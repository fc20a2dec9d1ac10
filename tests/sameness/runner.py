"""Runs operations on real shard processes, through the public API alone."""

import contextlib
import json
import os
import signal
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import numpy as np
import pytest
from safetensors.numpy import save_file

import pserver
from pserver_trainer.move.progress import Progress
from pserver_trainer.move.running import move
from pserver_trainer.transport.credentials import Credentials
from tests import direct
from tests.sameness.operations import (
    REFUSED,
    Assign,
    Contains,
    Count,
    Create,
    Delete,
    Drop,
    Elsewhere,
    FinishSave,
    Follow,
    Import,
    Load,
    LoadFromSeries,
    Outcome,
    Prefetch,
    Pull,
    Push,
    Restart,
    Save,
    SaveToSeries,
    Scan,
    State,
    TopK,
)
from tests.sameness.program import KEPT, TABLES
from tests.support import wait_until


def build(recipe):
    """The optimizer or initializer for a class's name and its arguments."""
    name, arguments = recipe
    return getattr(pserver, name)(**arguments)


def write_rows(path, rows):
    if path.suffix == ".safetensors":
        pairs = np.stack([rows.values.real, rows.values.imag], axis=-1)
        save_file({"ids": rows.ids, "weights": pairs if np.iscomplexobj(rows.values) else rows.values}, path)
    else:
        records = np.empty(
            len(rows.ids), [("ids", np.int64), ("weights", rows.values.dtype, rows.values.shape[1:])]
        )
        records["ids"], records["weights"] = rows.ids, rows.values
        np.save(path, records)


class Series:
    """A series in a store in memory, whose saves can be held between their freeze and their first read."""

    def __init__(self, seen):
        self.store, self.root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
        self.checkpoints = pserver.Checkpoints(self.root, keep=KEPT)
        self.steps, self.seen = [], seen
        self.future, self.gate = None, threading.Event()

    @contextlib.contextmanager
    def opened(self):
        def make_folder(store, *arguments, **options):
            self.gate.wait()
            return makedirs(store, *arguments, **options)

        makedirs = type(self.store).makedirs
        with mock.patch.object(type(self.store), "makedirs", make_folder):
            try:
                yield
            finally:
                self.gate.set()

    def save(self, client, extra, wait):
        self.gate.set() if wait else self.gate.clear()
        self.future = self.checkpoints.save(client, extra=extra, wait=wait)
        self.steps.append(client.step)
        if wait:
            self.note_last("waited")

    def finish(self):
        assert not self.future.done()
        self.gate.set()
        self.future.result()
        self.note_last("beside training")

    def note_last(self, how):
        manifest = json.loads(self.store.cat_file(f"{self.checkpoints.path(self.steps[-1])}/manifest.json"))
        self.seen[f"{'increment' if 'base' in manifest else 'full'} {how}"] += 1
        for table in manifest["tables"]:
            self.seen.update(key for key in ("removed", "removed_waiting") if table.get(key))


class Rank:
    """One client, and its share of each operation."""

    def __init__(self, client, checkpoints, series, look_ahead, disk_dir):
        self.client = client
        self.look_ahead = look_ahead
        self.disk_dir = disk_dir  # If there is one, every table is on the disk tier.
        self.checkpoints = checkpoints
        self.series = series
        self.handles = {}
        self.copies = {}  # For each name that has been followed, its cursor and its rows by id.
        self.distinct_rows = 0  # What the pulls would have fetched without looking ahead.
        self.background_pushes = 0
        self.paths = []  # Those of the last scan, which reaches every shard.

    def run(self, operation):
        if self.look_ahead and isinstance(operation, Push) and operation.is_finite:
            # Asking for the step would wait. The next operation meets the push under way, and shows the true step.
            step = self.client.step
            self.start_push(operation)
            return Outcome(None, step + 1)
        result = self.perform(operation)
        return Outcome(result, self.client.step)

    def perform(self, operation):
        match operation:
            case Create(table):
                self.handles[table] = self.create(operation)
            case Drop(table):
                self.handles.pop(table, None)
                self.client.drop_table(table)
            case Push():
                return self.push(operation)
            case Assign(table, rows):
                own = rows[self.client.rank]
                self.table(table).assign(own.ids, own.values)
            case Import(table, _, suffix):
                return self.client.import_rows(self.table(table), self.checkpoints.with_suffix(suffix))
            case Delete(table, ids):
                self.table(table).delete(ids[self.client.rank])
            case Contains(table, ids):
                return self.table(table).contains(ids)
            case State(table, ids):
                return self.table(table).state(ids)
            case Prefetch(ids):
                if self.look_ahead:
                    self.client.prefetch({self.table(table): ids[table] for table in ids})
            case Pull(ids):
                self.distinct_rows += sum(len(set(batch)) for batch in ids.values())
                found = self.client.pull({self.table(table): ids[table] for table in ids})
                return {table.name: rows for table, rows in found.items()}
            case Scan(table):
                return self.scan(self.table(table))
            case TopK(table, queries, k):
                ids, scores = self.table(table).top_k(queries, k)
                return {"ids": ids, "scores": scores}
            case Count(table):
                return self.table(table).count()
            case Save(checkpoint, extra):
                if self.client.rank == 0:
                    self.client.save(self.checkpoints / checkpoint, extra=extra)
            case Load(checkpoint, tables, optimizer_state):
                path = self.checkpoints / checkpoint
                return self.client.load(path, tables=tables, optimizer_state=optimizer_state)
            case SaveToSeries(extra, wait):
                if self.client.rank == 0:
                    self.series.save(self.client, extra, wait)
            case FinishSave():
                if self.client.rank == 0:
                    self.series.finish()
            case LoadFromSeries(back):
                return self.series.checkpoints.load(
                    self.client, self.series.steps[-1 - back] if back else None
                )
            case Elsewhere(shards, operations):
                with direct.connect(direct.new_cores(shards, self.disk_dir)) as client:
                    other = Rank(
                        client, self.checkpoints, self.series, look_ahead=False, disk_dir=self.disk_dir
                    )
                    return {index: other.run(each)._asdict() for index, each in enumerate(operations)}
            case Follow(table):
                return self.follow(self.table(table))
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
            storage_dtype=spec.storage_dtype,
            tier="disk" if self.disk_dir else "memory",
        )

    def start_push(self, push):
        gradients, lr = push.gradients[self.client.rank], push.lr
        by_handle = {self.table(name): (rows.ids, rows.values) for name, rows in gradients.items()}
        if isinstance(lr, dict):
            lr = {self.table(name): rate for name, rate in lr.items()}
        future = self.client.push(by_handle, lr=lr, wait=not self.look_ahead)
        self.background_pushes += future is not None
        return future

    def push(self, push):
        try:
            if future := self.start_push(push):
                future.result()
        except pserver.StepRefused:
            return REFUSED
        return None

    def follow(self, table):
        cursor, rows = self.copies.get(table.name, (None, {}))
        try:
            changes, expired = table.changes(cursor), False
        except pserver.CursorExpired:
            changes, expired, rows = table.changes(), True, {}
        named = []
        for ids, values, removed in changes:
            named += [*ids.tolist(), *removed.tolist()]
            rows.update(zip(ids.tolist(), values, strict=True))
            for key in removed.tolist():
                self.series.seen["removal followed"] += rows.pop(key, None) is not None
        assert len(set(named)) == len(named)
        self.series.seen["expired cursor"] += expired
        self.series.seen["rows kept by a follower"] += bool(rows.keys() - named)
        self.copies[table.name] = changes.cursor, rows
        values = np.array([rows[key] for key in sorted(rows)], table.dtype).reshape(len(rows), table.dim)
        return {"expired": expired, "ids": np.array(sorted(rows), np.int64), "values": values}

    def scan(self, table):
        ids = np.empty(0, np.int64)
        values = np.empty((0, table.dim), table.dtype)
        for more_ids, more_values in table.scan():
            ids = np.concatenate([ids, more_ids])
            values = np.concatenate([values, more_values])
        self.paths = self.client.stats()["transports"]
        order = np.argsort(ids)
        return {"ids": ids[order], "values": values[order]}


class Runner:
    """The shards of one configuration. They run one program after another, because starting them is slow."""

    def __init__(self, configuration, folder):
        self.configuration = configuration
        self.checkpoints = folder / "checkpoints"
        self.data_dir = folder / "data" if configuration.durable else None
        self.disk_dir = folder / "rows" if configuration.on_disk else None
        flags = [f"--disk-dir={self.disk_dir}"] if self.disk_dir else []
        self.cluster = pserver.LocalCluster(
            configuration.shards,
            data_dir=self.data_dir,
            serve_args=[*configuration.serve_args, *flags],
            standbys=configuration.standbys,
        )
        self.pids_seen = set(self.cluster.pids)
        self.program = self.clients = None
        self.left = []  # The clusters that have moved. Their shards tell the clients where to.
        self.ranks = []
        self.seen = Counter()  # What the series and the followers have met.

    def close(self):
        for cluster in [*self.left, self.cluster]:
            cluster.close()

    @property
    def restarts(self):
        """How many processes have taken the place of an earlier one. A move counts as one."""
        return len(self.pids_seen) - self.configuration.shards + len(self.left)

    def connect(self, **arguments):
        return pserver.connect(
            self.cluster.addresses, step_timeout=60, **self.configuration.connect_args, **arguments
        )

    def take_seat(self, rank, world_size):
        """A client that stays open until the program ends."""
        seat = {"mode": "sync", "job": f"seed-{self.program.seed}", "rank": rank, "world_size": world_size}
        arguments = seat | {"resize": self.configuration.resize} if self.program.mode == "sync" else {}
        return self.clients.enter_context(self.connect(**arguments))

    @contextlib.contextmanager
    def clients_for(self, program):
        """Clear the shards and connect the program's ranks. `run` may be called inside the block."""
        # A job starts at the step of an asynchronous load before it. This one takes that step away with it.
        with self.connect(mode="sync") as cleaner:
            for table in TABLES:
                cleaner.drop_table(table)
        with contextlib.ExitStack() as stack:
            self.program, self.clients = program, stack
            self.ranks, series = [], Series(self.seen)
            for rank in range(program.ranks):
                client = self.take_seat(rank, program.ranks)
                self.ranks.append(
                    Rank(client, self.checkpoints, series, self.configuration.look_ahead, self.disk_dir)
                )
            with series.opened():
                yield

    def run(self, operation):
        """Run an operation on all ranks at once, and give the Outcome of each."""
        if isinstance(operation, Restart) and self.configuration.moves:
            self.move()
        elif isinstance(operation, Restart):
            self.restart(operation.shard % self.configuration.shards)
        if isinstance(operation, Import):
            write_rows(self.checkpoints.with_suffix(operation.suffix), operation.rows)
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            return list(threads.map(lambda rank: rank.run(operation), self.ranks))

    def restart(self, shard):
        """A shard without a data directory comes back empty, so a checkpoint carries its tables over."""
        assert len({rank.client.step for rank in self.ranks}) == 1  # This waits for pushes in the background.
        self.wait_for_evidence()
        comes_back_empty = not (self.configuration.durable or self.configuration.standbys)
        if comes_back_empty:
            self.run(Save("restart", extra=b""))
        resizes = self.configuration.resize and self.program.mode == "sync"
        if resizes:
            self.take_seat(0, len(self.ranks) + 1)
            with pytest.raises(pserver.JobConflict):
                self.ranks[0].client.skip_step("this rank has been fenced out")
        os.kill(self.cluster.pids[shard], signal.SIGKILL)
        (self.cluster.promote if self.configuration.standbys else self.cluster.restart)(shard)
        self.pids_seen.update(self.cluster.pids)
        for number, rank in enumerate(self.ranks) if resizes else ():
            rank.client, rank.handles = self.take_seat(number, len(self.ranks)), {}
        if comes_back_empty:
            self.run(Load("restart", tables=None, optimizer_state=True))

    def move(self):
        """Pushes in the background may be under way."""
        self.left.append(old := self.cluster)
        self.cluster = pserver.LocalCluster(len(old.pids) % 3 + 1, serve_args=self.configuration.serve_args)
        move(old.addresses, self.cluster.addresses, Credentials.resolve(), 60, Progress())

    def wait_for_evidence(self):
        wait_until(lambda: self.configuration.evidence(self))
