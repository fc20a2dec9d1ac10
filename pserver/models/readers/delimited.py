"""Splits text into rows and cells, for graphs and click logs alike. Every error names the file and the line."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pserver.models.readers.cells import clean, column_name, trimmed
from pserver.models.readers.text import MOST_CHARACTERS, problem, read_lines

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
OPENING_LINES = 100

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
Test = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Reading:
    """The flags that say how a file is written. Each is None unless the user has given it."""

    separator: str | None = None
    quoting: Literal["csv", "none"] | None = None
    encoding: str | None = None
    skip_lines: int | None = None
    columns: Sequence[str] | None = None


class Dialect(NamedTuple):
    """How one file is written: its separator, its header if it has one, and where its rows begin."""

    path: Path
    reading: Reading
    separator: str
    names: list[str]  # in lower case, from the header or from --columns; otherwise empty
    has_header: bool
    line: int  # of the header, or of the first row of data
    cells: list[str]  # of that line

    @property
    def separated_by(self) -> str:
        return _SEPARATORS.get(self.separator, repr(self.separator))

    def raw_rows(self) -> Iterator[Row]:
        """Yield the rows of data that are not empty. Their cells have yet to be cleaned."""
        lines = lines_from(self.path, self.reading, self.line)
        rows = _parse(self.path, self.reading, self.separator, self.line, lines)
        return itertools.islice(rows, int(self.has_header), None)

    def rows(self) -> Iterator[Row]:
        return _cleaned(self.raw_rows())


def find_dialect(
    path: Path, reading: Reading, is_header: Test, is_data: Test, expected: Callable[[str], str]
) -> Dialect:
    """Find the separator, and the first row that is a header or data. Only a header may have a title.

    Given a first line that is neither, `expected` says what it should be and which flag would read it.
    """
    if given := [column_name(name) for name in reading.columns or ()]:
        is_header, is_data = given.__eq__, lambda cells: _fits(cells, len(given))
    start, opening = _opening(path, reading)
    found: list[tuple[tuple[int, bool], Dialect]] = []
    errors: list[ValueError] = []
    for separator in reading.separator or _SEPARATORS:
        rows: list[Row] = []
        try:
            rows.extend(_cleaned(_parse(path, reading, separator, start, opening)))
        except ValueError as error:
            errors.append(error)
        for line, cells in rows:
            names = [cell.casefold() for cell in trimmed(cells)]
            if (has_header := is_header(names)) or is_data(cells):
                names = names if has_header else given
                dialect = Dialect(path, reading, separator, names, has_header, line, cells)
                fitting = sum(is_data(other) or _fits(other, len(names or cells)) for _, other in rows)
                found.append(((fitting, has_header), dialect))
                break

    # `max` keeps the first of equals: a value holds a comma more often than a tab or a semicolon.
    best = max(found, key=lambda candidate: candidate[0])[1] if found else None
    if best is not None and (best.has_header or best.line == start):
        return best
    if best is None and len(errors) == len(reading.separator or _SEPARATORS):
        raise errors[0]
    wanted = f"the {len(given)} fields that --columns names" if given else expected(opening[0].strip())
    advice = "--separator names an unusual separator, and --skip-lines skips a title"
    raise problem(path, start, f"found {opening[0].strip()[:80]!r}, expected {wanted} ({advice})")


def lines_from(path: Path, reading: Reading, line: int) -> Iterator[str]:
    return itertools.islice(read_lines(path, reading.encoding or "utf-8"), line - 1, None)


def _opening(path: Path, reading: Reading) -> tuple[int, list[str]]:
    """The number of the first line that is neither empty nor Excel's `sep=`, and some lines from there on."""
    start = 1 + (reading.skip_lines or 0)
    opening: list[str] = []
    for text in lines_from(path, reading, start):
        if opening or text.strip().strip('\t;," ') not in ("", "sep="):
            opening.append(text)
        else:
            start += 1
        if len(opening) == OPENING_LINES or sum(map(len, opening)) > MOST_CHARACTERS:
            break
    if not opening:
        raise ValueError(f"{path}: the file has no rows")
    return start, opening


def _fits(cells: list[str], width: int) -> bool:
    """Whether a row has `width` cells, not counting empty ones after them."""
    return len(trimmed(cells)) <= width <= len(cells)


def _cleaned(rows: Iterable[Row]) -> Iterator[Row]:
    return ((line, [*map(clean, cells)]) for line, cells in rows)


def _parse(path: Path, reading: Reading, separator: str, start: int, lines: Iterable[str]) -> Iterator[Row]:
    line, size = start, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in lines:
            if (size := size + len(text)) > MOST_CHARACTERS + 1:
                raise csv.Error(f"its row is longer than the limit of {MOST_CHARACTERS:,} characters")
            yield text

    quote = None if reading.quoting == "none" else '"'
    csv.field_size_limit(MOST_CHARACTERS)
    reader = csv.reader(bounded(), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, size = start + reader.line_num, 0
    except csv.Error as error:
        advice = 'close it, and write a quote inside it as "", or give --quoting none to keep quotes as text'
        raise problem(path, line, f"found a broken quoted field ({error}); {advice}") from None
