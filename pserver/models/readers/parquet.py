"""Streams a Parquet file, or a folder of its parts, as columns of text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from pserver.models.readers.cells import column_name
from pserver.models.readers.text import damaged

_BLOCK_ROWS = 8192

Columns = tuple[Sequence[int], list[Any]]  # some rows' numbers, and an Arrow array of strings per column


def parquet_parts(path: Path) -> list[Path]:
    """The Parquet files that `path` stands for, if any. Writers start their other files' names with _ or a dot."""
    if not path.is_dir():
        return [path] if _is_parquet(path) else []
    parts = sorted(part for part in path.iterdir() if not part.name.startswith(("_", ".")))
    if odd := next((part for part in parts if not _is_parquet(part)), None):
        raise ValueError(f"{path} holds {odd.name!r}, expected a file, or a folder with only Parquet files")
    return parts


def parquet_columns(part: Path) -> list[tuple[str, bool]]:
    """Each column's name, and whether it holds floats."""
    with _opened(part) as file:
        return [(column_name(field.name), pa.types.is_floating(field.type)) for field in file.schema_arrow]


def read_parts(parts: Sequence[Path], wanted: Sequence[str]) -> Iterator[Columns]:
    """Yield the `wanted` columns, some rows at a time. Rows are numbered from 1, through all the parts."""
    end, first = 1, {name for name, _ in parquet_columns(parts[0])}
    for part in parts:
        places = {name: i for i, (name, _) in enumerate(parquet_columns(part))}
        if odd := sorted((set(wanted) - set(places)) | (set(places) - first)):
            cause = f"only one of it and {parts[0].name} has the column {odd[0]!r}"
            raise ValueError(f"{part}: {cause}; write every part with the same columns")
        with _opened(part) as file:
            for batch in file.iter_batches(_BLOCK_ROWS, use_threads=False):
                rows = range(end, end := end + len(batch))
                yield rows, [_as_text(part, name, batch.column(places[name])) for name in wanted]


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


@contextlib.contextmanager
def _opened(part: Path) -> Iterator[Any]:
    try:
        # Buffered reads keep a row group of any size out of memory.
        with pyarrow.parquet.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise damaged(part, error) from None


def _as_text(part: Path, name: str, column: Any) -> Any:
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        cause = f"column {name!r} holds {column.type}, expected one number or text per row"
        raise ValueError(f"{part}: {cause}; leave it out with --ignore") from None
