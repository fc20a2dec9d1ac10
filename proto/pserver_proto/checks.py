"""Checks of the numbers, names and addresses that users give."""

import math
import numbers
import sys
from typing import Any

from pserver_kernels.arrays import shown
from pserver_kernels.errors import BadType, BadValue

from .limits import MAX_NAME_LENGTH


def unboxed(value: Any) -> Any:
    """The present value of an array or a tensor without axes. Anything else is returned as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def as_number(value: object, subject: str, low: float = 0.0, below: float = math.inf) -> float:
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"{subject} is {shown(value)}, expected a number")
    number = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
    if not (math.isfinite(number) and low <= number < below):
        bounds = "" if low == -math.inf else f" in [{low:g}, {below:g})"
        raise BadValue(f"{subject} is {shown(value)}, expected a finite number{bounds}")
    return number


def check_fields(setting: object, *names: str, low: float = 0.0, below: float = math.inf) -> None:
    """Check fields of a frozen dataclass, and store them as plain floats."""
    for name in names:
        value = as_number(getattr(setting, name), f"{type(setting).__name__}: {name}", low, below)
        object.__setattr__(setting, name, value)


def check_name(name: object, subject: str) -> str:
    """Names are never used as paths, and messages show them with `repr`, so any printable text will do."""
    if not isinstance(name, str):
        raise BadType(f"{subject} is {name!r}, expected a string")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        found = f"{name[:40]!r}... ({len(name)} characters)" if len(name) > MAX_NAME_LENGTH else repr(name)
        raise BadValue(f"{subject} is {found}, expected 1 to {MAX_NAME_LENGTH} printable characters")
    return name


def split_address(address: str, subject: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if (
        not host
        or not (port.isascii() and port.isdecimal())
        or int(port) > 65535
        or host != "".join(host.split())
        or "|" in host
    ):
        raise BadValue(f"{subject} is {address!r}, expected HOST:PORT")
    return host, int(port)


def copies_of(address: str, subject: str = "the address") -> list[str]:
    """The one or two copies that a shard's address names, as in "a:7100|b:7100"."""
    copies = address.split("|")
    if len(copies) > 2 or len(set(copies)) < len(copies):
        raise BadValue(
            f"{subject} is {address!r}, expected HOST:PORT, or two different ones with '|' between"
        )
    for each in copies:
        split_address(each, subject)
    return copies
