"""A shard's data directory: `snapshot-N` holds the state at the start of `log-N`, and later logs follow on."""

import contextlib
import errno
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS
from pserver_proto.formats import atomic_files
from pserver_proto.tables.optimizers import rules_of_format
from pserver_proto.wire.payload import Payload

from ..core.dispatch import replay
from ..core.shard import ShardBroken, ShardCore, new_lineage
from ..tables.catalog import Catalog
from . import log_format
from .log import Log
from .log_format import RecordReader, StorageError
from .progress import Progress
from .replay_time import ReplayTime, replay_limit
from .snapshot_base import SnapshotBase
from .snapshots import SnapshotWriter, read_snapshot

MIN_LOG_LIMIT = 256 << 20
_LOG_TO_TABLES = 4
_LOOK_BYTES = 1 << 20
_NAME = re.compile(r"(log|snapshot)-(\d{8,})(\.tmp)?")
_LOCK_FILE = "lock"
_JOINING_FILE = "joining"
"""While this exists, the other files hold only part of a copy of the shard whose address it holds."""
_LOCK_SECONDS = 2.0
"""A process that was just killed may hold the lock for a moment longer."""


class DataDir:
    """A shard's locked data directory. Opening it recovers `core`, and changes no data until all is read."""

    def __init__(
        self,
        folder: Path,
        catalog: Catalog,
        *,
        fsync: bool = False,
        log_limit: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._folder = folder
        self._catalog = catalog
        self._log_limit = log_limit
        self._older_logs = 0
        """The bytes of the closed segments that a recovery would replay."""
        self._next_look = 0
        self._base: SnapshotBase | None = None
        self._dropped_at_snapshot_start = self._dropped_before_snapshot = 0
        """The catalog's `dropped_file_bytes` when the last snapshot began, and when the last finished one did."""
        self._replay_time = ReplayTime(catalog)
        self._replay_limit = 0.0
        """The seconds of replay that the tables allowed when they were last looked at."""
        self._progress = progress or Progress()
        self._progress.begin("opening its data directory")
        with contextlib.ExitStack() as self._resources:
            self._lock()
            self.joining: str | None = None
            """The text of that file, if it exists."""
            if (folder / _JOINING_FILE).exists():
                self.joining = (folder / _JOINING_FILE).read_text()
                self._remove_before(math.inf)
            if self.joining == "":
                # It was being emptied, and has no primary to copy. So it starts as a new folder does.
                atomic_files.sync_folder(folder)
                atomic_files.remove(folder / _JOINING_FILE)
                self.joining = None
            if not self._numbers("log") and not self._numbers("snapshot"):
                self._write_segment(0, new_lineage(), 0)
            start = max(self._numbers("snapshot"), default=0)
            self._segment = max(start, *self._numbers("log"), 0)
            self.core, last = self._recover(start)
            # The last process may have been killed between a rename and its sync.
            atomic_files.sync_folder(folder)
            atomic_files.sync_parent(folder)
            self.log = Log(folder / "reserve", self._replay_time, fsync=fsync)
            self._resources.callback(self.log.close)
            self.log.open(self._path("log", self._segment), last.end)
            if last.format < log_format.FORMAT:
                self._leave_old_format()
            self._remove_before(start)
            self.log.syncs_later = lambda: not self.core.pair.is_alone
            self.core.journal = self.log if self.joining is None else None
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _lock(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # Earlier releases lock only the folder. On NFS that keeps out this host's processes and no others.
        with contextlib.suppress(OSError):
            self._hold(self._folder, os.O_RDONLY)
        path = self._folder / _LOCK_FILE
        try:
            self._hold(path, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            raise StorageError(
                f"{str(path)!r} cannot be locked: {error.strerror}; "
                "--data-dir needs a writable folder on a file system that has flock"
            ) from None

    def _hold(self, path: Path, flags: int) -> None:
        descriptor = self._resources.enter_context(atomic_files.opened(path, flags))
        if not atomic_files.try_lock(descriptor, _LOCK_SECONDS):
            raise StorageError(
                f"{str(self._folder)!r} is in use by another shard; give each its own --data-dir"
            )

    def _path(self, kind: str, number: int) -> Path:
        return self._folder / f"{kind}-{number:08d}"

    def _entries(self) -> list[re.Match[str]]:
        return [match for name in os.listdir(self._folder) if (match := _NAME.fullmatch(name))]

    def _numbers(self, kind: str) -> list[int]:
        return [int(match[2]) for match in self._entries() if match[1] == kind and not match[3]]

    def _write_segment(self, number: int, lineage: int, previous_size: int) -> int:
        """A segment starts with whose it is, and how long the one before it is."""
        identity = pb.ShardInfo(index=self._catalog.shard, shards=self._catalog.shards, lineage=lineage)
        size = np.array([previous_size], "<u8").view(np.uint8)
        pieces = [log_format.PREAMBLE, *log_format.encode(identity.SerializeToString(), size)]
        atomic_files.write_atomically(self._path("log", number), pieces)
        return sum(map(len, pieces))

    def _recover(self, start: int) -> tuple[ShardCore, RecordReader]:
        """The recovered core, and the reader that has read the last segment."""
        catalog = self._catalog
        core, previous = None, None
        for number in range(start, self._segment + 1):
            reader = RecordReader(self._path("log", number), may_be_torn=number == self._segment)
            records = iter(reader)
            message, size = next(records, (None, None))
            if message is None or size is None:
                raise reader.damaged("its first record is missing")
            identity = pb.ShardInfo.FromString(message)
            if (identity.index, identity.shards) != (catalog.shard, catalog.shards):
                raise StorageError(
                    f"{str(self._folder)!r} holds shard {identity.index} of {identity.shards}, not "
                    f"{catalog.shard} of {catalog.shards}; pass --shard {identity.index} --shards {identity.shards}, "
                    "or another --data-dir, and use `pserver move` to change the count"
                )
            if core is None:
                core = ShardCore(catalog, identity.lineage)
                if start:
                    snapshot = self._path("snapshot", start)
                    self._base = read_snapshot(snapshot, core, time.monotonic(), self._progress)
                segments = [self._path("log", each) for each in range(start, self._segment + 1)]
                self._progress.begin("replaying its log", segments)
            elif previous is not None:
                if identity.lineage != core.lineage or previous.end != size.view("<u8")[0]:
                    raise previous.damaged(f"it does not end where {reader.path.name} goes on")
                self._older_logs += previous.end
            self._replay(core, reader, records)
            previous = reader
        assert core and previous
        return core, previous

    def _replay(
        self, core: ShardCore, reader: RecordReader, records: Iterator[tuple[bytes, Payload]]
    ) -> None:
        with rules_of_format(reader.format):
            for message, payload in records:
                self._progress.reach(self._older_logs + reader.end)
                record = pb.Request.FromString(message)
                try:
                    replay(core, record, payload, time.monotonic())
                    self._replay_time.count(record, len(payload))
                except (*REFUSALS, ShardBroken) as error:
                    raise StorageError(
                        f"{str(reader.path)!r} cannot be replayed at byte {reader.end}: {error}"
                    ) from None
        self._progress.reach(self._older_logs + reader.end)

    def _leave_old_format(self) -> None:
        """A segment's format says how its records replay, so new records need a segment of today's."""
        while True:
            try:
                # The new segment states the old one's size, which a power cut must not take back.
                self.log.flush()
                self._start_segment()
                return
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.log.lend_reserve():
                    raise StorageError(
                        f"{str(self._folder)!r} cannot take a log of format {log_format.FORMAT}: "
                        f"{error.strerror}; start the shard again when its disk can be written"
                    ) from None

    def _remove_before(self, number: float) -> None:
        for match in self._entries():
            if match[3] or int(match[2]) < number:
                atomic_files.remove(self._folder / match[0])

    def discard(self, primary: str) -> None:
        """Stop logging and remove all data, to take a copy of another shard. No snapshot may be under way."""
        atomic_files.write_atomically(self._folder / _JOINING_FILE, [primary.encode()])
        self.joining = primary
        self.core.journal = self._base = None
        self._remove_before(math.inf)

    def keep(self) -> None:
        """Log again. The folder is whole once the next snapshot is."""
        self._segment += 1
        self.log.open(
            self._path("log", self._segment), self._write_segment(self._segment, self.core.lineage, 0)
        )
        self.core.journal = self.log

    @property
    def log_bytes(self) -> int:
        return self._older_logs + self.log.size

    def wants_snapshot(self) -> bool:
        """Whether the log is too large, too slow to replay, or worth trading while the disk still has room."""
        if self.joining is not None:
            return self.core.journal is not None
        if self._replay_may_lack_disk():
            return True
        size = self.log_bytes
        # A --log-limit is the operator's own choice between recovery time and writing.
        seconds = 0.0 if self._log_limit else self._replay_time.seconds
        if size < self._next_look and seconds <= self._replay_limit:
            return False
        # Not the catalog's own figure, which leaves out rows that are on a GPU.
        tables = sum(table.info().bytes for table in self._catalog)
        on_disk = sum(table.rows.stored * table.form.row_bytes for table in self._catalog if table.disk)
        # A snapshot writes only those rows on disk that have changed, so they are no reason for a long log.
        limit = self._log_limit or max(MIN_LOG_LIMIT, _LOG_TO_TABLES * tables)
        self._replay_limit = replay_limit(tables + on_disk)
        if size > limit or seconds > self._replay_limit:
            return True
        whole = tables + on_disk
        if size > 2 * tables + _LOOK_BYTES and whole < self.log.room() < 2 * whole + size:
            return True
        self._next_look = min(size + _LOOK_BYTES, limit + 1)
        return False

    def _replay_may_lack_disk(self) -> bool:
        """Until a snapshot leaves out a dropped table, a restart must find room to make its file again."""
        disk, dropped = self._catalog.disk, self._catalog.dropped_file_bytes - self._dropped_before_snapshot
        return bool(disk and dropped and disk.folder.free_bytes() < 2 * dropped)

    def begin_snapshot(self) -> SnapshotWriter:
        """Start a new segment, and a frozen view of the state at its start. Must not run beside the core."""
        self._start_segment()
        self._replay_time.snapshot_begun()
        self._dropped_at_snapshot_start = self._catalog.dropped_file_bytes
        return SnapshotWriter(self._path("snapshot", self._segment), self.core, self._base)

    def _start_segment(self) -> None:
        number = self._segment + 1
        path, size = self._path("log", number), self.log.size
        self.log.sync()  # A refused write may have been cut off since the last sync.
        try:
            self.log.open(path, self._write_segment(number, self.core.lineage, size))
        except OSError:
            self._take_back(path)
            raise
        self._segment = number
        self._older_logs += size

    def _take_back(self, segment: Path) -> None:
        """The old segment goes on growing, so no file may claim to follow it."""
        try:
            if segment.exists():
                atomic_files.remove(segment)
                atomic_files.sync_folder(self._folder)
        except OSError as error:
            raise ShardBroken(
                f"{str(segment)!r} can be neither used nor removed: {error.strerror}"
            ) from error

    def finish_snapshot(self, writer: SnapshotWriter) -> None:
        """Publish a snapshot whose row files are all written. The files that it replaces go last."""
        self._base = writer.finish()
        self._replay_time.snapshot_finished()
        self._dropped_before_snapshot = self._dropped_at_snapshot_start
        self._older_logs = self._next_look = 0
        self._remove_before(self._segment)
        if self.joining is not None:
            atomic_files.remove(self._folder / _JOINING_FILE)
            atomic_files.sync_folder(self._folder)
            self.joining = None
