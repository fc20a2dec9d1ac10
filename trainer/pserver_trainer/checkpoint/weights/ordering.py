"""Writes rows that come in any order to a file in order of id, with large writes and in bounded memory."""

import os

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files
from pserver_proto.tables.spec import TableSpec

REGION_BYTES = 32 << 20
"""The most that a region, or the buffer, holds. About three times this is in memory at once."""
_PLACE = np.dtype(np.uint32)
_WORKING_BYTES = 32
"""Per row, for its id and the arrays that sort it."""


class RowSorter:
    """A sort in two passes of all the rows of a dense table, inside the file that is to hold them from `start`.

    A region is the part of the file for one range of ids. The first pass appends each row to its region, and
    notes its place within the region beyond the end of the rows. The second puts each region in order, and cuts
    the notes off.
    """

    def __init__(self, descriptor: int, start: int, spec: TableSpec, count: int) -> None:
        self._descriptor = descriptor
        self._start = start
        self._spec = spec
        self._count = count
        self._row = np.dtype((np.void, spec.dim * spec.dtype.itemsize))
        self._end = start + count * self._row.itemsize
        self._region_rows = max(1, min(count, REGION_BYTES // (self._row.itemsize + _WORKING_BYTES)))
        self._filled = [0] * -(-count // self._region_rows)
        """How many rows each region has been given."""
        self._ids = np.empty(self._region_rows, np.int64)
        self._rows = np.empty(self._region_rows, self._row)
        self._buffered = 0

    def add(self, ids: Indices, values: HostArray) -> None:
        rows = values.reshape(-1).view(self._row)
        while len(ids):
            taken = min(len(ids), self._region_rows - self._buffered)
            free = slice(self._buffered, self._buffered + taken)
            self._ids[free] = ids[:taken]
            self._rows[free] = rows[:taken]
            self._buffered += taken
            ids = ids[taken:]
            rows = rows[taken:]
            if self._buffered == self._region_rows:
                self._flush()

    def finish(self) -> None:
        """Call this once as many rows have been added as the table has."""
        self._flush()
        for region, count in enumerate(self._filled):
            first = region * self._region_rows
            places = self._read(self._end + first * _PLACE.itemsize, count, _PLACE)
            if not np.bincount(places, minlength=count).all():
                raise self._repeated_id()
            offset = self._start + first * self._row.itemsize
            self._rows[places] = self._read(offset, count, self._row)
            self._write(offset, self._rows[:count])
        os.ftruncate(self._descriptor, self._end)

    def _flush(self) -> None:
        regions, places = np.divmod(self._ids[: self._buffered], self._region_rows)
        # NumPy's stable sort of small integers is a radix sort.
        order = np.argsort(regions.astype(np.min_scalar_type(len(self._filled))), kind="stable")
        for region, chosen in enumerate(np.split(order, np.cumsum(np.bincount(regions))[:-1])):
            first = region * self._region_rows + self._filled[region]
            if first + len(chosen) > min((region + 1) * self._region_rows, self._count):
                raise self._repeated_id()
            self._write(self._start + first * self._row.itemsize, self._rows.take(chosen))
            self._write(self._end + first * _PLACE.itemsize, places[chosen].astype(_PLACE))
            self._filled[region] += len(chosen)
        self._buffered = 0

    def _repeated_id(self) -> CheckpointError:
        return CheckpointError(f"{self._spec} has an id twice, expected each of its ids once")

    def _write(self, offset: int, array: HostArray) -> None:
        atomic_files.write_at(self._descriptor, offset, [array.view(np.uint8).data])

    def _read(self, offset: int, count: int, dtype: np.dtype[np.generic]) -> HostArray:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
