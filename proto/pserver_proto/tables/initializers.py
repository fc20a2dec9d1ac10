"""Specs of a table's first values. In a complex table, each component is drawn on its own."""

import hashlib
from dataclasses import dataclass
from typing import TypeAlias

from pserver_kernels.arrays import as_integer
from pserver_kernels.errors import BadValue
from pserver_kernels.rules import Distribution, FirstValues

from ..checks import check_fields

_LARGEST = 1e30


@dataclass(frozen=True)
class Zeros:
    """First values that are all zero."""


@dataclass(frozen=True)
class Normal:
    """First values from a normal distribution with mean 0."""

    std: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_fields(self, "std", below=_LARGEST)
        _check_seed(self)


@dataclass(frozen=True)
class Uniform:
    """First values from a uniform distribution between `low` and `high`."""

    low: float = 0.0
    high: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_fields(self, "low", "high", low=-_LARGEST, below=_LARGEST)
        if self.low > self.high:
            raise BadValue(f"Uniform: low is {self.low} and high is {self.high}, expected low <= high")
        _check_seed(self)


Initializer: TypeAlias = Zeros | Normal | Uniform
INITIALIZERS: dict[str, type[Initializer]] = {"Zeros": Zeros, "Normal": Normal, "Uniform": Uniform}


def _check_seed(init: Normal | Uniform) -> None:
    object.__setattr__(init, "seed", as_integer(init.seed, f"{type(init).__name__}: seed", high=2**64 - 1))


def reach(init: Initializer) -> float:
    """No first value has a larger magnitude. A normal draw is made of 32 bits, which bounds it."""
    if isinstance(init, Uniform):
        return max(-init.low, init.high)
    return 6.8 * init.std if isinstance(init, Normal) else 0.0


def first_values(init: Initializer, table: str) -> FirstValues:
    if isinstance(init, Zeros):
        return FirstValues()
    digest = hashlib.blake2b(init.seed.to_bytes(8, "little") + table.encode(), digest_size=8).digest()
    key = int.from_bytes(digest, "little", signed=True)
    if isinstance(init, Normal):
        return FirstValues(Distribution.NORMAL, key, 0.0, init.std)
    return FirstValues(Distribution.UNIFORM, key, init.low, init.high - init.low)
