"""A table's rows in host memory, each beside its optimizer state."""

import functools
from collections.abc import Sequence

import numpy as np

from ..arrays import DType, HostArray, Indices, as_real
from ..backend import Contribution, Staged
from ..rules import Coefficients, RowFormat, Storage
from . import optimizers
from .blocks import Blocks
from .halves import gather_widened
from .stored import first_rows, first_state, widened
from .sums import peak
from .threads import FairLock, in_shares, share_count, spread
from .unions import summed

_BATCH_BYTES = 1 << 20
_NO_SEEDS = np.empty(0, np.uint32)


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

    `gather` may run beside `update`, and then sees each row before or after it, never in between. It also takes
    an `out` of the format's `stored_dtype`.
    """

    def __init__(self, row_format: RowFormat, capacity: int | None) -> None:
        self._format = row_format
        self.blocks = Blocks(row_format.row_bytes, capacity)
        self._lock = FairLock()
        self._layout = int(row_format.rule), int(row_format.storage), row_format.state_offset
        self._row_bytes = row_format.row_bytes
        self._state_offset = row_format.state_offset

    @property
    def capacity(self) -> int:
        return self.blocks.capacity

    def release(self) -> None:
        self.blocks.release()

    def reserve(self, capacity: int) -> None:
        self.blocks.reserve(capacity)

    def initialize(self, slots: Indices, ids: Indices) -> None:
        spread(self._initialize, (slots, ids), self._row_bytes)

    def _initialize(self, slots: Indices, ids: Indices) -> None:
        batch = max(1, min(len(slots), _BATCH_BYTES // self._row_bytes))
        state = first_state(self._format, batch)
        for start in range(0, len(slots), batch):
            chosen = slots[start : start + batch]
            self.write(chosen, first_rows(self._format, ids[start : start + batch]), state[: len(chosen)])

    def gather(self, slots: Indices, ids: Indices, out: HostArray) -> None:
        copy = self.blocks.read if out.dtype == self._format.stored_dtype else self._copy_widened
        if spread(copy, (slots, out), self._state_offset, self._lock):
            unseen = np.flatnonzero(slots < 0)
            first = first_rows(self._format, ids[unseen])
            out[unseen] = first if first.dtype == out.dtype else widened(first, out.dtype)

    def _copy_widened(self, slots: Indices, out: HostArray) -> int:
        return gather_widened(self.blocks.block_table, self._format.storage == Storage.BFLOAT16, slots, out)

    def read(self, slots: Indices, values: HostArray | None, state: HostArray | None) -> None:
        if values is not None:
            spread(self.blocks.read, (slots, values), self._state_offset)
        if state is not None:
            self.blocks.read(slots, state, self._state_offset)

    def write(self, slots: Indices, values: HostArray, state: HostArray | None = None) -> None:
        self.blocks.write(slots, values)
        if state is not None:
            self.blocks.write(slots, state, self._state_offset)

    def stage(self, gradient: HostArray) -> Staged:
        largest = _peak(as_real(gradient))
        if gradient.dtype.kind == "c":
            gradient = np.ascontiguousarray(gradient.real)
            largest = peak(gradient) if np.isfinite(largest) else largest
        return Staged(gradient, largest)

    def update(
        self,
        slots: Indices,
        contributions: Sequence[Contribution],
        coefficients: Coefficients,
        seeds: HostArray | None = None,
    ) -> None:
        form, block_table = self._format, self.blocks.block_table
        numbers = _rounded(coefficients, form.dtype)
        assert (seeds is not None) == bool(form.storage)

        def update(some: Indices, gradient: HostArray, seeds: HostArray = _NO_SEEDS) -> None:
            wide = np.empty(form.width if form.storage else 0, form.dtype)
            optimizers.update(block_table, some, gradient, seeds, *self._layout, numbers, wide)

        arrays = [slots, sum_of(len(slots), contributions)]
        spread(update, arrays if seeds is None else [*arrays, seeds], self._row_bytes, self._lock)


def sum_of(count: int, contributions: Sequence[Contribution]) -> HostArray:
    """The gradient of an update of `count` slots, with one row for each."""
    if len(contributions) == 1 and contributions[0].positions is None:
        return np.asarray(contributions[0].gradient.values)
    positions = [np.arange(count) if places is None else places for _, places in contributions]
    return summed(count, positions, [gradient.values for gradient, _ in contributions])
