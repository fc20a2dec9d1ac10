"""What the kernels need to know of a table: its row layout, first values and update rule."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

from .arrays import DType


class Rule(enum.IntEnum):
    """The update that a table's optimizer makes. The kernels know each by its number."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ROWWISE_ADAGRAD = 3
    ADAM = 4
    FTRL = 5


_STATE_NAMES = {
    Rule.SGD: (),
    Rule.MOMENTUM: ("u",),
    Rule.ADAGRAD: ("s",),
    Rule.ROWWISE_ADAGRAD: ("s",),
    Rule.ADAM: ("m", "v"),
    Rule.FTRL: ("n", "z"),
}


class Distribution(enum.IntEnum):
    """What a table's first values are drawn from."""

    ZEROS = 0
    NORMAL = 1
    UNIFORM = 2


class FirstValues(NamedTuple):
    """A row's first values are `offset + spread * draw(key, id, column)`, worked out in float64."""

    distribution: Distribution = Distribution.ZEROS
    key: int = 0
    """64 bits made of the seed and the table's name, as a signed integer."""
    offset: float = 0.0
    spread: float = 0.0


class Coefficients(NamedTuple):
    """The numbers of one update. Kernels round each to the table's precision before use."""

    scale: float = 1.0
    """Multiplies the summed gradient."""
    keep: float = 1.0
    """Multiplies the row before the update: `1 - lr * decay`."""
    rate: float = 0.0
    """The learning rate; for Adam, with its bias correction."""
    eps: float = 0.0
    beta1: float = 0.0
    """Also SGD's momentum."""
    beta2: float = 0.0
    rest1: float = 0.0
    """`1 - beta1`, taken before rounding."""
    rest2: float = 0.0
    l1: float = 0.0
    twice_l2: float = 0.0
    format_1: float = 0.0
    """1 selects the FTRL rule that logs of format 1 replay with, which never derives `z` from the weight."""


@dataclass(frozen=True)
class RowFormat:
    """A row as real numbers: a complex table is a real one of twice the width."""

    dtype: DType
    width: int
    rule: Rule
    first: FirstValues
    accumulator: float = 0.0
    """The first value of the sum of squares that Adagrad and FTRL keep."""

    @property
    def state_names(self) -> tuple[str, ...]:
        """The parts of the optimizer's state, which are equally wide, in the order of their columns."""
        return _STATE_NAMES[self.rule]

    @functools.cached_property
    def state_width(self) -> int:
        return 1 if self.rule == Rule.ROWWISE_ADAGRAD else self.width * len(self.state_names)

    @property
    def accumulator_width(self) -> int:
        """The leading state columns that start at `accumulator`. The others start at zero."""
        return min(self.width, self.state_width)

    @functools.cached_property
    def row_bytes(self) -> int:
        return (self.width + self.state_width) * self.dtype.itemsize
