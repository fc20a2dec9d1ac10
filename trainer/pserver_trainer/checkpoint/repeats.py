"""Finds an id that occurs twice among more ids than should be held in memory."""

import contextlib
import tempfile

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.ids import route, shuffle

BUCKET_IDS = 1 << 23


class RepeatFinder(contextlib.ExitStack):
    """Ids sorted by their hash into buckets, each small enough to sort. If there are several, they are files."""

    def __init__(self, count: int) -> None:
        super().__init__()
        buckets = max(1, -(-count // BUCKET_IDS))
        self._starts = np.arange(buckets, dtype=np.uint64) * np.uint64((2**64 - 1) // buckets)
        in_memory = 8 * BUCKET_IDS if buckets == 1 else 1
        self._buckets = [self.enter_context(tempfile.SpooledTemporaryFile(in_memory)) for _ in range(buckets)]  # noqa: SIM115

    def add(self, ids: Indices) -> None:
        _, order, counts = route(shuffle(ids, None), self._starts)
        for bucket, share in zip(self._buckets, np.split(ids[order], np.cumsum(counts[:-1])), strict=True):
            bucket.write(share.tobytes())

    def find(self) -> int | None:
        """Some id that has been added twice, if there is one."""
        for bucket in self._buckets:
            bucket.seek(0)
            ids = np.sort(np.frombuffer(bucket.read(), np.int64))
            if len(repeats := ids[1:][ids[1:] == ids[:-1]]):
                return int(repeats[0])
        return None
