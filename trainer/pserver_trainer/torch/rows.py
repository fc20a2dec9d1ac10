"""Reads and writes stretches of a table's rows as tensors, a bounded piece at a time."""

from collections.abc import Iterator

import numpy as np
import torch

from ..connection import connection_of, router_of
from ..table import Table
from .selections import to_host

_CHUNK_BYTES = 64 << 20


def chunks(table: Table, start: int, stop: int) -> Iterator[slice]:
    rows = max(1, _CHUNK_BYTES // (table.dim * table.dtype.itemsize + 8))
    return (slice(first, min(first + rows, stop)) for first in range(start, stop, rows))


def exact(table: Table) -> Table:
    """A handle on the same table without a `wire_dtype`."""
    return Table(connection_of(table), router_of(table).exact())


def read(table: Table, start: int, stop: int) -> torch.Tensor:
    rows, handle = np.empty((stop - start, table.dim), table.dtype), exact(table)
    for chunk in chunks(table, start, stop):
        rows[chunk.start - start : chunk.stop - start] = handle.pull(np.arange(chunk.start, chunk.stop))
    return torch.from_numpy(rows)


def write_changes(table: Table, start: int, values: torch.Tensor) -> None:
    """Assign those rows from `start` on that differ from `values`. Collective in sync mode, where rank 0's count.

    Rows are compared in the dtype of `values`, so a model in 16 bits does not round the rows that it leaves alone.
    """
    connection = connection_of(table)
    seat = connection.session.seat
    for chunk in chunks(table, start, start + len(values)):
        if seat and seat.rank:
            chunk = slice(start, start)
        new = values[chunk.start - start : chunk.stop - start].detach().cpu()
        changed = (read(table, chunk.start, chunk.stop).to(new.dtype) != new).any(dim=1)
        if seat or changed.any():
            ids = chunk.start + np.flatnonzero(changed.numpy())
            connection.assign(router_of(table), ids, to_host(new[changed]), once=False)
