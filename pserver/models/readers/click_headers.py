"""Finds the separator and the columns' names of a delimited click log, with or without a header."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from pserver.models.readers.cells import parse_label
from pserver.models.readers.delimited import Dialect, find_dialect, problem, trimmed

_OPENING_ROWS = 100
_CRITEO = [*(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]


def find_labelled(path: Path, labels: Sequence[str], *, named: bool) -> tuple[Dialect, list[str]]:
    """A header has one of `labels`. Unless the user has `named` the label, it may come first with no header."""

    def is_data(cells: list[str]) -> bool:
        return not named and len(cells) > 1 and parse_label(cells[0]) is not None

    def is_header(names: list[str]) -> bool:
        # A row of data may hold "click" or "y" as a value, but it holds its label too.
        is_row = not named and any(parse_label(name) is not None for name in names)
        return len(names) > 1 and not is_row and any(name in labels for name in names)

    header = f"a header with a column {labels[0]!r} (--label names another)"
    dialect = find_dialect(
        path, is_header, is_data, header if named else f"a label and features, or {header}"
    )
    if dialect.header is not None:
        return dialect, dialect.header
    cells = _first_cells(dialect)
    is_criteo = len(trimmed(cells)) <= 1 + len(_CRITEO) <= len(cells)
    return dialect, ["label", *_unnamed(len(_CRITEO) if is_criteo else len(cells) - 1)]


def find_features(path: Path, features: Sequence[str]) -> tuple[Dialect, list[str]]:
    """A header has the `features`. Those that a file with no header gave need none, and a label may lead them."""
    unnamed = _unnamed(len(features))
    needs_header = set(features) != set(unnamed)

    def is_data(cells: list[str]) -> bool:
        unsplit = len(cells) == 1 and re.search("[\t;,]", cells[0])
        return not needs_header and not unsplit and len(trimmed(cells)) - 1 <= len(features) <= len(cells)

    def is_header(names: list[str]) -> bool:
        return 2 * len(set(names) & set(features)) >= len(features) and 2 * len(names) > len(features)

    expected = (
        f"a header with the columns {list(features)}"
        if needs_header
        else f"{len(features)} feature(s), with or without a label before them"
    )
    dialect = find_dialect(path, is_header, is_data, expected)
    if dialect.header is not None:
        return dialect, dialect.header
    cells = _first_cells(dialect)
    if len(trimmed(cells)) > len(features) or (
        len(cells) > len(features) and parse_label(cells[0]) is not None
    ):
        return dialect, ["label", *unnamed]
    if len(features) > 1:
        _refuse_titles(dialect, unnamed)
    return dialect, unnamed


def _refuse_titles(dialect: Dialect, names: list[str]) -> None:
    """With no label to tell them by, a title and a header would pass for rows."""
    for line, cells in itertools.islice(dialect.rows(), _OPENING_ROWS):
        if set(names) <= {cell.casefold() for cell in cells}:
            raise problem(
                dialect.path, line, "found a header below what may be data; remove it, or the rows above it"
            )
    if len(trimmed(dialect.first.cells)) == 1:
        cause = f"found one value, which may be a title; remove it, or add the header {','.join(names)} above the data"
        raise problem(dialect.path, dialect.first.line, cause)


def _unnamed(count: int) -> list[str]:
    """The names of features that have no header."""
    return _CRITEO if count == len(_CRITEO) else [f"c{n + 1}" for n in range(count)]


def _first_cells(dialect: Dialect) -> list[str]:
    line, cells = dialect.first
    if len(cells) > 2 and cells == [str(n) for n in range(len(cells))]:
        cause = "found 0, 1, 2, ..., which may number the columns; remove it, or add a header above it"
        raise problem(dialect.path, line, cause)
    return cells
