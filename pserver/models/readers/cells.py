"""Labels and numbers, as people write them in a cell."""

from __future__ import annotations

import math
import re

_LABEL_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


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
    word = text.strip().casefold().replace("\N{MINUS SIGN}", "-")
    if word in _MISSING:
        return math.nan
    if (grouped := _THOUSANDS.fullmatch(word)) and (european or grouped[1] == ","):
        raise ValueError(
            "which may be thousands or decimals; save with commas between fields and plain numbers"
        )
    if _NUMBER.fullmatch(word) and math.isfinite(number := float(word.replace(",", "."))):
        return number
    raise ValueError("expected a plain number such as 1234.5, or nothing")
