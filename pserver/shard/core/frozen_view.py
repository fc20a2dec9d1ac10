"""Tables as they were at one instant, read out piece by piece while steps go on.

A row that is about to change is copied out first, unless it has been already. So a view costs one byte per row, and
the copies that its reader has not yet taken. Snapshots, saves, exports and feeds of changes all read such views.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import DiskError
from pserver_proto.formats.row_files import ROW_FILE_BYTES
from pserver_proto.wire.payload import Records

from ..tables.scans import unwritten
from ..tables.table import Table

_BATCH_BYTES = 512
"""About what the objects around a batch of copies take."""


class Piece(NamedTuple):
    """Some of one table's rows or waiting counts, or the ids of some that are `removed`. It may be empty."""

    table: str
    content: "pb.Scan.Content"
    removed: bool
    batches: list[Records]

    def joined(self) -> Records:
        if len(self.batches) <= 1:
            return self.batches[0] if self.batches else {}
        return {name: np.concatenate([batch[name] for batch in self.batches]) for name in self.batches[0]}


class _Section:
    """The rows, or the waiting counts, of one table as they were. It watches the slot map for changes."""

    def __init__(
        self,
        view: "FrozenView",
        table: Table,
        content: "pb.Scan.Content",
        since: pb.Version | None,
        grace: int,
    ) -> None:
        slot_map = table.waiting if content == pb.Scan.WAITING else table.rows
        assert slot_map
        self._view, self.table, self._slot_map = view, table, slot_map
        self._content, self._steps = content, table.steps - grace
        self._changes = slot_map.changes(since, table.steps, grace) if since else None
        self.done = np.zeros(0 if self._changes and self._changes.is_empty else slot_map.end, np.bool_)
        self.slots = len(self.done)
        self._cursor = 0
        """The slots below this have been seen to, and so have those that are `done`."""
        self._rows: list[Records] = []
        self._removed: list[Records] = []
        self.backlog = 0
        gone = self._changes.gone if self._changes else ()
        for start in range(0, len(gone), ROW_FILE_BYTES // 8):
            self._keep(self._removed, {"ids": np.asarray(gone[start:][: ROW_FILE_BYTES // 8])})
        slot_map.watchers += (self,)

    def close(self) -> None:
        self._slot_map.watchers = tuple(other for other in self._slot_map.watchers if other is not self)

    def skip(self, slots: Indices) -> None:
        self.done[slots[slots < len(self.done)]] = True

    def preserve(self, slots: Indices) -> None:
        slots = slots[(slots >= self._cursor) & (slots < len(self.done))]
        for start in range(0, len(slots), self.table.rows_per_piece):
            if not self._view.abandoned:
                self._view.guard(self._copy, slots[start:][: self.table.rows_per_piece])

    def _copy(self, slots: Indices) -> None:
        slots = slots[~self.done[slots]]
        self.done[slots] = True
        if self._changes:
            slots, expired = self._changes.among(slots)
            self._keep(self._removed, {"ids": expired})
        if len(slots):
            self._keep(self._rows, self.table.records(self._content, slots, self._steps))

    def _keep(self, queue: list[Records], batch: Records) -> None:
        if len(batch["ids"]):
            queue.append(batch)
            self._count(_size(batch))

    def _count(self, size: int) -> None:
        self.backlog += size
        self._view.backlog += size

    @property
    def swept(self) -> bool:
        return self._cursor >= len(self.done)

    def sweep(self) -> None:
        start, end, at_most = self._cursor, len(self.done), self.table.rows_per_piece
        if self._changes:
            slots, stop = self._changes.candidates(start, end, at_most)
        else:
            slots = np.arange(start, stop := min(start + at_most, end))
        self._copy(slots)
        self._cursor = stop

    def take(self) -> Piece:
        """Until all is swept, it gives nothing rather than a small piece."""
        removed = sum(map(_size, self._removed)) > self.backlog // 2
        queue, taken, size = self._removed if removed else self._rows, [], 0
        if self.swept or self.backlog >= ROW_FILE_BYTES // 2:
            while queue and size < ROW_FILE_BYTES // 2:
                taken.append(queue.pop())
                size += _size(taken[-1])
        self._count(-size)
        return Piece(self.table.spec.name, self._content, removed, taken)


class _UnwrittenSection:
    """The rows of a dense table on the disk tier that had never been written. No later write changes what they were."""

    backlog = slots = 0

    def __init__(self, table: Table) -> None:
        self.table = table
        self._slots_then = table.rows.end
        self._cursor, self._end = 0, table.implied_rows or 0
        self._rows: list[Records] = []

    def close(self) -> None:
        pass

    @property
    def swept(self) -> bool:
        return self._cursor >= self._end

    def sweep(self) -> None:
        stop = min(self._cursor + self.table.rows_per_piece, self._end)
        records, _ = unwritten(self.table, pb.Scan.VALUES, np.arange(self._cursor, stop), self._slots_then)
        self._rows, self._cursor = [records] if len(records["ids"]) else [], stop

    def take(self) -> Piece:
        rows, self._rows = self._rows, []
        return Piece(self.table.spec.name, pb.Scan.VALUES, False, rows)


def _size(batch: Records) -> int:
    return _BATCH_BYTES + sum(array.nbytes for array in batch.values())


class FrozenView:
    """Some tables of a shard as they were when they were added. `take` must not run beside a request."""

    def __init__(self) -> None:
        self._sections: list[_Section | _UnwrittenSection] = []
        self.backlog = 0
        """Bytes copied out and not yet taken."""
        self.slots = 0
        """How many slots it watches, at one byte each."""
        self.abandoned = False

    def add(
        self,
        table: Table,
        content: "pb.Scan.Content",
        since: pb.Version | None = None,
        *,
        with_expired: bool = False,
    ) -> None:
        """Without `since`, the view has all that is stored. With it, only what has changed, which must be known.

        A copy that is to take writes needs `with_expired`, which adds the ids that are in the table's `grace`.
        """
        self._add(_Section(self, table, content, since, table.grace if with_expired else 0))

    def add_unwritten(self, table: Table) -> None:
        """The values of the table's `implied_rows` that `add` leaves out."""
        self._add(_UnwrittenSection(table))

    def _add(self, section: _Section | _UnwrittenSection) -> None:
        self._sections.append(section)
        self.slots += section.slots
        self._drop_if_read(section)

    def guard(self, copy: Callable[[Indices], None], slots: Indices) -> None:
        """Every copy that a change causes goes through here. A snapshot's have their memory reserved."""
        try:
            copy(slots)
        except DiskError:
            self.close()

    @property
    def is_read(self) -> bool:
        return not self._sections

    def needs(self, table: Table) -> bool:
        return any(section.table is table for section in self._sections)

    def take(self) -> Piece | None:
        """The next piece, or None once all are taken."""
        if not self._sections:
            return None
        section = max(self._sections, key=lambda candidate: candidate.backlog)
        if section.backlog < ROW_FILE_BYTES // 2 and not section.swept:
            section.sweep()
        piece = section.take()
        self._drop_if_read(section)
        return piece

    def _drop_if_read(self, section: _Section | _UnwrittenSection) -> None:
        if section.swept and not section.backlog:
            section.close()
            self._sections.remove(section)
            self.slots -= section.slots

    def close(self) -> None:
        """Let go of the tables. If pieces remain, the view is abandoned."""
        self.abandoned |= bool(self._sections)
        for section in self._sections:
            section.close()
        self._sections = []
        self.backlog = self.slots = 0
