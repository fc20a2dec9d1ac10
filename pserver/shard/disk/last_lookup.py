"""Saves looking up one batch again and again.

A step on the disk tier asks for the same rows to see whether they are cached, to pull them, to check them and to update
them. In a large table each lookup misses the processor's caches.
"""

from collections.abc import Callable

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_proto.tables.footprint import REMEMBERED_IDS


class LastLookup:
    """A lookup that remembers its last answer. Its owner calls `forget` whenever an answer may change."""

    def __init__(self, look_up: Callable[[Indices], Indices]) -> None:
        self._look_up = look_up
        self.forget()

    def forget(self) -> None:
        self._keys = self._found = np.empty(0, np.int64)

    def __call__(self, keys: Indices) -> Indices:
        if len(keys) > REMEMBERED_IDS:
            return self._look_up(keys)
        if not np.array_equal(keys, self._keys):
            self._keys, self._found = keys.copy(), self._look_up(keys)
        return self._found.copy()
