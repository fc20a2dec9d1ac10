"""The rows that a client has fetched ahead of their pulls."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.plans import same_ids
from pserver_proto.errors import ShardUnavailable

from .backlog import Backlog
from .batches.early_rows import EarlyRows
from .batches.routing import Router

MAX_PER_TABLE = 8
MAX_WRITES = 8
"""Rows that no pull has taken after so many of this client's writes are let go."""


@dataclass(eq=False)
class _Entry:
    """Some early rows, and the last job that works on them."""

    rows: EarlyRows
    job: Future[None]
    writes: int = 0


class LookAhead:
    """Keeps prefetched rows up to date in the background, and hands them to the pull that asks for the same ids.

    That pull still asks the shards what has changed. So nothing here can change a result, and any entry may be dropped.
    """

    def __init__(self, backlog: Backlog, fetch: Callable[[Sequence[EarlyRows]], None]) -> None:
        self._backlog = backlog
        self._fetch = fetch
        self._lock = threading.RLock()
        self.entries: list[_Entry] = []
        """Oldest first."""
        self._outages = 0
        """Fetches that have given up on a shard. Those queued by then are skipped, or each would wait as long."""

    def start(self, wanted: Sequence[EarlyRows]) -> None:
        with self._lock:
            job = self._fetch_later(wanted)
            entries = self.entries
            for rows in wanted:
                name = rows.router.spec.name
                of_table = [entry for entry in entries if entry.rows.router.spec.name == name]
                surplus = of_table[: 1 - MAX_PER_TABLE]
                entries = [*(entry for entry in entries if entry not in surplus), _Entry(rows, job)]
            self.entries = entries

    def note_write(self) -> None:
        """Fetch what the write changes, once it has ended."""
        with self._lock:
            self.entries = [
                entry for entry in self.entries if entry.writes < MAX_WRITES and not _has_failed(entry)
            ]
            if not self.entries:
                return
            try:
                job = self._fetch_later([entry.rows for entry in self.entries])
                for entry in self.entries:
                    entry.job = job
                    entry.writes += 1
            except BaseException:
                # After Ctrl-C, a pull might not wait for the job, which would then write into the caller's array.
                self.entries = []
                raise

    def _fetch_later(self, wanted: Sequence[EarlyRows]) -> Future[None]:
        """Rows that are dropped before their turn neither travel nor stay in memory, however long the backlog is."""
        references = [weakref.ref(rows) for rows in wanted]
        outages = self._outages

        def job() -> None:
            left = [rows for reference in references if (rows := reference())]
            if left and outages == self._outages:
                try:
                    self._fetch(left)
                except ShardUnavailable:
                    self._outages += 1
                    raise

        return self._backlog.add(job)

    def find(self, router: Router, ids: Indices, is_pooled: bool, *, take: bool = True) -> EarlyRows | None:
        """The oldest rows that were fetched for these flat ids, once no job is working on them."""
        if self._backlog.is_this_thread:
            return None  # A future's callback would wait for itself.
        with self._lock:
            for entry in self.entries:
                rows = entry.rows
                is_alike = rows.router is router and rows.is_pooled == is_pooled
                if is_alike and (ids is rows.ids or same_ids(ids, rows.ids)):
                    break
            else:
                return None
            if take:
                self.entries = [other for other in self.entries if other is not entry]
        # After a failure the pull starts afresh, and raises the error itself if that is still there.
        return None if entry.job.exception() else rows


def _has_failed(entry: _Entry) -> bool:
    return entry.job.done() and entry.job.exception() is not None
