"""The rows that a checkpoint lacks, and that must be made up for a table to read as it did at the save."""

import logging
from collections.abc import Iterator

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.stored import first_rows
from pserver_kernels.errors import BadValue
from pserver_kernels.rules import FirstValues
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import ROW_FILE_BYTES
from pserver_proto.formats.saved_rows import in_storage_of
from pserver_proto.tables.initializers import reach
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.tables.stored_values import largest_stored
from pserver_proto.wire.payload import Records

from .manifest import SavedTable

logger = logging.getLogger("pserver")

_MANY_ROWS = 10**7


class FirstRows:
    """First values for the ids that a checkpoint lacks, unless the target gives the same by itself.

    A dense table's unwritten rows get those of the saved table, and other ids those of the target. No id may come
    twice, since a copy of any of a load's messages may reach its shard after the later ones.
    """

    def __init__(self, saved: SavedTable, target: TableSpec) -> None:
        """`saved` has the name that it was saved with."""
        self._saved, self._target = saved.spec, target
        height = (saved.spec.height or 0) if saved.spec.is_dense else 0
        self._unwritten = range(height if saved.written_only and not _reads_alike(saved.spec, target) else 0)
        self._beyond = range(height, height if target.grows else target.height or 0)
        """Where the target has a row from the start, and the saved table had none."""
        try:
            self._found = np.zeros(len(self._unwritten if saved.spec.is_dense else self._beyond), np.bool_)
        except (MemoryError, ValueError):
            raise CheckpointError(
                f"{target} is too tall for the ids that the checkpoint lacks to be given rows; "
                "load it into a table with tier='disk', and the saved name, init and storage_dtype"
            ) from None
        if target.grows and len(self._unwritten) >= _MANY_ROWS:
            logger.warning(
                "%s: the load must make and store all %d rows, also those that had never been written; they stay "
                "unwritten in a dense table with tier='disk', and the saved name, init and storage_dtype",
                target,
                height,
            )

    def leave_out(self, saved_ids: Indices) -> None:
        if len(self._found):
            self._found[saved_ids] = True

    def check_storable(self) -> None:
        """Refuse unwritten rows that are too large for the target's storage."""
        # Rounding to the saved storage may have raised a value a little.
        if 2 * reach(self._saved.init) > largest_stored(self._target):
            try:
                for ids in self._lacking(self._unwritten):
                    self._rows(self._saved, ids)
            except BadValue as error:
                raise CheckpointError(f"a row that had never been written: {error}") from None

    def totals(self, saved_rows: Indices) -> Indices:
        """How many rows each shard gets in all, given how many it gets from the files."""
        target, placement = self._target, Placement(self._target, len(saved_rows))
        if not target.grows or (self._unwritten and self._unwritten.stop == target.height):
            return np.array(placement.heights, np.int64)
        return sum((placement.route(ids).counts for ids in self._lacking(self._unwritten)), saved_rows)

    def __iter__(self) -> Iterator[Records]:
        """In the target's storage, and without optimizer state. No piece is empty."""
        for run, spec in ((self._unwritten, self._saved), (self._beyond, self._target)):
            for ids in self._lacking(run):
                yield self._rows(spec, ids)

    def _rows(self, spec: TableSpec, ids: Indices) -> Records:
        return in_storage_of(self._target, {"ids": ids, "values": first_rows(spec.row_format, ids)})

    def _lacking(self, run: range) -> Iterator[Indices]:
        piece = max(ROW_FILE_BYTES // (self._target.row_format.row_bytes + 8), 1)
        for start in run[::piece]:
            ids = np.arange(start, min(start + piece, run.stop))
            if len(ids := ids[~self._found[ids]] if start < len(self._found) else ids):
                yield ids


def _reads_alike(saved: TableSpec, target: TableSpec) -> bool:
    """Whether the target needs no row for an id to be stored and to read as the saved table's first values."""
    first = saved.row_format.first
    # Zeros survive any rounding, and first values that were not rounded are rounded just as the target's own.
    rounds_alike = first == FirstValues() or saved.storage_dtype in (None, target.storage_dtype)
    return target.is_dense and target.grows and first == target.row_format.first and rounds_alike
