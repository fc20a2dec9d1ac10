"""A table's rows in host memory, each beside its optimizer state."""

import functools
from collections.abc import Sequence

import numpy as np

from ..arrays import DType, HostArray, Indices, as_real
from ..backend import Contribution, Staged
from ..rules import Coefficients, RowFormat
from . import optimizers
from .blocks import Blocks
from .first_values import fill_first_values
from .sums import peak
from .threads import FairLock, in_shares, share_count, spread
from .unions import summed

_BATCH_BYTES = 1 << 20


@functools.lru_cache(64)
def _rounded(coefficients: Coefficients, dtype: DType) -> HostArray:
    return np.array(coefficients, dtype)


def _peak(values: HostArray) -> float:
    if (shares := share_count(values.nbytes)) == 1:
        return peak(values)
    pieces = np.array_split(values, shares)
    return float(np.max(in_shares(lambda share: peak(pieces[share]), shares)))


class CpuStore:
    """A `RowStore` in host memory.

    `gather` may run beside `update`, and then sees each row before or after it, never in between.
    """

    def __init__(self, row_format: RowFormat, capacity: int | None) -> None:
        self._format = row_format
        self._blocks = Blocks(row_format.row_bytes, capacity)
        self._lock = FairLock()
        self._rule = int(row_format.rule)
        self._row_bytes = row_format.row_bytes
        self._state_offset = row_format.width * row_format.dtype.itemsize

    @property
    def capacity(self) -> int:
        return self._blocks.capacity

    def release(self) -> None:
        self._blocks.release()

    def reserve(self, capacity: int) -> None:
        self._blocks.reserve(capacity)

    def initialize(self, slots: Indices, ids: Indices) -> None:
        spread(self._initialize, slots, ids, self._row_bytes)

    def _initialize(self, slots: Indices, ids: Indices) -> None:
        form = self._format
        batch = max(1, min(len(slots), _BATCH_BYTES // form.row_bytes))
        rows = np.zeros((batch, form.width + form.state_width), form.dtype)
        rows[:, form.width : form.width + form.accumulator_width] = form.accumulator
        for start in range(0, len(slots), batch):
            chosen = slots[start : start + batch]
            fill_first_values(form.first, ids[start : start + batch], rows[: len(chosen), : form.width])
            self._blocks.write(chosen, rows[: len(chosen)])

    def gather(self, slots: Indices, ids: Indices, out: HostArray) -> None:
        if spread(self._blocks.read, slots, out, self._state_offset, self._lock):
            unseen = np.flatnonzero(slots < 0)
            rows = np.empty((len(unseen), self._format.width), self._format.dtype)
            fill_first_values(self._format.first, ids[unseen], rows)
            out[unseen] = rows

    def read_state(self, slots: Indices, out: HostArray) -> None:
        self._blocks.read(slots, out, self._state_offset)

    def write(self, slots: Indices, values: HostArray, state: HostArray | None = None) -> None:
        self._blocks.write(slots, values)
        if state is not None:
            self._blocks.write(slots, state, self._state_offset)

    def stage(self, gradient: HostArray) -> Staged:
        largest = _peak(as_real(gradient))
        if gradient.dtype.kind == "c":
            gradient = np.ascontiguousarray(gradient.real)
            largest = peak(gradient) if np.isfinite(largest) else largest
        return Staged(gradient, largest)

    def update(
        self, slots: Indices, contributions: Sequence[Contribution], coefficients: Coefficients
    ) -> None:
        block_table = self._blocks.block_table
        rule = self._rule
        numbers = _rounded(coefficients, self._format.dtype)

        def update(some: Indices, gradient: HostArray) -> None:
            optimizers.update(block_table, some, gradient, rule, numbers)

        spread(update, slots, self._sum(len(slots), contributions), self._row_bytes, self._lock)

    def _sum(self, count: int, contributions: Sequence[Contribution]) -> HostArray:
        if len(contributions) == 1 and contributions[0].positions is None:
            return np.asarray(contributions[0].gradient.values)
        positions = [np.arange(count) if places is None else places for _, places in contributions]
        return summed(count, positions, [gradient.values for gradient, _ in contributions])
