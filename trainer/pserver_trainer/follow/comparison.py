"""Finds the changes of a table that has no cursor, by comparing all its rows with the serving ones."""

import numpy as np

from pserver_kernels.arrays import HostArray, Indices

from ..batches.routing import Router
from .difference import Difference
from .serving import Serving


class Comparison:
    """One table's comparison. Unless the table stores every row, it keeps 8 bytes for each id of the source."""

    def __init__(self, serving: Serving, router: Router, stored: int, difference: Difference) -> None:
        self._serving, self._router, self._difference = serving, router, difference
        self._unmatched = 0 if router.spec.is_dense else stored
        """How many serving rows have not been found in the source so far."""
        self._matched: list[Indices] = [np.empty(0, np.int64)]

    def add(self, ids: Indices, values: HostArray) -> None:
        served = self._serving.rows(self._router, ids)
        bits = f"u{values.itemsize}"  # As numbers, 0 and -0 would pass for the same.
        differs = (served.view(bits) != values.view(bits)).any(axis=1)
        if not self._router.spec.is_dense:
            stored = self._serving.contains(self._router, ids)
            differs |= ~stored
            self._matched.append(ids[stored])
            self._unmatched -= len(self._matched[-1])
        self._difference.add(self._router, ids[differs], values[differs])

    def finish(self) -> None:
        """Delete the serving rows that the source has not shown."""
        if not self._unmatched:
            return
        matched, self._matched = np.concatenate(self._matched), []
        matched.sort()
        for ids in self._serving.stored_ids(self._router.spec.name):
            gone = (
                ids[matched.take(np.searchsorted(matched, ids), mode="clip") != ids] if len(matched) else ids
            )
            self._difference.add(self._router, gone, None)
