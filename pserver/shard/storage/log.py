"""The open segment of a shard's log."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.formats import atomic_files
from pserver_proto.wire.payload import Payload

from ..core.shard import ShardBroken
from ..tables.memory import key_on_this_machine
from . import log_format
from .replay_time import ReplayTime

RESERVE_BYTES = 1 << 20
_RESERVE_STEP = 64 << 10
_ROOM_CHECK_BYTES = 1 << 20


class Log:
    """The journal on disk. A file of reserved space lets rounds be refused and finished even on a full disk."""

    def __init__(self, reserve: Path, replay_time: ReplayTime, *, fsync: bool) -> None:
        self._replay_time = replay_time
        self._fsync = fsync
        self._reserve = os.open(reserve, os.O_RDWR | os.O_CREAT, 0o666)
        self._reserved = os.fstat(self._reserve).st_size
        self._descriptor = -1
        self._switching = threading.Lock()
        """Keeps a sync in another thread off a descriptor that `open` is closing."""
        self._synced = 0
        self.syncs_later: Callable[[], bool] = lambda: False
        """Whether whoever answers for a record will call `sync` first, once for many records."""
        self._room = 0
        self._checked_at = 0
        self.size = 0
        """The bytes in the open segment."""
        self.written = 0
        """The bytes that this process has appended, to all segments."""

    def open(self, path: Path, end: int) -> None:
        """Go on in `path`, dropping whatever follows `end`."""
        descriptor = os.open(path, os.O_WRONLY)
        os.ftruncate(descriptor, end)
        with self._switching:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = descriptor
        self.size = end
        self._room = 0
        # A killed process may have left a record unsynced, and a repeat of it is acknowledged without a write.
        self.sync()

    def sync(self) -> None:
        if self._fsync:
            try:
                self._write_out()
            except OSError as error:
                # The system may have dropped the pages, and would report success the next time.
                raise ShardBroken(f"the log cannot be synced: {error.strerror}") from error

    def owes_sync(self, written: int) -> bool:
        return self._fsync and self._synced < written

    def flush(self) -> None:
        """Write out what is cached, beside appends, for a log that does not sync its records."""
        if not self._fsync:
            self._write_out()

    def _write_out(self) -> None:
        with self._switching:
            written = self.written
            os.fsync(self._descriptor)
            self._synced = written

    def close(self) -> None:
        for descriptor in (self._descriptor, self._reserve):
            if descriptor >= 0:
                os.close(descriptor)
        self._descriptor = self._reserve = -1

    def room(self) -> int:
        """Free disk. While there is plenty, the file system is asked only now and then."""
        if self._room < 1024 * _ROOM_CHECK_BYTES or self.written - self._checked_at > _ROOM_CHECK_BYTES:
            disk = os.fstatvfs(self._reserve)
            self._room = max(disk.f_bavail * disk.f_frsize - (RESERVE_BYTES - self._reserved), 0)
            self._checked_at = self.written
        return self._room

    def append(self, record: pb.Request, payload: Payload, *, essential: bool) -> None:
        pieces = log_format.encode(record.SerializeToString(), payload)
        while True:
            try:
                if not essential:
                    self._fill_reserve()
                end = atomic_files.write_at(self._descriptor, self.size, pieces)
                break
            except OSError as error:
                self._room = 0
                self._cut_back()
                self._reserved = os.fstat(self._reserve).st_size
                # Reads wait for commits, so however many steps are refused, half is left for those.
                if not (essential and self._release(0 if record.HasField("commit") else RESERVE_BYTES // 2)):
                    raise OutOfSpace(f"its log cannot be written: {error.strerror}") from None
        self.written += end - self.size
        self.size = end
        if self._fsync and (record.HasField("pairing") or not self.syncs_later()):
            self.sync()
        self._replay_time.count(record, len(payload))

    def _fill_reserve(self) -> None:
        if self._reserved < RESERVE_BYTES:
            # Random, so that a file system that compresses cannot save the space.
            filler = os.urandom(RESERVE_BYTES - self._reserved)
            self._reserved = atomic_files.write_at(self._reserve, self._reserved, [filler])

    def is_full(self) -> bool:
        try:
            self._fill_reserve()
        except OSError:
            self._reserved = os.fstat(self._reserve).st_size
        return self._reserved < RESERVE_BYTES

    def disk(self) -> int:
        return key_on_this_machine(os.fstat(self._reserve).st_dev)

    def lend_reserve(self) -> bool:
        """Free some disk for a file that the shard cannot start without, unless commits need what is left."""
        return self._release(RESERVE_BYTES // 4)

    def _release(self, floor: int) -> bool:
        """Give back some of the reserve, if it is larger than `floor`."""
        if self._reserved > floor:
            with contextlib.suppress(OSError):
                os.ftruncate(self._reserve, size := max(self._reserved - _RESERVE_STEP, floor))
                self._reserved = size
                return True
        return False

    def _cut_back(self) -> None:
        try:
            os.ftruncate(self._descriptor, self.size)
        except OSError as error:
            raise ShardBroken(f"a failed write cannot be removed from the log: {error.strerror}") from error
