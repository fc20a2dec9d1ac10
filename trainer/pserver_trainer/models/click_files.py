"""Streams a click log, delimited or Parquet, as Arrow blocks of bounded size."""

from __future__ import annotations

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
from numpy.typing import NDArray

from pserver_trainer.models.cells import parse_label
from pserver_trainer.models.delimited import Layout, Row, clean, find_layout, problem, trimmed

_LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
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
    """A file's columns, named in lower case. `numeric` are those that are numbers by name or by type."""

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path
        labels = _LABEL_NAMES if label is None else (clean(label).casefold(),)
        floats: list[str] = []
        self._layout = None if _is_parquet(path) else _find_layout(path, labels, named=label is not None)
        if self._layout is None:
            with self._open_parquet() as file:
                schema = file.schema_arrow
            self.names = [clean(name).casefold() for name in schema.names]
            floats = [n for n, t in zip(self.names, schema.types, strict=True) if pa.types.is_floating(t)]
        else:
            self.names = self._layout.header or _default_names(self._layout)
        self.separator = self._layout.separator if self._layout else None
        self.label = self._check_names(labels)
        self.features = [name for name in self.names if name != self.label]
        self.numeric = [name for name in self.features if name in floats or _NUMERIC_NAME.fullmatch(name)]

    def problem(self, origin: int, cause: str) -> ValueError:
        if self._layout is None:
            return ValueError(f"{self.path}, row {origin}: {cause}")
        return problem(self.path, origin, cause)

    def blocks(self) -> Iterator[Block]:
        if self._layout is None:
            yield from self._parquet_blocks()
            return
        for line, lines, rest in self._layout.blocks():
            block = self._plain_block(self._layout, line, lines)
            yield block or self._block_of(self._layout, list(self._layout.parse(line, lines, rest)))

    def _check_names(self, labels: Sequence[str]) -> str:
        where = f"{self.path}" if self._layout is None else f"{self.path}, line {self._layout.first.line}"
        found = [name for name in self.names if name in labels]
        name, count = Counter(self.names).most_common(1)[0]
        if "" in self.names:
            raise ValueError(f"{where}: column {self.names.index('') + 1} has no name; name or remove it")
        if count > 1:
            raise ValueError(f"{where}: {count} columns are called {name!r}; give each its own name")
        if len(found) != 1:
            raise ValueError(f"{where}: found the columns {found or self.names}; name the label with --label")
        if len(self.names) < 2:
            raise ValueError(f"{where}: found only the label, expected features beside it")
        return found[0]

    def _plain_block(self, layout: Layout, line: int, lines: list[str]) -> Block | None:
        """Parse at Arrow's speed, if each line is a full row and has no quotes."""
        text = "".join(lines)
        if '"' in text or "\0" in text:
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text.encode()),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=1 << 26),
                pyarrow.csv.ParseOptions(delimiter=layout.separator, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
            )
        except (pa.ArrowInvalid, UnicodeEncodeError):
            return None
        unlabelled = pc.any(pc.equal(pc.utf8_trim_whitespace(table[self.label]), "")).as_py()
        if unlabelled or len(table) != len(lines):
            return None
        return Block(table, np.arange(line, line + len(lines)))

    def _block_of(self, layout: Layout, rows: list[Row]) -> Block:
        width = len(self.names)
        for line, cells in rows:
            if len(cells) < width or any(cells[width:]):
                cause = f"found {len(cells)} field(s) between {layout.separated_by}, expected {width}"
                raise self.problem(line, f"{cause} as on line {layout.first.line}")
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
            cause = f"column {name!r} holds {column.type}, expected one number or text a row"
            raise ValueError(f"{self.path}: {cause}") from None


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _find_layout(path: Path, labels: Sequence[str], *, named: bool) -> Layout:
    def is_data(cells: list[str]) -> bool:
        return not named and len(cells) > 1 and parse_label(cells[0]) is not None

    def is_header(names: list[str]) -> bool:
        # A row of data may hold "click" or "y" as a value, but it holds its label too.
        is_row = not named and any(parse_label(name) is not None for name in names)
        return len(names) > 1 and not is_row and any(name in labels for name in names)

    expected = f"a header with a column {labels[0]!r} (--label names another)"
    return find_layout(
        path, is_header, is_data, expected if named else f"a label and features, or {expected}"
    )


def _default_names(layout: Layout) -> list[str]:
    line, cells = layout.first
    if len(cells) > 2 and cells == [str(n) for n in range(len(cells))]:
        cause = "found 0, 1, 2, ..., which may number the columns; remove it, or add a header above it"
        raise problem(layout.path, line, cause)
    if len(trimmed(cells)) <= len(_CRITEO) <= len(cells):
        return _CRITEO
    return ["label", *(f"c{n}" for n in range(1, len(cells)))]
