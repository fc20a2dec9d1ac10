"""What users say about their input files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pserver.models.findings import listed
from pserver.models.readers.cells import column_name


@dataclass(frozen=True)
class Reading:
    """The flags that say how a file is written. Each is None unless the user has given it."""

    separator: str | None = None
    quoting: Literal["csv", "none"] | None = None
    encoding: str | None = None
    skip_lines: int | None = None
    columns: Sequence[str] | None = None


def find_column(path: Path, flag: str, word: str, names: Sequence[str]) -> int:
    """The index of the column that a flag names. A number that is no column's name is a position, from 1."""
    name = column_name(word)
    if name in names:
        return names.index(name)
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    known = f"one of {listed(names)}, or " if any(names) else ""
    raise ValueError(f"{path}: {flag} names {word!r}, expected {known}a position from 1 to {len(names)}")
