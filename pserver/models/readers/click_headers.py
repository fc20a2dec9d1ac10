"""Finds the separator and the columns' names of a delimited click log, with or without a header."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pserver.models.findings import listed
from pserver.models.readers.cells import parse_label, trimmed
from pserver.models.readers.delimited import OPENING_LINES, Dialect, Reading, find_dialect
from pserver.models.readers.text import problem

FindHeader = Callable[[Path], tuple[Dialect, list[str]]]

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y", "label:float")
_CRITEO = [*(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]


def find_labelled(path: Path, reading: Reading, label: str | None) -> tuple[Dialect, list[str]]:
    """A header names the label. With no header the label comes first, or at the position that `label` gives."""
    place = 0 if label is None else int(label) - 1 if label.isdecimal() else -1

    def is_data(cells: list[str]) -> bool:
        return place >= 0 and len(cells) > max(1, place) and parse_label(cells[place]) is not None

    def is_header(names: list[str]) -> bool:
        is_split = bool(reading.separator) or not re.search("[\t;,]", "".join(names))
        if not label and not is_split and any(parse_label(name) is not None for name in names):
            return False  # It is a row of data that the wrong separator has cut through a value.
        if any(name in ([label] if label else LABEL_NAMES) for name in names):
            # A row of data may hold "click", "y" or "1" as a value, but it holds its label too.
            is_numbering = bool(label) and (_counts(names) or _counts(names, 1))
            return len(names) > 1 and (is_numbering or not is_data(names))
        return bool(label) and place >= 0 and len(names) > max(1, place) and is_split and not is_data(names)

    def expected(line: str) -> str:
        if re.match(r"[+-]?[\d.]+\s+\w+:\S", line):
            return "a column per feature; this is the index:value format of LIBSVM or LIBFFM, so convert it"
        wanted = f"the label {label!r}" if label else "a label first, or a column called label or click"
        return f"{wanted}; give the name or position of a column of 0 and 1, not of ratings, with --label"

    dialect = find_dialect(path, reading, is_header, is_data, expected)
    if dialect.names:
        return dialect, dialect.names
    cells = _first_cells(dialect)
    is_criteo = len(trimmed(cells)) <= 1 + len(_CRITEO) <= len(cells)
    names = _unnamed(len(_CRITEO) if is_criteo else len(cells) - 1)
    return dialect, [*names[:place], "label", *names[place:]]


def find_features(
    path: Path, reading: Reading, features: Sequence[str], label: str, layout: Sequence[str] | None
) -> tuple[Dialect, list[str]]:
    """A header has the `features`. A file needs none if the training file had none, and it may lack the label.

    `layout` gives the training file's columns, unless they were a label and then the features.
    """
    whole = [*(layout or ["label", *_unnamed(len(features))])]
    place = whole.index(label) if layout else 0
    unnamed = whole[:place] + whole[place + 1 :]
    needs_header = not set(features) <= set(unnamed)

    def is_data(cells: list[str]) -> bool:
        unsplit = len(cells) == 1 and not reading.separator and re.search("[\t;,]", cells[0])
        return not needs_header and not unsplit and len(trimmed(cells)) - 1 <= len(unnamed) <= len(cells)

    def is_header(names: list[str]) -> bool:
        return 2 * len(set(names) & set(features)) >= len(features) and 2 * len(names) > len(features)

    wanted = f"a header with the columns {listed(features)}" if needs_header else f"{len(unnamed)} feature(s)"
    dialect = find_dialect(path, reading, is_header, is_data, lambda _: f"{wanted}; --columns names them")
    if dialect.names:
        return dialect, dialect.names
    cells = _first_cells(dialect)
    if len(cells) > len(unnamed) and (any(cells[len(unnamed) :]) or parse_label(cells[place]) is not None):
        return dialect, whole
    if len(unnamed) > 1:  # With no label to tell them by, a title and a header would pass for rows.
        for line, row in itertools.islice(dialect.rows(), OPENING_LINES):
            if set(unnamed) <= {cell.casefold() for cell in row}:
                cause = f"found a header below what may be data; give --skip-lines {line - 1}"
                raise problem(path, line, cause)
        if len(trimmed(cells)) == 1:
            raise _doubt(dialect, "found one value, which may be a title")
    return dialect, unnamed


def _unnamed(count: int) -> list[str]:
    """The names of features that have no header."""
    return _CRITEO if count == len(_CRITEO) else [f"c{n + 1}" for n in range(count)]


def _counts(cells: list[str], first: int = 0) -> bool:
    return cells == [str(n) for n in range(first, first + len(cells))]


def _first_cells(dialect: Dialect) -> list[str]:
    if len(dialect.cells) > 2 and _counts(dialect.cells):
        raise _doubt(dialect, "found 0, 1, 2, ..., which may number the columns")
    return dialect.cells


def _doubt(dialect: Dialect, cause: str) -> ValueError:
    advice = f"if so give --skip-lines {dialect.line}, and if not name the columns with --columns"
    return problem(dialect.path, dialect.line, f"{cause}; {advice}")
