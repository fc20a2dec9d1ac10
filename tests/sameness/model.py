"""What each operation must give, in plain NumPy. It knows nothing of shards and shares no code with pserver."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from tests.reference import ReferenceTable, nearest_half, real, summed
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


class ModelTable(ReferenceTable):
    """A reference table with admission, expiry, assigns and a rate per step."""

    def __init__(self, spec, first_values):
        self.spec = spec
        first = dict(zip(spec.ids.tolist(), self.nearest(first_values), strict=True))
        super().__init__(
            *spec.optimizer, first.get, spec.reduce, storage=spec.storage_dtype, table=spec.table
        )
        self.default_hyper = self.hyper
        self.waiting = {}  # For each id that is not yet admitted, the number of steps that have touched it.
        self.touched = {}  # For each stored or waiting id, the step that last touched it.
        if spec.stores_every_row:
            self.rows = dict(first)

    def nearest(self, values):
        """First values and assigns, as the table stores them."""
        storage = self.spec.storage_dtype
        return nearest_half(real(values), storage).view(values.dtype) if storage else values

    def top_k(self, queries, k):
        """Scores are summed in float64, column by column. Ties go to the lower id."""
        ids = np.array(sorted(self.rows), np.int64)
        rows, scores = real(self.read(ids.tolist())).astype(float), np.zeros((len(queries), len(ids)))
        for of_queries, of_rows in zip(real(queries).astype(float).T, rows.T, strict=True):
            scores += np.outer(of_queries, of_rows)
        order = np.argsort(-scores, kind="stable")[:, :k]
        return {"ids": ids[order], "scores": np.take_along_axis(scores, order, 1)}

    def read(self, ids):
        return self.pull(ids).astype(self.spec.dtype).reshape(len(ids), self.spec.dim)

    def push(self, parts, ranks, lr):
        """One step. `parts` are the Rows of the ranks that named this table; the other ranks count as zeros."""
        self.steps += 1
        self.hyper = self.default_hyper if lr is None else self.default_hyper | {"lr": lr}
        scale = 1 / ranks if self.reduce == "mean" else 1
        for key, gradient in summed([(rows.ids, rows.values) for rows in parts]).items():
            self.touched[key] = self.steps
            if key in self.rows or self.admit(key):
                self.apply(key, real(gradient) * scale)
        self.expire()

    def admit(self, key):
        """Count a step for an id that is not stored, and say whether that ends its wait."""
        count = self.waiting.pop(key, 0) + 1
        if count < self.spec.admit_after:
            self.waiting[key] = count
        return count >= self.spec.admit_after

    def expire(self):
        if self.spec.expire_after is None:
            return
        for key, step in list(self.touched.items()):
            if self.steps - step >= self.spec.expire_after:
                for known in (self.rows, self.state, self.waiting, self.touched):
                    known.pop(key, None)

    def assign(self, rows):
        """An assign admits its ids at once and renews their age. It keeps their optimizer state."""
        for key, row in zip(rows.ids.tolist(), self.nearest(rows.values), strict=True):
            self.rows[key] = row
            self.touched[key] = self.steps
            self.waiting.pop(key, None)

    def delete(self, ids):
        for key in ids.tolist():
            for known in (self.rows, self.state, self.waiting, self.touched):
                known.pop(key, None)
            if self.spec.stores_every_row:
                self.rows[key] = self.first(key)

    def read_state(self, ids):
        start = self.hyper.get("initial_accumulator_value", 0)
        first = {
            "SGD": {"u": 0} if self.hyper.get("momentum") else {},
            "Adagrad": {"s": start},
            "RowwiseAdagrad": {"s": start},
            "Adam": {"m": 0, "v": 0},
            "RowwiseAdam": {"m": 0, "v": 0} if self.hyper.get("betas", [0])[0] else {"v": 0},
            "FTRL": {"n": start, "z": 0},
        }[self.name]
        found = {}
        for name, value in first.items():
            part = np.empty((len(ids), self.spec.dim), self.spec.dtype)
            for row, key in zip(real(part), ids.tolist(), strict=True):
                row[:] = self.state.get(key, {}).get(name, value)
            found[name] = real(part)[:, 0] if self.name.startswith("Rowwise") and name != "m" else part
        return found

    def forget_optimizer_state(self):
        """Adam's step count and the ages start anew too. Admission counts stay."""
        self.state = {}
        self.steps = 0
        self.touched = dict.fromkeys(self.touched, 0)


@dataclass
class Checkpoint:
    """A copy of the model at one step."""

    tables: dict[str, ModelTable]
    step: int
    extra: bytes


class Model:
    """A cluster and its clients. `first_values(create)` gives the first rows of a new table's ids."""

    def __init__(self, program, first_values):
        self.program = program
        self.first_values = first_values
        self.tables = {}
        self.checkpoints = {}
        self.series = []
        self.expired = {}  # For each name that has been followed, whether its cursor has expired.
        self.step = 0

    def run(self, operation):
        """The Outcome that every rank must see."""
        result = self.perform(operation)
        return Outcome(result, self.step)

    def perform(self, operation):
        match operation:
            case Create(table):
                self.tables[table] = ModelTable(operation, self.first_values(operation))
            case Drop(table):
                del self.tables[table]
                self.expire_cursors([table])
            case Push():
                return self.push(operation)
            case Assign(table, rows):
                for rows_of_rank in rows:
                    self.tables[table].assign(rows_of_rank)
            case Import(table, rows):
                self.tables[table].assign(rows)
                return len(rows.ids)
            case Delete(table, ids):
                self.tables[table].delete(np.concatenate(ids))
            case Contains(table, ids):
                return np.array([key in self.tables[table].rows for key in ids.tolist()], bool)
            case State(table, ids):
                return self.tables[table].read_state(ids)
            case Pull(ids):
                return {table: self.tables[table].read(ids[table].tolist()) for table in ids}
            case Scan(table):
                stored = sorted(self.tables[table].rows)
                return {"ids": np.array(stored, np.int64), "values": self.tables[table].read(stored)}
            case TopK(table, queries, k):
                return self.tables[table].top_k(queries, k)
            case Count(table):
                return len(self.tables[table].rows)
            case Save(checkpoint, extra):
                self.checkpoints[checkpoint] = Checkpoint(copy.deepcopy(self.tables), self.step, extra)
            case Load(checkpoint, tables, optimizer_state):
                return self.load(self.checkpoints[checkpoint], tables, optimizer_state)
            case SaveToSeries(extra):
                self.series.append(Checkpoint(copy.deepcopy(self.tables), self.step, extra))
            case LoadFromSeries(back):
                return self.load(self.series[-1 - back], None, optimizer_state=True)
            case Elsewhere(_, operations):
                other = Model(replace(self.program, mode="async"), self.first_values)
                other.series = self.series
                return {index: other.run(each)._asdict() for index, each in enumerate(operations)}
            case Follow(table):
                expired, self.expired[table] = self.expired.get(table, False), False
                return {"expired": expired, **self.perform(Scan(table))}
            case Restart():
                self.expire_cursors(self.tables)
            case Prefetch() | FinishSave():
                pass
            case _:
                raise NotImplementedError(f"the model has no case for {operation}")
        return None

    def push(self, push):
        if not push.is_finite:
            if self.program.mode == "sync":
                self.step += 1  # A refused step uses up its number.
            return REFUSED
        self.step += 1
        for name, table in self.tables.items():
            parts = [gradients[name] for gradients in push.gradients if name in gradients]
            lr = push.lr.get(name) if isinstance(push.lr, dict) else push.lr
            if parts:
                table.push(parts, self.program.ranks, lr)
        return None

    def expire_cursors(self, names):
        self.expired |= {name: True for name in names if name in self.expired}

    def load(self, checkpoint, tables, optimizer_state):
        for saved in tables or checkpoint.tables:
            name = tables[saved] if isinstance(tables, dict) else saved
            self.expire_cursors([name])
            self.tables[name] = copy.deepcopy(checkpoint.tables[saved])
            if not optimizer_state:
                self.tables[name].forget_optimizer_state()
        if tables is None:
            self.step = checkpoint.step
        return checkpoint.extra
