"""The newest records of a primary's log, kept in memory until its other copy has logged them too."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Allocate, Payload, PayloadPlan

MAX_BYTES = 64 << 20
_BATCH_BYTES = 16 << 20
_LEAST_BYTES = 16 << 10
"""A record counts for at least this much, so that a full feed of small ones is no slower to catch up with."""


class Record(NamedTuple):
    """A serialized Request and its payload."""

    request: bytes
    payload: Payload

    @property
    def size(self) -> int:
        return max(len(self.request) + len(self.payload), _LEAST_BYTES)


class Feed:
    """The records that one standby, or one copy that is joining, still lacks.

    The core's thread may `append` while the event loop does the rest, so no field has two writers.
    """

    def __init__(self, pairing: pb.Pairing, number: int, *, holds_writers: bool) -> None:
        self.pairing = pairing
        """The shard's pairing once that copy is its standby."""
        self.acknowledged = number
        """The last record that the copy has."""
        self.holds_writers = holds_writers
        """Whether writers wait while the feed is full. If not, it overflows."""
        self.has_overflowed = False
        self._records: deque[Record] = deque()
        self._appended_bytes = self._acknowledged_bytes = 0

    @property
    def copy(self) -> int:
        return self.pairing.standby

    @property
    def size(self) -> int:
        return self._appended_bytes - self._acknowledged_bytes

    @property
    def is_empty(self) -> bool:
        return not self._records

    @property
    def is_full(self) -> bool:
        return self.size > MAX_BYTES

    def append(self, record: Record) -> None:
        if self.is_full and not self.holds_writers:
            self.has_overflowed = True
        if not self.has_overflowed:
            self._records.append(record)
            self._appended_bytes += record.size

    def keep_newest(self) -> None:
        """For a replay of the log, whose older records the standby must have acknowledged."""
        while self.is_full:
            self.acknowledge(self.acknowledged + 1)

    def acknowledge(self, number: int) -> bool:
        """Let go of the records up to `number`. Returns whether the feed can go on from there."""
        if self.has_overflowed or not 0 <= number - self.acknowledged <= len(self._records):
            return False
        while self.acknowledged < number:
            self._acknowledged_bytes += self._records.popleft().size
            self.acknowledged += 1
        return True

    def next_records(self) -> tuple[list[Record], int]:
        """As many as one batch takes, and how many more there are."""
        records, count, size = list(self._records), 0, 0
        while count < len(records) and (not count or size + records[count].size <= _BATCH_BYTES):
            size += records[count].size
            count += 1
        return records[:count], len(records) - count


def pack(records: Sequence[Record], batch: pb.Batch, allocate: Allocate) -> Payload:
    plan = PayloadPlan()
    places = [plan.place(len(record.payload)) for record in records]
    packed = plan.allocate(allocate)
    for (request, payload), at in zip(records, places, strict=True):
        batch.records.add(request=request, at=at, size=len(payload))
        packed[at : at + len(payload)] = payload
    return packed


def unpack(batch: pb.Batch, packed: Payload) -> list[tuple[pb.Request, Payload]]:
    return [(pb.Request.FromString(each.request), packed[each.at :][: each.size]) for each in batch.records]
