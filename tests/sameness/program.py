"""Draws a random, valid program from a seed."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.reference import DTYPES, OPTIMIZERS, random_values, real
from tests.sameness.operations import (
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
    Prefetch,
    Pull,
    Push,
    Restart,
    Rows,
    Save,
    SaveToSeries,
    Scan,
    State,
    TopK,
)

RANKS = {"async": 1, "sync": 2}
TABLES = ["a", "b", "c", "d"]
CHECKPOINTS = ["first", "second"]
EXTREME_IDS = [0, -1, 2**32, 2**63 - 1, -(2**63)]
RATES = [0.003, 0.05, 0.7]
INITS = [("Zeros", {}), ("Normal", {"std": 0.5, "seed": 1}), ("Uniform", {"low": -1, "high": 2, "seed": 2})]
LIFETIMES = [(1, None), (1, None), (1, None), (3, None), (1, 2), (2, 5), (3, 3)]
"""Pairs of `admit_after` and `expire_after`."""
LAYOUTS = [(None, "hash"), (None, "hash"), (60, "hash"), (23, "range"), (50, "range"), (2, "range")]
"""Pairs of `height` and `placement`. A height of 2 leaves one of three shards without rows."""
STORAGE_DTYPES = [None, None, "float16", "bfloat16"]
LOADS = [("all", True), ("all", False), ("some", True), ("some", False)]
"""Which tables a load restores, and whether with their optimizer state."""
KEPT = 3
"""How many checkpoints a program's series keeps."""
SERIES_EVERY = 40


@dataclass(frozen=True)
class Program:
    """All that decides a list of operations. `length` counts random choices; some make several operations."""

    seed: int
    mode: str
    length: int
    restarts: int

    @property
    def ranks(self):
        return RANKS[self.mode]

    def operations(self):
        author = Author(self.seed, self.ranks)
        return list(author.write(self.length, self.restarts, Copier(author, self.seed)))


class Author:
    """Writes one program. It remembers which tables and checkpoints exist, so that every operation is valid."""

    def __init__(self, seed, ranks):
        self.rng = np.random.default_rng(seed)
        self.ahead_rng = np.random.default_rng([seed, 1])  # Prefetches do not shift the other draws.
        self.delete_rng = np.random.default_rng([seed, 2])  # Nor do deletes.
        self.ranking_rng = np.random.default_rng([seed, 4])  # Nor do rankings.
        self.ranks = ranks
        self.optimizers = self.deck(OPTIMIZERS)
        self.dtypes = self.deck(DTYPES)
        self.storage_dtypes = self.deck(STORAGE_DTYPES)
        self.layouts = self.deck(LAYOUTS)
        self.lifetimes = self.deck(LIFETIMES)
        self.loads = self.deck(LOADS)
        self.tables = {}  # The Create of each table that exists, by name.
        self.checkpoints = {}  # What `tables` was when each checkpoint was saved.

    def write(self, length, restarts, copier):
        weights = {
            self.push: 12,
            self.empty_push: 1,
            self.refused_push: 1,
            self.assign: 2,
            self.pull: 4,
            self.scan: 2,
            self.count: 2,
            self.create: 2,
            self.drop: 1,
            self.save: 1,
            self.load: 2,
            self.load_under_another_name: 1,
        }
        choices = self.deck([method for method, weight in weights.items() for _ in range(weight)])
        # A restart takes a second or more, so their number is fixed. None is early, when there is little to lose.
        restart_at = self.shuffled(range(length // 2, length))[:restarts]

        for _ in TABLES:
            yield from self.create()
        # Until an asynchronous client has pushed, it saves the step of whichever job last had the shards.
        yield self.full_push()
        yield from self.save()
        due = defaultdict(list)
        for position in range(length):
            if self.ahead_rng.random() < 0.6:
                prefetch, pull = self.look_ahead()
                due[position + self.ahead_rng.integers(4)].append(pull)
                yield prefetch
            method = next(choices)
            yield from method()
            if self.delete_rng.random() < 0.4:
                yield from self.delete(self.delete_rng.choice(list(self.tables)).item())
            if self.ranking_rng.random() < 0.2:
                yield from self.top_k()
            yield from (pull() for pull in due[position])
            if position in restart_at:
                yield from self.restart()
            yield from copier.between_choices(position)
        yield from self.audit()

    # Each method of this group yields the operations of one choice.

    def create(self):
        """Fill a free name, or else replace a table."""
        name = self.pick([name for name in TABLES if name not in self.tables] or TABLES)
        if name in self.tables:
            yield Drop(name)
        self.tables[name] = self.random_table(name)
        yield self.tables[name]

    def drop(self):
        if len(self.tables) > 1:
            name = self.pick(self.tables)
            del self.tables[name]
            yield Drop(name)

    def push(self):
        gradients = [self.random_gradients(self.some(self.tables)) for _ in range(self.ranks)]
        rates = {name: self.pick(RATES) for name in self.some(self.tables)}
        yield Push(gradients, lr=self.pick([None, None, self.pick(RATES), rates]))

    def empty_push(self):
        yield Push([{} for _ in range(self.ranks)], lr=None)

    def refused_push(self):
        """One number of one rank is NaN, and all the others are good."""
        push = self.full_push()
        rows = self.pick(self.pick(push.gradients).values())
        numbers = real(rows.values)
        numbers.flat[self.rng.integers(numbers.size)] = np.nan
        yield push

    def assign(self):
        name = self.pick(self.tables)
        yield Assign(name, [self.random_rows(name, self.pick([0, 2, 8])) for _ in range(self.ranks)])

    def delete(self, name):
        """Look at all the table's ids afterwards, with repeats."""
        ids, rng = self.tables[name].ids, self.delete_rng
        yield Delete(name, [rng.choice(ids, rng.choice([0, 3, 12])) for _ in range(self.ranks)])
        yield Contains(name, np.concatenate([ids, rng.choice(ids, 3)]))
        yield State(name, rng.choice(ids, rng.choice([0, 40, 40])))

    def pull(self):
        yield Pull({name: self.random_ids(name, self.pick([0, 5, 30])) for name in self.some(self.tables)})

    def scan(self):
        yield Scan(self.pick(self.tables))

    def top_k(self):
        """With a query of zeros, every row ties. `k` may be more than the table has rows."""
        rng = self.ranking_rng
        name = rng.choice(list(self.tables)).item()
        queries = random_values(rng, (3, self.tables[name].dim), self.tables[name].dtype)
        queries[0] = 0
        yield TopK(name, queries, k=int(rng.choice([1, 5, 70])))

    def count(self):
        yield Count(self.pick(self.tables))

    def save(self):
        checkpoint = self.pick(CHECKPOINTS)
        self.checkpoints[checkpoint] = dict(self.tables)
        yield Save(checkpoint, extra=self.rng.bytes(4))

    def load(self):
        scope, optimizer_state = next(self.loads)
        checkpoint = self.pick(self.checkpoints)
        saved = self.checkpoints[checkpoint]
        chosen = None if scope == "all" else self.some(saved) or [self.pick(saved)]
        for name in chosen or saved:
            # A load refuses a table that has since been made again with another spec.
            if name in self.tables and self.tables[name] is not saved[name]:
                yield Drop(name)
            self.tables[name] = saved[name]
        yield Load(checkpoint, chosen, optimizer_state)

    def load_under_another_name(self):
        """The copy is only scanned, since the first values of its unseen ids would be those of its new name."""
        checkpoint = self.pick(self.checkpoints)
        yield Load(checkpoint, {self.pick(self.checkpoints[checkpoint]): "renamed"}, optimizer_state=True)
        yield Scan("renamed")
        yield Drop("renamed")

    def restart(self):
        """Kill just after a step, which the shard may not have applied. Look before a load can hide the harm."""
        while len(self.tables) < len(TABLES):
            yield from self.create()
        prefetch, pull = self.look_ahead()
        yield prefetch
        for _ in range(3):
            for name in self.tables:
                yield from self.delete(name)
            yield self.full_push()
        yield Restart(shard=int(self.rng.integers(60)))
        yield pull()
        yield from self.audit()

    def audit(self):
        """Read every row, then step and read again, which shows optimizer state, admission counts and ages."""
        yield from map(Scan, self.tables)
        for _ in range(2):
            yield self.full_push()
        yield from map(Scan, self.tables)

    # The parts of operations.

    def random_table(self, name):
        admit_after, expire_after = next(self.lifetimes)
        height, placement = next(self.layouts)
        if height is None:
            ids = np.concatenate([EXTREME_IDS, self.rng.integers(-(2**63), 2**63, size=40)])
        else:
            ids = np.arange(height)
        return Create(
            table=name,
            height=height,
            dim=self.pick([1, 3, 8, 19]),
            dtype=next(self.dtypes),
            optimizer=next(self.optimizers),
            init=self.pick(INITS),
            placement=placement,
            reduce=self.pick(["mean", "sum"]),
            admit_after=admit_after,
            expire_after=expire_after,
            storage_dtype=next(self.storage_dtypes),
            ids=ids,
        )

    def look_ahead(self):
        """A Prefetch, and what makes its Pull later, of the tables that still have the same spec then."""
        tables, rng = dict(self.tables), self.ahead_rng
        ids = {name: rng.choice(table.ids, rng.choice([0, 5, 30, 30])) for name, table in tables.items()}
        return Prefetch(ids), lambda: Pull(
            {name: ids[name] for name in ids if self.tables.get(name) is tables[name]}
        )

    def full_push(self, rows=20, ranks=None):
        """A push in which every rank has rows for every table."""
        gradients = [
            {name: self.random_rows(name, rows) for name in self.tables} for _ in range(ranks or self.ranks)
        ]
        return Push(gradients, lr=None)

    def random_gradients(self, names):
        return {name: self.random_rows(name, self.pick([0, 1, 6, 25])) for name in names}

    def random_rows(self, name, count):
        table = self.tables[name]
        return Rows(self.random_ids(name, count), random_values(self.rng, (count, table.dim), table.dtype))

    def random_ids(self, name, count):
        return self.rng.choice(self.tables[name].ids, size=count)

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def some(self, options):
        return [option for option in options if self.rng.random() < 0.7]

    def deck(self, options):
        """Endless random options. Each comes once before any comes again, so a short program has them all."""
        while True:
            yield from self.shuffled(options)

    def shuffled(self, options):
        return [options[index] for index in self.rng.permutation(len(options))]


class Copier(Author):
    """Adds imports, a series and readers of changes to an author's program. It has draws of its own."""

    def __init__(self, author, seed):
        super().__init__([seed, 3], author.ranks)
        self.tables = author.tables
        self.suffixes = self.deck([".npy", ".safetensors"])
        self.shard_counts = self.deck([1, 2, 3, 5])

    def between_choices(self, position):
        if self.rng.random() < 0.1:
            yield from self.import_rows()
        if self.rng.random() < 0.35:
            yield Follow(self.pick(self.tables))
        if position % SERIES_EVERY == SERIES_EVERY // 2:
            yield from self.series()

    def import_rows(self):
        name = self.pick(self.tables)
        table = self.tables[name]
        ids = self.rng.permutation(table.ids)[: self.pick([1, 4, 9])]
        yield Import(
            name, Rows(ids, random_values(self.rng, (len(ids), table.dim), table.dtype)), next(self.suffixes)
        )

    def series(self):
        """A load makes the next save a full one, so these come in a row. Each is then looked at on other shards."""
        for wait in (self.pick([True, False]), False, True, self.pick([True, False])):
            yield SaveToSeries(self.rng.bytes(4), wait)
            yield from self.change_a_little()
            if not wait:
                yield FinishSave()
            yield from map(Follow, self.tables)
        for back in range(KEPT):
            states = [State(name, table.ids) for name, table in self.tables.items()]
            scans, push = [*map(Scan, self.tables)], self.full_push(ranks=1)
            yield Elsewhere(next(self.shard_counts), [LoadFromSeries(back), *scans, *states, push, *scans])
        yield LoadFromSeries(self.pick(range(KEPT)))
        yield from self.audit()

    def change_a_little(self):
        """Some rows stay as they are, so that they must come from an earlier checkpoint, or expire."""
        yield self.full_push(rows=6)
        for name in self.some(self.tables):
            yield Delete(name, [self.random_ids(name, 4) for _ in range(self.ranks)])
        yield from self.pick([self.assign, self.import_rows, self.refused_push])()
        yield self.full_push(rows=3)
