"""A checkpoint's table, read into memory to be used without shards."""

from __future__ import annotations

import numpy as np

from pserver_kernels.cpu.first_values import fill_first_values
from pserver_trainer.autograd.tensor import Array
from pserver_trainer.checkpoint.source import Source


class StoredTable:
    """`values` holds the stored rows in the order of their ids: all of them, for a table with a height."""

    def __init__(self, source: Source, name: str) -> None:
        table = source.manifest.table(name)
        self._format = table.spec.row_format
        ids = np.empty(table.rows, np.int64)
        values = np.empty((table.rows, self._format.width), self._format.dtype)
        done = 0
        for records in source.records(table, table.row_files):
            place = slice(done, done + len(records["ids"]))
            ids[place], values[place], done = records["ids"], records["values"], place.stop
        order = np.argsort(ids)
        self._ids = ids[order]
        self.values: Array = values[order].view(table.spec.dtype)

    def find(self, ids: Array) -> tuple[Array, Array]:
        """Each id's place in `values`, and whether it is stored there."""
        places = np.searchsorted(self._ids, ids)
        return places, np.searchsorted(self._ids, ids, side="right") > places

    def pull(self, ids: Array) -> Array:
        """As from the shards: an id that was never trained has its first values."""
        flat = ids.reshape(-1)
        places, stored = self.find(flat)
        first = np.empty((np.count_nonzero(~stored), self._format.width), self._format.dtype)
        fill_first_values(self._format.first, flat[~stored], first)
        rows = np.empty((len(flat), self.values.shape[1]), self.values.dtype)
        rows[stored], rows[~stored] = self.values[places[stored]], first.view(rows.dtype)
        return rows.reshape(*ids.shape, rows.shape[1])
