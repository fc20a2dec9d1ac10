"""A table's rows in a file that is only ever written in large segments, since a disk takes those fastest.

A row that is written again gets a new record in the segment that is being filled, the head, and its old record is
dead. The next head is the segment with the fewest live records, which are moved to its start.
"""

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, address_of
from pserver_kernels.cpu.disk_records import CHECKSUM, SLOT, pack, record_words, unpack
from pserver_kernels.cpu.slot_numbers import MAX_NUMBER, SlotNumbers
from pserver_kernels.pages import Pages
from pserver_proto.errors import DiskError, OutOfSpace
from pserver_proto.tables.footprint import SEGMENT_BYTES

from .folder import BLOCK, WorkingFile

_SLOTS_AT_ONCE = 1 << 20


class Layout:
    """The sizes in a file of rows of one length.

    It has three records for every two rows. With less to spare, each head would have more records to move.
    """

    def __init__(self, row_bytes: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.words = record_words(row_bytes)
        self.record_bytes = 8 * self.words
        self.per_segment = max(segment_bytes // self.record_bytes, 1)
        self.segment_bytes = -(-self.per_segment * self.record_bytes // BLOCK) * BLOCK

    def segments_for(self, rows: int) -> int:
        return -(-3 * rows // (2 * self.per_segment))

    def rows_in(self, segments: int) -> int:
        return 2 * segments * self.per_segment // 3


class Segments:
    """The newest record of each slot that has been written. Rows come from and go to places in a block table."""

    def __init__(self, file: WorkingFile, layout: Layout) -> None:
        self.file, self._layout = file, layout
        self.capacity = 0
        self._records = SlotNumbers()
        """Records are numbered through the whole file."""
        self._live: HostArray = np.zeros(0, np.int64)
        self._fillings: HostArray = np.zeros(0, np.uint64)
        """For each segment, how often it has been the head. A write that the disk has lost shows by this."""
        self._unreadable: set[int] = set()
        self._head_bytes = Pages(layout.segment_bytes).array
        self._head_records = np.ndarray((layout.per_segment, layout.words), np.uint64, self._head_bytes)
        self._head: int | None = None
        self._filled = 0

    def reserve(self, capacity: int) -> None:
        """Make room for this many slots, or raise OutOfSpace."""
        if capacity <= self.capacity:
            return
        layout = self._layout
        count = layout.segments_for(capacity)
        if count * layout.per_segment > MAX_NUMBER:
            raise OutOfSpace(
                f"a table holds at most {2 * MAX_NUMBER // 3} rows on one shard's disk; add shards"
            )
        self._records.reserve(layout.rows_in(count))
        live, fillings = (np.pad(each, (0, count - len(each))) for each in (self._live, self._fillings))
        self.file.extend(count * layout.segment_bytes)
        self._live, self._fillings, self.capacity = live, fillings, layout.rows_in(count)

    def clear(self) -> None:
        self._records.clear()
        self._live[:] = 0
        self._head = None

    def _seals(self, records: Indices) -> HostArray:
        fillings: HostArray = self._fillings[records // self._layout.per_segment]
        return np.asarray(fillings << np.uint64(32) | records.view(np.uint64))

    def read(self, slots: Indices, block_table: Indices, places: Indices) -> None:
        """Raises DiskError unless every row is whole."""
        layout, records = self._layout, self._records.get(slots)
        order = np.argsort(records)
        slots, places, records = slots[order], places[order], records[order]
        if len(records) and records[0] < 0:
            raise self._damaged()
        segments, within = np.divmod(records, layout.per_segment)
        within *= layout.record_bytes
        seals = self._seals(records)

        def take(some: Indices, addresses: Indices) -> None:
            if unpack(addresses, layout.words, slots[some], seals[some], block_table, places[some]) < len(
                some
            ):
                raise self._damaged()

        (in_head,), (in_file,) = (segments == self._head).nonzero(), (segments != self._head).nonzero()
        take(in_head, address_of(self._head_bytes) + within[in_head])
        offsets = (segments * layout.segment_bytes + within)[in_file]
        for some, addresses in self.file.read_scattered(offsets, layout.record_bytes):
            take(in_file[some], addresses)

    def _damaged(self) -> DiskError:
        return self.file.error("has a damaged row")

    def write(self, slots: Indices, block_table: Indices, places: Indices) -> None:
        """Store the rows of distinct slots. After a DiskError, they must be written again before they are read."""
        per_segment, old = self._layout.per_segment, self._records.get(slots)
        np.subtract.at(self._live, old[old >= 0] // per_segment, 1)
        self._records.set(slots, -1)
        while len(slots):
            head = self._next_head() if self._head is None or self._filled == per_segment else self._head
            start, count = self._filled, min(len(slots), per_segment - self._filled)
            records = head * per_segment + np.arange(start, start + count)
            out = self._head_records[start : start + count]
            pack(block_table, places[:count], slots[:count], self._seals(records), out)
            self._records.set(slots[:count], records)
            self._live[head] += count
            self._filled += count
            slots, places = slots[count:], places[count:]

    def _next_head(self) -> int:
        layout = self._layout
        if self._head is not None:
            self.file.write(self._head * layout.segment_bytes, self._head_bytes)
            self._head = None
        head = self._emptiest()
        first = head * layout.per_segment
        kept = self._read_live(head) if self._live[head] else np.empty(0, np.int64)
        moved, records = self._head_records[kept], first + np.arange(len(kept))
        # A record is sealed again without being checked, so one that is damaged stays so.
        moved[:, CHECKSUM] ^= self._seals(first + kept)
        self._fillings[head] += 1
        moved[:, CHECKSUM] ^= self._seals(records)
        self._head_records[: len(kept)] = moved
        self._records.set(moved[:, SLOT].astype(np.int64), records)
        self._live[head] = self._filled = len(kept)
        self._head = head
        return head

    def _emptiest(self) -> int:
        if not self._unreadable:
            return int(self._live.argmin())
        last_resort = np.isin(np.arange(len(self._live)), list(self._unreadable)) & (self._live > 0)
        return int(np.where(last_resort, self._layout.per_segment - 0.5, self._live).argmin())

    def _read_live(self, segment: int) -> Indices:
        """Read a segment into the head's memory. Returns the places of its live records."""
        layout = self._layout
        self._unreadable.add(segment)
        self.file.read(segment * layout.segment_bytes, self._head_bytes)
        self._unreadable.remove(segment)
        named = self._head_records[:, SLOT]
        slots = np.where(named < self.capacity, named.view(np.int64), -1)
        (kept,) = (self._records.get(slots) == segment * layout.per_segment + np.arange(len(slots))).nonzero()
        if len(kept) < self._live[segment]:
            self._forget_all_in(segment)
        return np.asarray(kept)

    def _forget_all_in(self, segment: int) -> None:
        """Damage has hidden whose some records are. Their slots are left without one, and read as damaged."""
        for start in range(0, self.capacity, _SLOTS_AT_ONCE):
            slots = np.arange(start, min(start + _SLOTS_AT_ONCE, self.capacity))
            self._records.set(slots[self._records.get(slots) // self._layout.per_segment == segment], -1)
