"""Finds the changes of a table that has no cursor, by comparing all its rows with the serving ones."""

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.cpu.stored import first_rows, widened

from ..batches.routing import Router
from .difference import Difference
from .serving import Serving


class Comparison:
    """One table's comparison. Unless the source shows a row for every id, it keeps 8 bytes for each that it shows."""

    def __init__(
        self, serving: Serving, router: Router, written_only: bool, stored: int, difference: Difference
    ) -> None:
        self._serving, self._router, self._difference = serving, router, difference
        self._unmatched = 0 if router.spec.is_dense and not written_only else stored
        """How many serving rows have not been found in the source so far."""
        self._matched: list[Indices] = [np.empty(0, np.int64)]

    def add(self, ids: Indices, values: HostArray) -> None:
        differs = _differ(self._serving.rows(self._router, ids), values)
        is_dense = self._router.spec.is_dense
        stored = np.ones(len(ids), np.bool_) if is_dense else self._serving.contains(self._router, ids)
        if self._unmatched:
            self._matched.append(ids[stored])
            self._unmatched -= len(self._matched[-1])
        differs |= ~stored
        self._difference.add(self._router, ids[differs], values[differs])

    def finish(self) -> None:
        """Delete the serving rows that the source has not shown, which in a dense table resets them."""
        if not self._unmatched:
            return
        matched, self._matched = np.concatenate(self._matched), []
        matched.sort()
        spec, form = self._router.spec, self._router.spec.row_format
        for records in self._serving.stored_rows(spec.name):
            ids = records["ids"]
            gone = np.ones(len(ids), np.bool_)
            if len(matched):
                gone = matched.take(np.searchsorted(matched, ids), mode="clip") != ids
            if spec.is_dense:
                gone &= _differ(records["values"], widened(first_rows(form, ids), form.dtype))
            self._difference.add(self._router, ids[gone], None)


def _differ(rows: HostArray, others: HostArray) -> HostArray:
    bits = f"u{rows.itemsize}"  # As numbers, 0 and -0 would pass for the same.
    differs: HostArray = (rows.view(bits) != others.view(bits)).any(axis=1)
    return differs
