"""A run's learning curve. It is saved inside each checkpoint, so that the two rewind together."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

_MOST_POINTS = 128


@dataclass
class History:
    """The losses and the validation results of a run so far.

    Losses are sums over one rank's examples, each beside the number of those examples.
    """

    epochs: list[dict[str, Any]] = field(default_factory=list)
    running: list[float] = field(default_factory=lambda: [0, 0.0, 0])  # an epoch, its loss, its examples
    span: int = 1  # the steps of one point, doubled whenever the points would be too many
    points: list[list[float]] = field(default_factory=list)

    @classmethod
    def from_bytes(cls, data: bytes) -> History:
        return cls(**json.loads(data))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def loss(self, epoch: int) -> float | None:
        """The mean of the current epoch so far, or None if none of its steps was seen."""
        number, loss, examples = self.running
        return loss / examples if number == epoch else None

    def add_step(self, epoch: int, step: int, loss: float, examples: int) -> None:
        """Count the step that brought the run to `step`."""
        _, loss_before, examples_before = self.running if self.running[0] == epoch else (epoch, 0.0, 0)
        self.running = [epoch, loss_before + loss, examples_before + examples]
        while step > self.span * _MOST_POINTS:
            pairs = (self.points[i : i + 2] for i in range(0, len(self.points), 2))
            self.points = [[sum(column) for column in zip(*pair, strict=True)] for pair in pairs]
            self.span *= 2
        while step > self.span * len(self.points):
            self.points.append([0.0, 0])
        self.points[-1][0] += loss
        self.points[-1][1] += examples

    def has_ended(self, epoch: int) -> bool:
        return bool(self.epochs) and self.epochs[-1]["epoch"] >= epoch

    def end_epoch(self, epoch: int, step: int, valid: dict[str, float] | None) -> None:
        self.epochs.append({"epoch": epoch, "step": step, "loss": self.loss(epoch), "valid": valid})

    def best(self) -> dict[str, Any] | None:
        """The first epoch with the best validation figure, if any has such a figure."""
        validated = [each for each in self.epochs if each["valid"]]
        return max(validated, key=lambda each: each["valid"]["mrr"], default=None)

    def curve(self, step: int) -> list[tuple[int, float]]:
        """(Last step, mean loss) of each span, for a run that has reached `step`."""
        return [
            (min(number * self.span, step), loss / examples)
            for number, (loss, examples) in enumerate(self.points, 1)
            if examples
        ]
