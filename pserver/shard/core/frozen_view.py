"""A shard's state at one instant, read out piece by piece while steps go on.

A row that is about to change is copied out first, unless it has been already, so the view costs one byte per
row and whatever the disk has not yet taken.
"""

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.formats.row_files import ROW_FILE_BYTES
from pserver_proto.wire.payload import Records

from ..tables.slot_maps import DenseSlotMap, IndexedSlotMap
from ..tables.table import Table
from .rounds import AcceptedPart


class _Frozen:
    """The rows, or the waiting counts, of one table as they were. It watches the slot map for changes."""

    def __init__(self, table: Table, slot_map: DenseSlotMap | IndexedSlotMap, content: int) -> None:
        self.table, self.slot_map = table, slot_map
        self._content, self._steps = content, table.steps
        self._done = np.zeros(slot_map.end, np.bool_)
        self._cursor = 0
        self._queue: list[Records] = []
        self.backlog = 0
        slot_map.watcher = self

    def skip(self, slots: Indices) -> None:
        self._done[slots[slots < len(self._done)]] = True

    def preserve(self, slots: Indices) -> None:
        slots = slots[slots < len(self._done)]
        slots = slots[~self._done[slots]]
        self._done[slots] = True
        for start in range(0, len(slots), self.table.rows_per_piece):
            records = self.table.records(
                self._content, slots[start:][: self.table.rows_per_piece], self._steps
            )
            self._queue.append(records)
            self.backlog += _size(records)

    @property
    def swept(self) -> bool:
        return self._cursor >= len(self._done)

    def sweep(self) -> None:
        stop = min(self._cursor + self.table.rows_per_piece, len(self._done))
        self.preserve(np.arange(self._cursor, stop))
        self._cursor = stop

    def take(self) -> list[Records]:
        taken, size = [], 0
        while self._queue and size < ROW_FILE_BYTES // 2:
            taken.append(self._queue.pop())
            size += _size(taken[-1])
        self.backlog -= size
        return taken


def _size(records: Records) -> int:
    return sum(array.nbytes for array in records.values())


class FrozenView:
    """All that a snapshot will hold: the state, the open round's parts, and the tables as they were."""

    def __init__(self, state: pb.Snapshot, parts: list[AcceptedPart], tables: list[Table]) -> None:
        self.state, self.parts = state, parts
        self._frozen = [_Frozen(table, table.rows, pb.Scan.ROWS) for table in tables]
        self._frozen += [_Frozen(table, table.waiting, pb.Scan.WAITING) for table in tables if table.waiting]
        self.abandoned = False

    @property
    def backlog(self) -> int:
        """Bytes copied out and not yet taken."""
        return sum(frozen.backlog for frozen in self._frozen)

    def take(self) -> tuple[str, list[Records]] | None:
        """A table's name and the pieces of its next row file, which may be empty. None means that all are taken."""
        if not self._frozen:
            return None
        frozen = max(self._frozen, key=lambda candidate: candidate.backlog)
        if frozen.backlog < ROW_FILE_BYTES // 2:
            frozen.sweep()
        pieces = frozen.take()
        if frozen.swept and not frozen.backlog:
            frozen.slot_map.watcher = None
            self._frozen.remove(frozen)
        return frozen.table.spec.name, [piece for piece in pieces if len(piece["ids"])]

    def close(self) -> None:
        """Let go of the tables. If pieces remain, the view is abandoned."""
        self.abandoned |= bool(self._frozen)
        for frozen in self._frozen:
            frozen.slot_map.watcher = None
        self._frozen = []
