"""Everything that defines a table."""

import dataclasses
import functools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from pserver_kernels.arrays import TABLE_DTYPES, DType, as_integer, real_dtype
from pserver_kernels.rules import RowFormat

from .. import shard_pb2 as pb
from ..checks import from_setting, to_setting
from ..limits import MAX_DIM, check_name
from .initializers import INITIALIZERS, Initializer, first_values
from .optimizers import OPTIMIZERS, Optimizer, check_precision


@dataclass(frozen=True)
class TableSpec:
    name: str
    height: int | None
    dim: int
    dtype: DType
    optimizer: Optimizer
    init: Initializer
    sections: tuple[int, ...] | None = None
    reduce: str = "mean"
    placement: str = "range"
    admit_after: int = 1
    expire_after: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "the table's name")
        self._set("dtype", self._checked_dtype())
        self._set("dim", as_integer(self.dim, f"{self}: dim", 1, MAX_DIM))
        self._set("admit_after", as_integer(self.admit_after, f"{self}: admit_after", 1, 2**62))
        if self.height is not None:
            self._set("height", as_integer(self.height, f"{self}: height"))
        if self.expire_after is not None:
            self._set("expire_after", as_integer(self.expire_after, f"{self}: expire_after", 1, 2**62))
        for name, kinds in (("optimizer", OPTIMIZERS), ("init", INITIALIZERS)):
            if type(getattr(self, name)) not in kinds.values():
                raise TypeError(
                    f"{self}: {name} is {getattr(self, name)!r}, expected one of {', '.join(kinds)}"
                )
        check_precision(self.optimizer, self.precision, str(self))
        for name, choices in (("reduce", ("mean", "sum")), ("placement", ("range", "hash"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{self}: {name} is {getattr(self, name)!r}, expected one of {choices}")
        if self.height is None:
            self._set("placement", "hash")
        if self.sections is not None:
            sections = tuple(as_integer(h, f"{self}: sections[{i}]") for i, h in enumerate(self.sections))
            if sum(sections) != self.height:
                raise ValueError(
                    f"{self}: sections sum to {sum(sections)}, expected the height, {self.height}"
                )
            self._set("sections", sections)

    def __str__(self) -> str:
        return f"table {self.name!r}"

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _checked_dtype(self) -> DType:
        given: Any = self.dtype
        try:
            if given is not None and np.dtype(given) in TABLE_DTYPES:
                return np.dtype(given)  # type: ignore[no-any-return]
        except (TypeError, SyntaxError):
            pass
        raise ValueError(f"{self}: dtype is {given!r}, expected one of {', '.join(map(str, TABLE_DTYPES))}")

    @functools.cached_property
    def precision(self) -> DType:
        return real_dtype(self.dtype)

    @functools.cached_property
    def row_format(self) -> RowFormat:
        return RowFormat(
            self.precision,
            self.dim * (self.dtype.itemsize // self.precision.itemsize),
            self.optimizer._rule,
            first_values(self.init, self.name),
            getattr(self.optimizer, "initial_accumulator_value", 0.0),
        )

    @functools.cached_property
    def gradient_limit(self) -> float:
        """A gradient must be smaller than this for its square to be finite."""
        return math.ldexp(1.0, np.finfo(self.precision).maxexp // 2)

    @property
    def is_dense(self) -> bool:
        """Whether every row is stored from the start, rather than at its first push."""
        return self.height is not None and self.admit_after == 1 and self.expire_after is None

    def section_heights(self, shards: int) -> tuple[int, ...]:
        if self.sections is None:
            each, extra = divmod(2**64 if self.height is None else self.height, shards)
            return tuple(each + (shard < extra) for shard in range(shards))
        if len(self.sections) != shards:
            raise ValueError(
                f"{self}: there are {len(self.sections)} sections, expected one a shard: {shards}"
            )
        return self.sections

    def spec_hash(self, shards: int) -> int:
        """Stands for all that decides where a row goes and how its bytes are read. Logs hold it, so it is fixed."""
        facts = self.height, self.dim, self.dtype.name, self.placement, *self.section_heights(shards)
        return zlib.crc32(" ".join(map(str, facts)).encode()) | 1

    def differences(self, wanted: "TableSpec", shards: int) -> str:
        """How `wanted` differs from this spec, the learning rate aside; empty if it does not."""
        mine, theirs = self._comparable(shards), wanted._comparable(shards)
        if type(self.optimizer) is type(wanted.optimizer):
            mine["optimizer"] = dataclasses.replace(self.optimizer, lr=wanted.optimizer.lr)
        if self.height != wanted.height:
            del mine["sections"]
        return "; ".join(
            f"{key} is {mine[key]}, not {theirs[key]}" for key in mine if mine[key] != theirs[key]
        )

    def _comparable(self, shards: int) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values | {"sections": self.section_heights(shards)}

    def to_message(self) -> pb.TableSpec:
        return pb.TableSpec(
            name=self.name,
            height=self.height,
            dim=self.dim,
            dtype=self.dtype.name,
            optimizer=to_setting(self.optimizer),
            init=to_setting(self.init),
            sections=self.sections,
            reduce=self.reduce,
            placement=self.placement,
            admit_after=self.admit_after,
            expire_after=self.expire_after,
        )

    @classmethod
    def from_message(cls, message: pb.TableSpec) -> "TableSpec":
        dtype: Any = message.dtype or "float32"
        return cls(
            message.name,
            message.height if message.HasField("height") else None,
            message.dim,
            dtype,
            from_setting(message.optimizer, OPTIMIZERS),
            from_setting(message.init, INITIALIZERS),
            tuple(message.sections) or None,
            message.reduce or "mean",
            message.placement or "range",
            message.admit_after or 1,
            message.expire_after if message.HasField("expire_after") else None,
        )
