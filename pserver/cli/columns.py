"""Lays out the tables that commands print."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """One line per row, whatever its cells hold."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def printable(text: str) -> str:
    """The text with its line breaks and control characters spelled out, so that a terminal does not act on them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
