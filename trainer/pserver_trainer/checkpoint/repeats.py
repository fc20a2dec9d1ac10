"""Finds an id that occurs twice among more ids than should be held in memory."""

import contextlib
import tempfile

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.ids import route, shuffle

BUCKET_IDS = 1 << 23


class RepeatFinder(contextlib.ExitStack):
    """At most `count` ids, in memory if they are few. Otherwise in files by their hash, each small enough to sort."""

    def __init__(self, count: int) -> None:
        super().__init__()
        buckets = max(1, -(-count // BUCKET_IDS))
        self._starts = np.arange(buckets, dtype=np.uint64) * np.uint64((2**64 - 1) // buckets)
        self._ids = np.empty(count if buckets == 1 else 0, np.int64)
        self._added = 0
        files = buckets if buckets > 1 else 0
        self._buckets = [self.enter_context(tempfile.SpooledTemporaryFile(1)) for _ in range(files)]  # noqa: SIM115

    def add(self, ids: Indices) -> None:
        if not self._buckets:
            self._ids[self._added : self._added + len(ids)] = ids
            self._added += len(ids)
            return
        _, order, counts = route(shuffle(ids, None), self._starts)
        for bucket, share in zip(self._buckets, np.split(ids[order], np.cumsum(counts[:-1])), strict=True):
            bucket.write(share.tobytes())

    def find(self) -> int | None:
        """Some id that has been added twice, if there is one."""
        if not self._buckets:
            return _sort_for_repeat(self._ids[: self._added])
        room = np.empty(max(bucket.tell() for bucket in self._buckets), np.uint8)
        for bucket in self._buckets:
            bucket.seek(0)
            size = bucket.readinto(room.data)
            if (repeat := _sort_for_repeat(room[:size].view(np.int64))) is not None:
                return repeat
        return None


def _sort_for_repeat(ids: Indices) -> int | None:
    """Sorts in place, since a copy would double the memory."""
    ids.sort()
    repeats = ids[1:][ids[1:] == ids[:-1]]
    return int(repeats[0]) if len(repeats) else None
