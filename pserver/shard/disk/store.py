"""The store of a table on the disk tier, and what the stores of one shard share."""

import errno
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.backend import Contribution, Staged
from pserver_kernels.cpu.store import CpuStore, sum_of
from pserver_kernels.rules import Coefficients
from pserver_proto.errors import DiskError, OutOfSpace
from pserver_proto.tables.footprint import SEGMENT_BYTES
from pserver_proto.tables.spec import TableSpec

from .cache import Cache, CacheMemory
from .folder import Folder, WorkingFile
from .segments import Layout, Segments

logger = logging.getLogger("pserver.shard")


class DiskTier:
    """A shard's `--disk-dir` and `--cache-memory`."""

    def __init__(self, path: Path, cache_bytes: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.folder = Folder(path)
        self.memory = CacheMemory(cache_bytes)
        self._segment_bytes = segment_bytes

    def layout(self, spec: TableSpec) -> Layout:
        return Layout(spec.row_format.row_bytes, self._segment_bytes)

    def file_bytes(self, spec: TableSpec, rows: int) -> int:
        layout = self.layout(spec)
        return layout.segments_for(rows) * layout.segment_bytes

    def room(self) -> int:
        """The free disk, less the segment that even one new row may add to each file."""
        return max(self.folder.free_bytes() - len(self.memory.caches) * self._segment_bytes, 0)


class DiskStore:
    """A `RowStore` whose rows are in a file. The kernels work on those in its cache, so it gives the same bits.

    Only `stage` may run beside another call, of this store or of one that shares its tier. Any call that takes slots
    may raise DiskError. No row is lost by that, though a change may have been made to only some.
    """

    def __init__(self, spec: TableSpec, tier: DiskTier) -> None:
        self._form, self._subject = spec.row_format, str(spec)
        self._has_warned = False
        try:
            self.file = WorkingFile(tier.folder, self._subject)
        except OSError as error:
            kind = OutOfSpace if error.errno in (errno.ENOSPC, errno.EDQUOT) else DiskError
            raise kind(f"{spec} can have no file under --disk-dir: {error.strerror}") from None
        self._segments = Segments(self.file, tier.layout(spec))
        self.cache = Cache(self._form, self._segments, tier.memory)
        self.stage = self.cache.rows.stage
        self.capacity = 0
        self.hits = self.misses = 0
        """Of the stored rows that `gather` has been asked for."""

    def close(self) -> None:
        self.cache.close()
        self.file.close()

    def release(self) -> None:
        self.cache.clear()
        self._segments.clear()

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._segments.reserve(capacity)
            self.cache.reserve(self._segments.capacity)
            self.capacity = self._segments.capacity

    def _pieces(self, slots: Indices) -> Iterator[slice]:
        size = self.cache.most_at_once
        return (slice(start, start + size) for start in range(0, len(slots), size))

    def is_cached(self, slots: Indices) -> bool:
        """A negative slot is not."""
        return bool(self.cache.frames_of(slots).min(initial=0) >= 0)

    def warm(self, slots: Indices) -> None:
        """Bring rows into the cache, which also proves that they can be read."""
        if not self._has_warned and (stored := np.count_nonzero(slots >= 0)) > self.cache.most_at_once:
            self._has_warned = True
            logger.warning(
                "%s: a write has %d rows, and its cache is sure of only %d; raise --cache-memory, or it will be slow",
                self._subject,
                stored,
                self.cache.most_at_once,
            )
        for some in self._pieces(slots):
            self.cache.hold(slots[some])

    def initialize(self, slots: Indices, ids: Indices) -> None:
        for some in self._pieces(slots):
            frames, _ = self.cache.hold(slots[some], read=False, change=True)
            self.cache.rows.initialize(frames, ids[some])

    def gather(self, slots: Indices, ids: Indices, out: HostArray) -> None:
        for some in self._pieces(slots):
            frames, missed = self.cache.hold(slots[some])
            self.cache.rows.gather(frames, ids[some], out[some])
            self.hits += int(np.count_nonzero(frames >= 0)) - missed
            self.misses += missed

    def read(self, slots: Indices, values: HostArray | None, state: HostArray | None) -> None:
        """Scans and snapshots read through this, so it leaves the cache as it is."""
        frames = self.cache.frames_of(slots)
        self.cache.rows.read(frames, values, state)
        if len(missing := np.flatnonzero(frames < 0)):
            fetched, places = CpuStore(self._form, len(missing)), np.arange(len(missing))
            self._segments.read(slots[missing], fetched.blocks.block_table, places)
            fetched_at = np.full(len(slots), -1)
            fetched_at[missing] = places
            fetched.read(fetched_at, values, state)

    def write(self, slots: Indices, values: HostArray, state: HostArray | None = None) -> None:
        keeps_state = state is None and self._form.state_width > 0
        for some in self._pieces(slots):
            frames, _ = self.cache.hold(slots[some], read=keeps_state, change=True)
            self.cache.rows.write(frames, values[some], None if state is None else state[some])

    def update(
        self,
        slots: Indices,
        contributions: Sequence[Contribution],
        coefficients: Coefficients,
        seeds: HostArray | None = None,
    ) -> None:
        gradient = sum_of(len(slots), contributions)
        for some in self._pieces(slots):
            frames, _ = self.cache.hold(slots[some], change=True)
            summed = [Contribution(Staged(gradient[some], 0.0))]
            self.cache.rows.update(frames, summed, coefficients, None if seeds is None else seeds[some])
