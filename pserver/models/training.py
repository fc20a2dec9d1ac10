"""The synchronous training loop that every bundled model shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pserver_trainer.autograd.ops import lookup
from pserver_trainer.autograd.tensor import Array, Tensor

if TYPE_CHECKING:
    from pserver_trainer.client import Client
    from pserver_trainer.table import Table


class Step(NamedTuple):
    loss: Tensor  # summed over this rank's examples
    examples: int  # of this rank
    whole: int  # of all ranks


class Model(Protocol):
    steps_per_epoch: int  # may be 0 until the first epoch has been gone through

    def epoch(self, number: int) -> Iterator[Step]:
        """Yield a rank's share of the steps of an epoch, counted from 0, that the shards have yet to take."""

    def validate(self) -> dict[str, float] | None:
        """Measure the model on data that is set aside for choosing settings, if there is any."""


def pull_tensors(client: Client, wanted: dict[Table, Array]) -> list[Tensor]:
    """Look up several tables with one message a shard."""
    rows = client.pull(wanted)
    return [lookup(table, ids, rows=rows[table]) for table, ids in wanted.items()]


def train(client: Client, steps: Iterable[Step]) -> Iterator[Step]:
    """Push each step's gradient, scaled so that the ranks' sum is the batch's mean, and yield the step."""
    for step in steps:
        client.push(step.loss.backward(1 / step.whole))
        yield step
