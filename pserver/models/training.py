"""The synchronous training loop that every bundled model shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from pserver import Client, Table
from pserver.autograd import Tensor, lookup
from pserver.models.arrays import Array
from pserver.models.findings import Findings
from pserver.models.recipe import Recipe


class Step(NamedTuple):
    """One rank's share of a batch, after its forward pass."""

    loss: Tensor  # summed over this rank's examples
    examples: int  # of this rank
    whole: int  # of all ranks


class Model(Protocol):
    """What the training loop needs of a model."""

    steps_per_epoch: int  # may be 0 until the first epoch has been gone through

    def epoch(self, number: int) -> Iterator[Step]:
        """Yield a rank's share of the steps of an epoch, counted from 0, that the shards have yet to take."""

    def validate(self) -> dict[str, float] | None:
        """Measure the model on data that is set aside for choosing settings, if there is any."""


class Task(Protocol):
    """A model together with its data: what `train kge` and `train ctr` each read, build and measure."""

    findings: Findings  # of the check of every row, and empty if that was left out
    names: dict[str, list[str]]  # what a graph keeps in names.json
    table_names: tuple[str, ...]

    def recipe(self, trainers: int) -> Recipe: ...

    def build(self, client: Client, tag: str) -> Model:
        """Create or attach the model's tables, and give them the run's tag."""

    def measure(self) -> tuple[dict[str, Any], Findings]:
        """The built model's metrics, and the same as text for people."""


def pull_tensors(client: Client, wanted: dict[Table, Array]) -> list[Tensor]:
    """Look up several tables with one message per shard."""
    rows = client.pull(wanted)
    return [lookup(table, ids, rows=rows[table]) for table, ids in wanted.items()]


def train(client: Client, steps: Iterable[Step]) -> Iterator[Step]:
    """Push each step's gradient, scaled so that the ranks' sum is the batch's mean, and yield the step."""
    for step in steps:
        client.push(step.loss.backward(1 / step.whole))
        yield step
