"""Streams a click log, delimited or Parquet, as Arrow blocks of bounded size."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import xxhash
from numpy.typing import NDArray

from pserver.models.readers.click_headers import find_features, find_labelled
from pserver.models.readers.delimited import Dialect, Row, clean, problem

_LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
_NUMERIC_NAME = re.compile(r"(i|int|integer|dense|num)[ _]?(feature[ _]?)?\d+")
_PARQUET_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Block:
    """Rows of text, by column name, and the line or row that each came from."""

    columns: Any  # pyarrow.Table of strings, with no nulls
    origins: NDArray[np.int64]

    def take(self, positions: NDArray[np.int64]) -> Block:
        return Block(self.columns.take(positions), self.origins[positions])


class ClickFile:
    """A file's columns, named in lower case. `numeric` are those that are numbers by name or by type.

    Given the `features` of a trained model, the file must have those. It may lack the label, and have
    other columns, which are `unused`.
    """

    def __init__(self, path: Path, label: str | None = None, features: Sequence[str] | None = None) -> None:
        self.path = path
        labels = _LABEL_NAMES if label is None else (clean(label).casefold(),)
        floats: list[str] = []
        if _is_parquet(path):
            self._dialect = None
            with self._open_parquet() as file:
                schema = file.schema_arrow
            self.names = [clean(name).casefold() for name in schema.names]
            floats = [n for n, t in zip(self.names, schema.types, strict=True) if pa.types.is_floating(t)]
        elif features is None:
            self._dialect, self.names = find_labelled(path, labels, named=label is not None)
        else:
            self._dialect, self.names = find_features(path, features)
        self.separator = self._dialect.separator if self._dialect else None
        self.has_header = self._dialect is None or self._dialect.header is not None
        self._check_names()
        self.label = self._only_label(labels) if features is None else self._optional_label(labels, features)
        self.features = (
            [name for name in self.names if name != self.label] if features is None else [*features]
        )
        self.unused = [name for name in self.names if name != self.label and name not in self.features]
        self.numeric = [name for name in self.features if name in floats or _NUMERIC_NAME.fullmatch(name)]

    def digest(self) -> str:
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    def problem(self, origin: int, cause: str) -> ValueError:
        if self._dialect is None:
            return ValueError(f"{self.path}, row {origin}: {cause}")
        return problem(self.path, origin, cause)

    def blocks(self) -> Iterator[Block]:
        """Yield every row that is not empty. A file with none is refused."""
        rows = 0
        for block in self._parquet_blocks() if self._dialect is None else self._text_blocks(self._dialect):
            if len(block.origins):
                rows += len(block.origins)
                yield block
        if not rows:
            raise ValueError(f"{self.path}: found a header and no rows")

    def _bad_columns(self, cause: str) -> ValueError:
        if self._dialect is None:
            return ValueError(f"{self.path}: {cause}")
        return self.problem(self._dialect.first.line, cause)

    def _check_names(self) -> None:
        if "" in self.names:
            raise self._bad_columns(f"column {self.names.index('') + 1} has no name; name or remove it")
        for name, count in Counter(self.names).items():
            if count > 1:
                raise self._bad_columns(f"{count} columns are called {name!r}; give each its own name")

    def _only_label(self, labels: Sequence[str]) -> str:
        found = [name for name in self.names if name in labels]
        if len(found) != 1:
            raise self._bad_columns(f"found the columns {found or self.names}; name the label with --label")
        if len(self.names) < 2:
            raise self._bad_columns("found only the label, expected features beside it")
        return found[0]

    def _optional_label(self, labels: Sequence[str], features: Sequence[str]) -> str:
        if missing := [name for name in features if name not in self.names]:
            raise self._bad_columns(f"found no column {missing[0]!r}, which the model was trained on")
        others = set(self.names) - set(features)
        return next((name for name in (*labels, *_LABEL_NAMES) if name in others), labels[0])

    def _text_blocks(self, dialect: Dialect) -> Iterator[Block]:
        for line, lines, rest in dialect.blocks():
            block = self._plain_block(dialect, line, lines)
            yield block or self._block_of(dialect, list(dialect.parse(line, lines, rest)))

    def _plain_block(self, dialect: Dialect, line: int, lines: list[str]) -> Block | None:
        """Parse at Arrow's speed, if each line is a full row and has no quotes."""
        text = "".join(lines)
        if '"' in text or "\0" in text:
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text.encode()),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=1 << 26),
                pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
            )
        except (pa.ArrowInvalid, UnicodeEncodeError):
            return None
        if len(table) != len(lines) or _has_empty_row(table):
            return None
        return Block(table, np.arange(line, line + len(lines)))

    def _block_of(self, dialect: Dialect, rows: list[Row]) -> Block:
        width = len(self.names)
        for line, cells in rows:
            if len(cells) < width or any(cells[width:]):
                cause = f"found {len(cells)} field(s) between {dialect.separated_by}, expected {width}"
                raise self.problem(line, f"{cause} as on line {dialect.first.line}")
        columns = [pa.array([row.cells[i] for row in rows], pa.string()) for i in range(width)]
        return Block(pa.table(columns, names=self.names), np.array([row.line for row in rows], np.int64))

    def _open_parquet(self) -> Any:
        try:
            # Buffered reads keep a row group of any size out of memory.
            return pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> ValueError:
        return ValueError(f"{self.path}: the file is damaged or cut short ({' '.join(str(error).split())})")

    def _parquet_blocks(self) -> Iterator[Block]:
        row = 1
        with self._open_parquet() as file:
            try:
                for batch in file.iter_batches(_PARQUET_BLOCK_ROWS, use_threads=False):
                    columns = [self._as_text(*pair) for pair in zip(self.names, batch.columns, strict=True)]
                    yield Block(pa.table(columns, names=self.names), np.arange(row, row + len(batch)))
                    row += len(batch)
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error) from None

    def _as_text(self, name: str, column: Any) -> Any:
        try:
            return column.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            cause = f"column {name!r} holds {column.type}, expected one number or text per row"
            raise ValueError(f"{self.path}: {cause}") from None


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _has_empty_row(table: Any) -> bool:
    for name in table.column_names:
        table = table.filter(pc.equal(pc.utf8_trim_whitespace(table[name]), ""))
        if not len(table):
            return False
    return True
