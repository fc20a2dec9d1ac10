"""The operations of a program, as plain records. None depends on how the cluster is set up."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

REFUSED = "refused"
"""The result of a push that raised StepRefused."""


class Outcome(NamedTuple):
    """What one rank sees of an operation: what it returned, and `client.step` afterwards."""

    result: object
    step: int


@dataclass
class Rows:
    """One row of values per id. Ids may repeat, and there may be none."""

    ids: np.ndarray
    values: np.ndarray

    def __repr__(self):
        return f"Rows({self.ids.tolist()})"


class Operation:
    """One thing that a program does. All ranks finish it before any starts the next."""


@dataclass
class Create(Operation):
    """Create a table. `optimizer` and `init` are each a class's name and its arguments."""

    table: str
    height: int | None
    dim: int
    dtype: str
    optimizer: tuple[str, dict]
    init: tuple[str, dict]
    placement: str
    reduce: str
    admit_after: int
    expire_after: int | None
    storage_dtype: str | None
    ids: np.ndarray = field(repr=False)
    """Every id that the program may use in this table."""

    @property
    def stores_every_row(self):
        return self.height is not None and self.admit_after == 1 and self.expire_after is None


@dataclass
class Drop(Operation):
    """Remove a table."""

    table: str


@dataclass
class Push(Operation):
    """One step. `gradients` has one dict per rank, by table. `lr` is None, a number, or a dict by table."""

    gradients: list[dict[str, Rows]]
    lr: float | dict[str, float] | None

    @property
    def is_finite(self):
        return all(np.isfinite(rows.values).all() for rank in self.gradients for rows in rank.values())


@dataclass
class Assign(Operation):
    """Set rows of a table. `rows` has one entry per rank."""

    table: str
    rows: list[Rows]


@dataclass
class Import(Operation):
    """Set rows of a table from a file with this suffix, which every rank reads. Gives their number."""

    table: str
    rows: Rows
    suffix: str


@dataclass
class Delete(Operation):
    """Make ids of a table read as new. `ids` has one array per rank."""

    table: str
    ids: list[np.ndarray]


@dataclass
class Contains(Operation):
    """Gives whether each id has a stored row."""

    table: str
    ids: np.ndarray


@dataclass
class State(Operation):
    """Gives the optimizer's state for some ids, as an array per name."""

    table: str
    ids: np.ndarray


@dataclass
class Pull(Operation):
    """Read some ids of some tables, in one call. Gives an array per table."""

    ids: dict[str, np.ndarray]


@dataclass
class Prefetch(Operation):
    """Announce the ids of a later Pull, which must change nothing. Only clients that look ahead make the call."""

    ids: dict[str, np.ndarray]


@dataclass
class Scan(Operation):
    """Read all the stored rows of a table. Gives their `ids`, in ascending order, and their `values`."""

    table: str


@dataclass
class TopK(Operation):
    """Gives, for each query, the `ids` and `scores` of the stored rows with the `k` largest inner products."""

    table: str
    queries: np.ndarray = field(repr=False)
    k: int


@dataclass
class Count(Operation):
    """Gives the number of rows that a table stores."""

    table: str


@dataclass
class Save(Operation):
    """Write a checkpoint, in place of any with the same name."""

    checkpoint: str
    extra: bytes


@dataclass
class Load(Operation):
    """Restore some tables of a checkpoint, or with `tables=None` all of it. A dict renames. Gives its `extra`."""

    checkpoint: str
    tables: list[str] | dict[str, str] | None
    optimizer_state: bool


@dataclass
class SaveToSeries(Operation):
    """Add a checkpoint to the program's series. Without `wait`, it reads no row before the next FinishSave."""

    extra: bytes
    wait: bool


@dataclass
class FinishSave(Operation):
    """Let the save that is under way read its rows, and wait for it."""


@dataclass
class LoadFromSeries(Operation):
    """Restore the save that came `back` saves before the series' last. Gives its `extra`."""

    back: int


@dataclass
class Elsewhere(Operation):
    """Run operations with one asynchronous client of new shards, which share only the series. Gives their Outcomes."""

    shards: int
    operations: list[Operation]


@dataclass
class Follow(Operation):
    """Update a copy of a table by its changes. Gives it as Scan does, and whether its cursor had `expired`."""

    table: str


@dataclass
class Restart(Operation):
    """Kill a shard and bring it back, which must change nothing. `shard` is taken modulo the shard count."""

    shard: int
