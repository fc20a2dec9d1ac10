"""Everything that defines a table."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pserver_kernels.arrays import TABLE_DTYPES, DType, as_integer, real_dtype
from pserver_kernels.errors import BadType, BadValue
from pserver_kernels.rules import LARGEST_HALVES, RowFormat, Storage

from .. import shard_pb2 as pb
from ..checks import check_name
from ..limits import MAX_DIM
from .initializers import INITIALIZERS, Initializer, first_values, reach
from .optimizers import OPTIMIZERS, Optimizer, RowwiseAdam, check_precision, rule_of

S = TypeVar("S")

_LARGEST_FLOAT16 = LARGEST_HALVES[Storage.FLOAT16]
_CHOICES: dict[str, tuple[str | None, ...]] = {
    "reduce": ("mean", "sum"),
    "placement": ("range", "hash"),
    "storage_dtype": (None, "float16", "bfloat16"),
    "tier": ("memory", "disk"),
}


@dataclass(frozen=True)
class TableSpec:
    """The arguments of `client.table`, checked. Shards, logs and checkpoints all keep one for each table."""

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
    tag: str | None = None
    storage_dtype: str | None = None
    tier: str = "memory"

    def __post_init__(self) -> None:
        check_name(self.name, "the table's name")
        if self.tag is not None:
            check_name(self.tag, f"{self}: tag")
        self._set("dtype", self._checked_dtype())
        self._set("dim", as_integer(self.dim, f"{self}: dim", 1, MAX_DIM))
        self._set("admit_after", as_integer(self.admit_after, f"{self}: admit_after", 1, 2**62))
        if self.height is not None:
            self._set("height", as_integer(self.height, f"{self}: height"))
        if self.expire_after is not None:
            self._set("expire_after", as_integer(self.expire_after, f"{self}: expire_after", 1, 2**62))
        for name, kinds in (("optimizer", OPTIMIZERS), ("init", INITIALIZERS)):
            if type(getattr(self, name)) not in kinds.values():
                raise BadType(
                    f"{self}: {name} is {getattr(self, name)!r}, expected one of {', '.join(kinds)}"
                )
        check_precision(self.optimizer, self.precision, str(self))
        self._set("storage_dtype", self._named_storage())
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str | None) or value not in choices:
                raise BadValue(f"{self}: {name} is {value!r}, expected one of {choices}")
        if self.storage_dtype == "float16" and reach(self.init) > _LARGEST_FLOAT16:
            raise BadValue(
                f"{self}: init is {self.init}, whose values can be past {_LARGEST_FLOAT16:g}, the largest float16; "
                "use storage_dtype='bfloat16'"
            )
        if self.height is None:
            self._set("placement", "hash")
        if self.sections is not None:
            sections = tuple(as_integer(h, f"{self}: sections[{i}]") for i, h in enumerate(self.sections))
            if sum(sections) != self.height:
                raise BadValue(f"{self}: sections sum to {sum(sections)}, expected the height, {self.height}")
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
        except (TypeError, ValueError, SyntaxError):
            pass
        advice = "; for values in 16 bits, use storage_dtype" if "float16" in str(given) else ""
        raise BadValue(
            f"{self}: dtype is {given!r}, expected one of {', '.join(map(str, TABLE_DTYPES))}{advice}"
        )

    def _named_storage(self) -> object:
        """A dtype of NumPy or torch stands for its name, and the table's own for None."""
        given: Any = self.storage_dtype
        name = str(getattr(given, "__name__", given)).removeprefix("torch.")
        if name in (self.dtype.name, self.precision.name):
            return None
        return name if name in _CHOICES["storage_dtype"] else given

    @functools.cached_property
    def precision(self) -> DType:
        return real_dtype(self.dtype)

    @functools.cached_property
    def row_format(self) -> RowFormat:
        return RowFormat(
            self.precision,
            self.dim * (self.dtype.itemsize // self.precision.itemsize),
            rule_of(self.optimizer),
            first_values(self.init, self.name),
            getattr(self.optimizer, "initial_accumulator_value", 0.0),
            Storage[(self.storage_dtype or "exact").upper()],
        )

    @functools.cached_property
    def gradient_limit(self) -> float:
        """A gradient must be smaller than this for its square to be finite."""
        return math.ldexp(1.0, np.finfo(self.precision).maxexp // 2)

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether every id has a row from the start, rather than from its first push."""
        return self.height is not None and self.admit_after == 1 and self.expire_after is None

    @functools.cached_property
    def on_disk(self) -> bool:
        return self.tier == "disk"

    @functools.cached_property
    def grows(self) -> bool:
        """Whether a row takes space only once it is written. On the disk tier, that is so in a dense table too."""
        return self.on_disk or not self.is_dense

    @property
    def storage_options(self) -> list[str]:
        """Those of its arguments that release 1 does not know, as a user writes them."""
        options = {
            f"storage_dtype={self.storage_dtype!r}": self.storage_dtype is not None,
            "tier='disk'": self.on_disk,
            "RowwiseAdam": isinstance(self.optimizer, RowwiseAdam),
        }
        return [option for option, is_used in options.items() if is_used]

    def section_heights(self, shards: int) -> tuple[int, ...]:
        if self.sections is None:
            each, extra = divmod(2**64 if self.height is None else self.height, shards)
            return tuple(each + (shard < extra) for shard in range(shards))
        if len(self.sections) != shards:
            raise BadValue(
                f"{self}: there are {len(self.sections)} sections, expected one per shard: {shards}"
            )
        return self.sections

    def spec_hash(self, shards: int) -> int:
        """A checksum of all that decides where a row goes and how it is read. Logs hold it, so never change it."""
        facts = self.height, self.dim, self.dtype.name, self.placement, *self.section_heights(shards)
        return zlib.crc32(" ".join(map(str, facts)).encode()) | 1

    def differences(self, wanted: "TableSpec", shards: int) -> str:
        """How `wanted` differs from this spec, or empty if it does not. The rate and a missing tag do not count."""
        mine, theirs = self._comparable(shards), wanted._comparable(shards)
        if type(self.optimizer) is type(wanted.optimizer):
            mine["optimizer"] = dataclasses.replace(self.optimizer, lr=wanted.optimizer.lr)
        if self.height != wanted.height:
            del mine["sections"]
        if self.tag is None or wanted.tag is None:
            del mine["tag"]
        else:
            mine["tag"], theirs["tag"] = repr(self.tag), repr(wanted.tag)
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
            optimizer=_to_setting(self.optimizer),
            init=_to_setting(self.init),
            sections=self.sections,
            reduce=self.reduce,
            placement=self.placement,
            admit_after=self.admit_after,
            expire_after=self.expire_after,
            tag=self.tag,
            storage_dtype=self.storage_dtype,
            tier=self.tier if self.on_disk else None,
        )

    @classmethod
    def from_message(cls, message: pb.TableSpec) -> "TableSpec":
        dtype: Any = message.dtype or "float32"
        return cls(
            message.name,
            message.height if message.HasField("height") else None,
            message.dim,
            dtype,
            _from_setting(message.optimizer, OPTIMIZERS),
            _from_setting(message.init, INITIALIZERS),
            tuple(message.sections) or None,
            message.reduce or "mean",
            message.placement or "range",
            message.admit_after or 1,
            message.expire_after if message.HasField("expire_after") else None,
            message.tag or None,
            message.storage_dtype or None,
            message.tier or "memory",
        )


def _to_setting(setting: Any) -> pb.Setting:
    """An optimizer or an initializer as it travels: its class's name and its arguments."""
    fields = dataclasses.asdict(setting)
    if "betas" in fields:
        fields["beta1"], fields["beta2"] = fields.pop("betas")
    return pb.Setting(kind=type(setting).__name__, seed=fields.pop("seed", 0), numbers=fields)


def _from_setting(message: pb.Setting, kinds: Mapping[str, type[S]]) -> S:
    if message.kind not in kinds:
        raise BadValue(f"kind is {message.kind[:50]!r}, expected one of {', '.join(kinds)}")
    kind: Any = kinds[message.kind]
    fields: dict[str, Any] = dict(message.numbers)
    if "beta1" in fields and "beta2" in fields:
        fields["betas"] = fields.pop("beta1"), fields.pop("beta2")
    if message.seed:
        fields["seed"] = message.seed
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise BadValue(f"{message.kind} has no argument {min(unknown)[:50]!r}")
    return kind(**fields)  # type: ignore[no-any-return]
