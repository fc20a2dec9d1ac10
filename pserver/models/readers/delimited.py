"""Splits text into rows and cells, for graphs and click logs alike. Every error names the file and the line."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pserver.models.readers.cells import clean, column_name, trimmed
from pserver.models.readers.flags import Reading
from pserver.models.readers.text import MOST_CHARACTERS, problem, read_text

MOST_COLUMNS = 10_000
BETWEEN_CELLS = "\0"  # No text holds it, so rows that are joined with it need no quotes.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_OPENING_LINES = 100
_EMPTY_ROW = re.compile(r"\n[\s\0]*\n")

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
Block = tuple[Sequence[int], list[str]]  # the lines that some rows start on, and each row's cells, joined
Test = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Dialect:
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

    def blocks(self) -> Iterator[Block]:
        """Yield the rows of data that are not empty, in blocks of bounded size."""
        pieces = read_text(self.path, self.reading.encoding or "utf-8", self.line)
        for lines, rows in _parse(self.path, self.reading, self.separator, pieces):
            first = int(self.has_header and self.line in lines[:1])
            if len(rows) > first:
                yield lines[first:], rows[first:]

    def rows(self) -> Iterator[Row]:
        return _rows(self.blocks())


def find_dialect(
    path: Path, reading: Reading, is_header: Test, is_data: Test, expected: Callable[[str], str]
) -> Dialect:
    """Find the separator, and the first row that is a header or data. Only a header may have a title.

    Given a first line that is neither, `expected` says what it should be and which flag would read it.
    """
    if given := [column_name(name) for name in reading.columns or ()]:
        is_header, is_data = given.__eq__, lambda cells: len(trimmed(cells)) <= len(given) <= len(cells)
    opening = _opening(path, reading)
    start, first = opening[0][0], opening[0][1].strip()
    separators = reading.separator or _SEPARATORS
    found: list[tuple[tuple[int, bool], Dialect]] = []
    errors: list[ValueError] = []
    for separator in separators:
        rows: list[Row] = []
        try:
            rows.extend(_rows(_parse(path, reading, separator, opening)))
        except ValueError as error:
            errors.append(error)
        for line, cells in rows:
            names = [cell.casefold() for cell in trimmed(cells)]
            if (has_header := is_header(names)) or is_data(cells):
                dialect = Dialect(
                    path, reading, separator, names if has_header else given, has_header, line, cells
                )
                fitting = sum(is_data(other) or len(other) == len(cells) for _, other in rows)
                found.append(((fitting, has_header), dialect))
                break

    # `max` keeps the first of equals: a value holds a comma more often than a tab or a semicolon.
    best = max(found, key=lambda candidate: candidate[0])[1] if found else None
    if best is not None and (best.has_header or best.line == start):
        return best
    if best is None and len(errors) == len(separators):
        raise errors[0]
    wanted = f"the {len(given)} fields that --columns names" if given else expected(first)
    advice = "--separator names a separator other than a tab, a comma or a semicolon, and --skip-lines skips a title"
    raise problem(path, start, f"found {first[:80]!r}, expected {wanted} ({advice})")


def _opening(path: Path, reading: Reading) -> list[tuple[int, str]]:
    """The first lines, from one that is neither empty nor Excel's hint about the separator."""
    opening: list[tuple[int, str]] = []
    for start, piece in read_text(path, reading.encoding or "utf-8", 1 + (reading.skip_lines or 0)):
        for line, text in enumerate(piece[:-1].split("\n"), start):
            if opening or text.strip().strip('\t;," ') not in ("", "sep="):
                opening.append((line, text + "\n"))
                if (
                    len(opening) == _OPENING_LINES
                    or sum(len(text) for _, text in opening) > MOST_CHARACTERS // 4
                ):
                    return opening
    if not opening:
        raise ValueError(f"{path}: the file has no rows")
    return opening


def _rows(blocks: Iterable[Block]) -> Iterator[Row]:
    for lines, rows in blocks:
        yield from zip(lines, ([*map(clean, row.split(BETWEEN_CELLS))] for row in rows), strict=True)


def _parse(
    path: Path, reading: Reading, separator: str, pieces: Iterable[tuple[int, str]]
) -> Iterator[Block]:
    quoting: Literal[0, 3] = csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL
    csv.field_size_limit(MOST_CHARACTERS)
    held, error = "", None  # a row that the last piece left unfinished, and why it fails if that was the end
    for line, text in pieces:
        line, text, held = line - held.count("\n"), held + text, ""
        lines: Sequence[int]
        if separator == " " or (quoting != csv.QUOTE_NONE and '"' in text):
            texts = [each + "\n" for each in text[:-1].split("\n")]
            reader = csv.reader(
                texts, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
            )
            lines, rows, done = [], [], 0
            try:
                for cells in reader:
                    lines.append(line + done)
                    rows.append(BETWEEN_CELLS.join(cells))
                    done = reader.line_num
            except csv.Error as cause:
                advice = 'close it, and write a quote inside it as "", or give --quoting none to keep quotes as text'
                error = problem(path, line + done, f"found a broken quoted field ({cause}); {advice}")
                if reader.line_num < len(texts) or len(held := "".join(texts[done:])) > MOST_CHARACTERS:
                    raise error from None
            text = "\n".join([*rows, ""])
        else:  # Without quotes, a row is a line and every separator ends a cell.
            text = text.replace(separator, BETWEEN_CELLS)
            rows = text[:-1].split("\n")
            lines = range(line, line + len(rows))
        if _EMPTY_ROW.search("\n" + text):
            filled = [row.replace(BETWEEN_CELLS, "").strip() for row in rows]
            lines, rows = [*itertools.compress(lines, filled)], [*itertools.compress(rows, filled)]
        yield lines, rows
    if held and error:
        raise error
