"""Streams a click log, delimited or Parquet, as blocks of text of bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pserver.models.readers.cells import clean, parse_label
from pserver.models.readers.click_headers import FindHeader
from pserver.models.readers.delimited import Dialect
from pserver.models.readers.parquet import Columns, parquet_columns, parquet_parts, read_parts

_MOST_COLUMNS = 10_000
_BLOCK_CHARACTERS = 1 << 20


class Block(NamedTuple):
    """Rows of text, and the line or row that each came from."""

    columns: Any  # a pyarrow.RecordBatch of strings, with no nulls
    origins: NDArray[np.int64]

    def take(self, positions: NDArray[np.int64] | slice) -> Block:
        return Block(self.columns.take(np.arange(len(self.origins))[positions]), self.origins[positions])

    def distinct(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """Return a column's distinct values, in order of first use, and each row's position among them."""
        encoded = self.columns[name].dictionary_encode()
        return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()


class ClickFile:
    """A file's columns, named in lower case, and its rows."""

    def __init__(self, path: Path, find_header: FindHeader) -> None:
        self.path = path
        self.parts = parquet_parts(path)
        typed = parquet_columns(self.parts[0]) if self.parts else []
        self.dialect: Dialect | None
        self.dialect, self.names = (None, [name for name, _ in typed]) if self.parts else find_header(path)
        self.floats = {name for name, is_float in typed if is_float}
        self.has_header = self.dialect is None or self.dialect.has_header
        self.doubt = ""  # about the rows that have been read so far
        if len(self.names) > _MOST_COLUMNS:
            raise self.bad_columns(f"found {len(self.names):,} columns, and the limit is {_MOST_COLUMNS:,}")
        advice = "give each its own name, in the file or with --skip-lines and --columns"
        if "" in self.names[1:]:
            raise self.bad_columns(f"column {self.names.index('', 1) + 1} has no name; {advice}")
        for name, count in Counter(self.names).items():
            if count > 1:
                raise self.bad_columns(f"{count} columns are called {name!r}; {advice}")

    def problem(self, origin: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, {'line' if self.dialect else 'row'} {origin}: {cause}")

    def bad_columns(self, cause: str) -> ValueError:
        return self.problem(self.dialect.line, cause) if self.dialect else ValueError(f"{self.path}: {cause}")

    def blocks(self, features: Sequence[str], label: str | None) -> Iterator[Block]:
        """Yield every row that is not empty. A file with none is refused."""
        wanted, origins = [*features, label] if label else features, None
        pieces = self._text(self.dialect, wanted, label) if self.dialect else read_parts(self.parts, wanted)
        for origins, columns in pieces:
            yield Block(pa.record_batch(columns, names=wanted), np.array(origins))
        if origins is None:
            raise ValueError(f"{self.path}: found a header and no rows")

    def _text(self, dialect: Dialect, wanted: Sequence[str], label: str | None) -> Iterator[Columns]:
        width, places = len(self.names), {name: i for i, name in enumerate(self.names)}
        rows = dialect.raw_rows()
        while True:
            lines, values, size = [], [], 0
            for line, cells in rows:
                if len(cells) != width and (len(cells) < width or any(map(clean, cells[width:]))):
                    cause = f"found {len(cells)} field(s) between {dialect.separated_by}, expected {width}"
                    advice = "mend the row, or check --separator and --quoting"
                    raise self.problem(line, f"{cause} as on line {dialect.line}; {advice}")
                text = dialect.separator.join(cells)
                if "\n" in text and dialect.reading.quoting is None:
                    self._find_stray_quotes(line, text, dialect.separator, places[label] if label else None)
                lines.append(line)
                values += cells[:width]
                if (size := size + len(text)) >= _BLOCK_CHARACTERS:
                    break
            if not lines:
                return
            yield lines, [pa.array(values[places[name] :: width], pa.string()) for name in wanted]

    def _find_stray_quotes(self, line: int, row: str, separator: str, label: int | None) -> None:
        """Two stray quotes make one value of all the rows between them, whose lines still look like rows."""
        lines = [text.split(separator) for text in row.split("\n") if text.strip()]
        if len(lines) > 1 and all(len(cells) >= len(self.names) for cells in lines):
            advice = "give --quoting none to keep quotes as text, or --quoting csv if it is one row"
            cause = f"a quote makes one row of {len(lines)} lines that each look like a row; {advice}"
            if label is not None and all(parse_label(cells[label]) is not None for cells in lines):
                raise self.problem(line, cause)
            self.doubt = self.doubt or str(self.problem(line, cause))
