"""What users are told about their input files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_MOST_LISTED = 12
_WIDEST = 80


class Findings(NamedTuple):
    """What there is to tell about some data."""

    shown: list[str]  # facts, such as its size and how its first example was understood
    notes: list[str]  # signs that the files were not read as the user meant


def listed(names: Sequence[str]) -> str:
    """The names for a message, which stays short however many they are."""
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return f"{[_short(name) for name in names[:_MOST_LISTED]]}{more}"


def shown_columns(place: str, columns: Sequence[tuple[str, str, str]]) -> list[str]:
    """Lay out each column's position, name, role and value, as found at `place`."""
    rows = [(str(i), *(_short(cell) for cell in column)) for i, column in enumerate(columns, 1)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n) for row in rows)
    return [f"first example ({place}):", *(f"  {line.rstrip()}" for line in lines)]


def _short(text: str) -> str:
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."
