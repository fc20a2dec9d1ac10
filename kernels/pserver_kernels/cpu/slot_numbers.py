"""A small number for each slot of a table that grows."""

import numpy as np

from ..arrays import Indices
from .blocks import Blocks, locate, look_ahead
from .jit import I64, NONE, kernel, reads, writes
from .simd import pointer

NUMBER_BYTES = 4
MAX_NUMBER = 2**32 - 2


class SlotNumbers:
    """For each slot a number up to `MAX_NUMBER`, or -1, which is what every slot starts with."""

    def __init__(self) -> None:
        self._blocks = Blocks(NUMBER_BYTES)
        self.reserve = self._blocks.reserve
        self.clear = self._blocks.release

    def get(self, slots: Indices) -> Indices:
        """A negative slot gives -1."""
        numbers = np.empty(len(slots), np.int64)
        _get(self._blocks.block_table, slots, numbers)
        return numbers

    def set(self, slots: Indices, numbers: Indices | int) -> None:
        self._blocks.write(slots, np.full(len(slots), numbers + 1).astype(np.uint32)[:, None])


@kernel(NONE(reads(I64), reads(I64), writes(I64)))
def _get(block_table: Indices, slots: Indices, numbers: Indices) -> None:
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, NUMBER_BYTES)
        numbers[i] = (
            np.int64(pointer(locate(block_table, slots[i]), np.uint32)[0]) - 1 if slots[i] >= 0 else -1
        )
