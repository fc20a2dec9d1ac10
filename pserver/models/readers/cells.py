"""Names, labels and numbers, as people write them in a cell."""

from __future__ import annotations

import math
import re
import unicodedata
from pathlib import Path

from pserver.models.findings import listed

_LABEL_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def clean(cell: str) -> str:
    """Drop stray spaces, and spell accents one way."""
    return unicodedata.normalize("NFC", cell.strip())


def column_name(cell: str) -> str:
    return clean(cell).casefold()


def find_column(path: Path, flag: str, word: str, names: list[str]) -> int:
    """The index of the column that a flag names. A number that is no column's name is a position, from 1."""
    name = column_name(word)
    if name in names:
        return names.index(name)
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    known = f"one of {listed(names)}, or " if any(names) else ""
    raise ValueError(f"{path}: {flag} names {word!r}, expected {known}a position from 1 to {len(names)}")


def trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that a spreadsheet adds at the end of a row."""
    return cells[: next((i for i in range(len(cells), 0, -1) if cells[i - 1]), 0)]


def parse_label(text: str) -> float | None:
    """Return 1, 0 or -1, or None if `text` is no label."""
    try:
        number = parse_number(text)
    except ValueError:
        return _LABEL_WORDS.get(text.strip().casefold())
    return number if number in (-1, 0, 1) else None


def parse_number(text: str, *, european: bool = False) -> float:
    """Return a finite number, or NaN for a missing one. A decimal comma will do.

    1,234 has two meanings, and so has 1.234 in a `european` file, where points may group thousands.
    """
    if len(text) < 16 and text.isascii() and text.isdigit():  # Most numbers in a log are counts.
        return float(text)
    word = text.strip().casefold().replace("\N{MINUS SIGN}", "-")
    if word in _MISSING:
        return math.nan
    if (grouped := _THOUSANDS.fullmatch(word)) and (european or grouped[1] == ","):
        raise ValueError("which may be thousands or decimals; save with plain numbers between commas")
    if _NUMBER.fullmatch(word) and math.isfinite(number := float(word.replace(",", "."))):
        return number
    raise ValueError("expected a plain number such as 1234.5, or nothing; --numeric lists such columns")
