"""Streams a click log, delimited or Parquet, as blocks of text of bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pserver.models.readers.cells import clean, parse_label
from pserver.models.readers.click_headers import FindHeader
from pserver.models.readers.delimited import BETWEEN_CELLS, MOST_COLUMNS, Dialect
from pserver.models.readers.parquet import parquet_blocks, parquet_columns, parquet_parts
from pserver.models.readers.text import problem


@dataclass(frozen=True)
class Block:
    """Rows of text, and the line or row that each came from."""

    cells: (
        Any  # an Arrow array of strings, in which a cell's place is its row's start plus its column's offset
    )
    starts: NDArray[np.int64]
    offsets: dict[str, int]
    origins: NDArray[np.int64]

    def take(self, positions: NDArray[np.int64] | slice) -> Block:
        return Block(self.cells, self.starts[positions], self.offsets, self.origins[positions])

    def distinct(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """Return a column's distinct values, in order of first use, and each row's position among them."""
        encoded = self.cells.take(self.starts + self.offsets[name]).dictionary_encode()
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
        if len(self.names) > MOST_COLUMNS:
            raise self.bad_columns(
                f"found {len(self.names):,} columns, more than the limit of {MOST_COLUMNS:,}"
            )
        advice = "give each its own name, in the file or with --skip-lines and --columns"
        if "" in self.names[1:]:
            raise self.bad_columns(f"column {self.names.index('', 1) + 1} has no name; {advice}")
        for name, count in Counter(self.names).items():
            if count > 1:
                raise self.bad_columns(f"{count} columns are called {name!r}; {advice}")

    def problem(self, origin: int, cause: str) -> ValueError:
        return (
            problem(self.path, origin, cause)
            if self.dialect
            else ValueError(f"{self.path}, row {origin}: {cause}")
        )

    def bad_columns(self, cause: str) -> ValueError:
        return self.problem(self.dialect.line, cause) if self.dialect else ValueError(f"{self.path}: {cause}")

    def blocks(self, features: Sequence[str], label: str | None) -> Iterator[Block]:
        """Yield every row that is not empty. A file with none is refused."""
        block = None
        wanted = [*features, label] if label else features
        for block in self._text_blocks(self.dialect, label) if self.dialect else self._parquet_blocks(wanted):
            yield block
        if block is None:
            raise ValueError(f"{self.path}: found a header and no rows")

    def _text_blocks(self, dialect: Dialect, label: str | None) -> Iterator[Block]:
        width, offsets = len(self.names), {name: i for i, name in enumerate(self.names)}
        for lines, rows in dialect.blocks():
            if dialect.reading.quoting is None and "\n" in "".join(rows):
                self._find_stray_quotes(
                    dialect, zip(lines, rows, strict=True), offsets[label] if label else None
                )
            split = pc.split_pattern(pa.array(rows, pa.string()), BETWEEN_CELLS)
            bounds = split.offsets.to_numpy().astype(np.int64)
            for i in np.flatnonzero(np.diff(bounds) != width).tolist():
                cells = rows[i].split(BETWEEN_CELLS)
                if len(cells) < width or clean("".join(cells[width:])):
                    cause = f"found {len(cells)} field(s) between {dialect.separated_by}, expected {width}"
                    advice = "mend the row, or check --separator and --quoting"
                    raise self.problem(lines[i], f"{cause} as on line {dialect.line}; {advice}")
            origins = np.arange(lines.start, lines.stop) if isinstance(lines, range) else np.array(lines)
            yield Block(split.values, bounds[:-1], offsets, origins)

    def _find_stray_quotes(
        self, dialect: Dialect, rows: Iterator[tuple[int, str]], label: int | None
    ) -> None:
        """Two stray quotes make one value of all the rows between them, whose lines still look like rows."""
        for line, row in ((line, row) for line, row in rows if "\n" in row):
            texts = row.replace(BETWEEN_CELLS, dialect.separator).split("\n")
            lines = [text.split(dialect.separator) for text in texts if text.strip()]
            if len(lines) > 1 and all(len(cells) >= len(self.names) for cells in lines):
                cause = (
                    f"a quote makes one row of {len(texts)} lines that each look like a row; "
                    "give --quoting none to keep quotes as text, or --quoting csv if it is one row"
                )
                if label is None:
                    self.doubt = self.doubt or str(self.problem(line, cause))
                elif all(parse_label(cells[label]) is not None for cells in lines):
                    raise self.problem(line, cause)

    def _parquet_blocks(self, wanted: Sequence[str]) -> Iterator[Block]:
        row = 1
        for columns in parquet_blocks(self.parts, wanted):
            starts = np.arange(len(columns[0]))
            offsets = {name: i * len(starts) for i, name in enumerate(wanted)}
            yield Block(pa.concat_arrays(columns), starts, offsets, row + starts)
            row += len(starts)
