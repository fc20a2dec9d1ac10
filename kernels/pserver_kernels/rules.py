"""What the kernels need to know of a table: its row layout, first values and update rule."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arrays import DType


class Rule(enum.IntEnum):
    """The update that a table's optimizer makes. The kernels know each by its number."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ROWWISE_ADAGRAD = 3
    ADAM = 4
    FTRL = 5
    ROWWISE_ADAM = 6
    ROWWISE_ADAM_WITHOUT_MOMENTUM = 7


_STATE_NAMES = {
    Rule.SGD: (),
    Rule.MOMENTUM: ("u",),
    Rule.ADAGRAD: ("s",),
    Rule.ROWWISE_ADAGRAD: ("s",),
    Rule.ADAM: ("m", "v"),
    Rule.FTRL: ("n", "z"),
    Rule.ROWWISE_ADAM: ("m", "v"),
    Rule.ROWWISE_ADAM_WITHOUT_MOMENTUM: ("v",),
}
_ROWWISE = (Rule.ROWWISE_ADAGRAD, Rule.ROWWISE_ADAM, Rule.ROWWISE_ADAM_WITHOUT_MOMENTUM)
SUMS_OF_SQUARES = frozenset("svn")
"""The names of the parts of the state that are never negative."""


class Storage(enum.IntEnum):
    """How a table keeps its values. The kernels know each by its number."""

    EXACT = 0
    FLOAT16 = 1
    BFLOAT16 = 2


HALF_DTYPES: dict[Storage, DType] = {Storage.FLOAT16: np.dtype("<f2"), Storage.BFLOAT16: np.dtype("<u2")}
"""NumPy has no bfloat16, so an array of uint16 holds its bits."""
LARGEST_HALVES = {Storage.FLOAT16: 65504.0, Storage.BFLOAT16: float.fromhex("0x1.fep127")}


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
    storage: Storage = Storage.EXACT

    @functools.cached_property
    def stored_dtype(self) -> DType:
        """That of the values as they are kept. The state and all arithmetic have `dtype`."""
        return HALF_DTYPES.get(self.storage, self.dtype)

    @property
    def state_names(self) -> tuple[str, ...]:
        """The parts of the optimizer's state, in the order of their columns."""
        return _STATE_NAMES[self.rule]

    @property
    def rowwise_name(self) -> str | None:
        """The part that has one number per row, if there is one. It is the last."""
        return self.state_names[-1] if self.rule in _ROWWISE else None

    @functools.cached_property
    def state_columns(self) -> dict[str, slice]:
        return {
            name: slice(k * self.width, k * self.width + (1 if name == self.rowwise_name else self.width))
            for k, name in enumerate(self.state_names)
        }

    @functools.cached_property
    def state_width(self) -> int:
        return max((columns.stop for columns in self.state_columns.values()), default=0)

    @property
    def accumulator_width(self) -> int:
        """The leading state columns that start at `accumulator`. The others start at zero."""
        return min(self.width, self.state_width)

    @functools.cached_property
    def state_offset(self) -> int:
        """The bytes of a row's values, and of the padding that aligns any state after them."""
        size = self.width * self.stored_dtype.itemsize
        return size + (-size % self.dtype.itemsize if self.state_width else 0)

    @functools.cached_property
    def row_bytes(self) -> int:
        return self.state_offset + self.state_width * self.dtype.itemsize
