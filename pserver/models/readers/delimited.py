"""Delimited text as people save it. Every error names the file and the line."""

from __future__ import annotations

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_OPENING_LINES = 100
_BLOCK_CHARACTERS = 1 << 20
# Bytes that are not UTF-8 arrive as surrogates. NULs come from binary files, and UTF-16 with no mark.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Row(NamedTuple):
    """The cells of one row, and the line that it starts on."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    """How one file is written: its separator, its header if it has one, and where its rows begin."""

    path: Path
    separator: str
    header: list[str] | None  # in lower case
    first: Row  # the header, or the first row of data

    @property
    def separated_by(self) -> str:
        return _SEPARATORS[self.separator]

    def rows(self) -> Iterator[Row]:
        """Yield each row of data."""
        for line, lines, rest in self.blocks():
            yield from self.parse(line, lines, rest)

    def blocks(self) -> Iterator[tuple[int, list[str], Iterator[str]]]:
        """Yield the data as (number of the first line, some lines, the lines after them).

        `parse` takes lines from the third only to finish a quoted field.
        """
        with _open_text(self.path) as file:
            line = 1

            def following() -> Iterator[str]:
                nonlocal line
                while text := file.readline():
                    line += 1
                    yield text

            for _ in range(self.first.line - 1):
                next(following())
            if self.header is not None:
                next(_parse(self.path, self.separator, line, following()))
            while lines := file.readlines(_BLOCK_CHARACTERS):
                start, line = line, line + len(lines)
                yield start, lines, following()

    def parse(self, line: int, lines: list[str], rest: Iterator[str]) -> Iterator[Row]:
        """Yield the rows that start in `lines`."""
        return _parse(self.path, self.separator, line, itertools.chain(lines, rest), len(lines))


def problem(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def clean(cell: str) -> str:
    """Drop stray spaces, and spell accents one way."""
    return unicodedata.normalize("NFC", cell.strip())


def trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that a spreadsheet adds at the end of a row."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def find_dialect(
    path: Path, is_header: Callable[[list[str]], bool], is_data: Callable[[list[str]], bool], expected: str
) -> Dialect:
    """Find the separator, and the first row that is a header or data. Only a header may have a title."""
    with _open_text(path) as file:
        opening = list(itertools.islice(itertools.dropwhile(_blank, enumerate(file, 1)), _OPENING_LINES))
    if not opening:
        raise ValueError(f"{path}: the file has no rows, expected {expected}")
    start, lines = opening[0][0], [text for _, text in opening]

    found: list[tuple[tuple[bool, int], Dialect]] = []
    errors: list[ValueError] = []
    for separator in _SEPARATORS:
        rows: list[Row] = []
        try:
            rows.extend(_parse(path, separator, start, lines))
        except ValueError as error:
            errors.append(error)
        for row in rows:
            names = [cell.casefold() for cell in trimmed(row.cells)]
            if is_header(names) or is_data(row.cells):
                dialect = Dialect(path, separator, names if is_header(names) else None, row)
                fitting = sum(is_data(other.cells) or len(other.cells) == len(row.cells) for other in rows)
                found.append(((dialect.header is not None, fitting), dialect))
                break

    # `max` keeps the first of equals: a value holds a comma more often than a tab or a semicolon.
    best = max(found, key=lambda candidate: candidate[0])[1] if found else None
    if best is not None and (best.header is not None or best.first.line == start):
        return best
    if best is None and len(errors) == len(_SEPARATORS):
        raise errors[0]
    raise problem(
        path,
        start,
        f"found {lines[0].strip()[:80]!r}, expected {expected}, separated by tabs, commas or semicolons",
    )


def _blank(numbered: tuple[int, str]) -> bool:
    """Whether an opening line is empty, or only Excel's hint about the separator."""
    return numbered[1].strip().strip('\t;," ') in ("", "sep=")


def _parse(
    path: Path, separator: str, line: int, lines: Iterable[str], limit: int | None = None
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while limit is None or reader.line_num < limit:
        start = line + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f'found a broken quoted field ({error}); close it, and write a quote inside it as ""'
            raise problem(path, start, cause) from None
        if cells is None:
            return
        if _NOT_TEXT.search("".join(cells)):
            raise problem(path, start, "found bytes that are not UTF-8 text; save the file as UTF-8")
        cells = [clean(cell) for cell in cells]
        if any(cells):
            yield Row(start, cells)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, expected one that can be read more than once")
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            encoding = "utf-16" if wide else "utf-8-sig"
            with io.TextIOWrapper(cast("IO[bytes]", stream), encoding, "surrogateescape") as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
            raise ValueError(f"{path}: the file is damaged or cut short ({error})") from None
