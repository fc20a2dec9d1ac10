"""What optimizers and initializers share: checked numbers, and their form on the wire."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

from .shard_pb2 import Setting

S = TypeVar("S")


def as_number(value: object, subject: str, low: float = 0.0, below: float = math.inf) -> float:
    if getattr(value, "shape", None) == ():
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{subject} is {value!r}, expected a number")
    if not (math.isfinite(value) and low <= float(value) < below):
        bounds = "" if low == -math.inf else f" in [{low:g}, {below:g})"
        raise ValueError(f"{subject} is {value}, expected a finite number{bounds}")
    return float(value)


def check_fields(setting: object, *names: str, low: float = 0.0, below: float = math.inf) -> None:
    """Check fields of a frozen dataclass, and store them as plain floats."""
    for name in names:
        value = as_number(getattr(setting, name), f"{type(setting).__name__}: {name}", low, below)
        object.__setattr__(setting, name, value)


def to_setting(setting: Any) -> Setting:
    fields = dataclasses.asdict(setting)
    if "betas" in fields:
        fields["beta1"], fields["beta2"] = fields.pop("betas")
    return Setting(kind=type(setting).__name__, seed=fields.pop("seed", 0), numbers=fields)


def from_setting(message: Setting, kinds: Mapping[str, type[S]]) -> S:
    if message.kind not in kinds:
        raise ValueError(f"kind is {message.kind[:50]!r}, expected one of {', '.join(kinds)}")
    fields: dict[str, Any] = dict(message.numbers)
    if "beta1" in fields and "beta2" in fields:
        fields["betas"] = fields.pop("beta1"), fields.pop("beta2")
    if message.seed:
        fields["seed"] = message.seed
    return kinds[message.kind](**fields)
