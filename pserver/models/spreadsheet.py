"""Writes CSV in which text stays text when a spreadsheet opens it."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pserver.models.files import replace_file

Cell = str | int | float

_ROWS_AT_ONCE = 4096
# Whatever starts with neither a letter nor _ may be taken for a formula, a number or a date. So may these words.
_NOT_PLAIN = re.compile(
    r"[\W\d]|(true|false|inf|infinity|nan)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
)


def csv_pieces(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Iterator[bytes]:
    """Yield UTF-8. Text is quoted, and where it might not stay text, an apostrophe goes before it.

    Text that starts with an apostrophe gets another, so dropping a leading one always gives the text back.
    """
    yield f"{','.join(header)}\n".encode()
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_guarded, row) for row in some)
        yield text.getvalue().encode()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Replace `path` once the file is whole. Without its byte-order mark, Excel would misread other scripts."""
    pieces = itertools.chain([codecs.BOM_UTF8], csv_pieces(header, rows))
    replace_file(path, pieces, f".pserver-{secrets.token_hex(8)}")  # That name is never a file of the user's.


def _guarded(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and _NOT_PLAIN.match(cell) else cell
