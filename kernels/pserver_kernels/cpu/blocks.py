"""Rows kept in separate blocks of memory, and the kernels that move them.

Slot `s` is row `s & (2**shift - 1)` of block `s >> shift`. A shard's table grows by blocks, and a trainer's
batch has one block per shard, so the same kernels serve both. Kernels find the rows through a block table, which is
the array `[shift, row bytes, *block addresses]`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numba import types

from ..arrays import CACHE_LINE, HostArray, Indices, address_of
from ..pages import SMALL_PAGES_UP_TO, Pages, lasting_bytes
from .jit import I64, NONE, helper, kernel, reads, writes
from .simd import pointer, prefetch, row_loop

T = TypeVar("T")

ONE_BLOCK = 62
BLOCK_BYTES = 64 << 20
AHEAD = 24
"""How many rows ahead kernels prefetch short rows. Long ones are a third as many ahead."""
_SHORT_ROW_BYTES, _PREFETCH_BYTES = 256, 1024


def block_table_of(blocks: Sequence[HostArray], shift: int, row_bytes: int) -> Indices:
    """The caller keeps `blocks` alive for as long as it uses the block table."""
    return np.array([shift, row_bytes, *map(address_of, blocks)], np.int64)


class Blocks:
    """Memory for rows that grows without moving any. The system backs a page when it is first written."""

    def __init__(self, row_bytes: int, capacity: int | None = None) -> None:
        self._row_bytes = row_bytes
        self._shift = (BLOCK_BYTES // row_bytes | 1).bit_length() - 1 if capacity is None else ONE_BLOCK
        self._blocks = [] if capacity is None else [lasting_bytes(capacity * row_bytes)]
        self._pages: list[Pages] = []
        self._on_huge_pages = 0
        """How many of the blocks that `reserve` has added are."""
        self.capacity = capacity or 0
        self.block_table = block_table_of(self._blocks, self._shift, row_bytes)

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            count = ((capacity - self.capacity - 1) >> self._shift) + 1
            added = [Pages(self._row_bytes << self._shift) for _ in range(count)]
            self._pages += added
            self._blocks += [pages.array for pages in added]
            self.capacity += count << self._shift
            self.block_table = block_table_of(self._blocks, self._shift, self._row_bytes)
        if capacity * self._row_bytes > SMALL_PAGES_UP_TO:
            for pages in self._pages[self._on_huge_pages :]:
                pages.use_huge_pages(len(pages.array))
            self._on_huge_pages = len(self._pages)

    def release(self, kept: int = 0) -> None:
        """Give back the memory that `reserve` has added, but for the first `kept` rows. The capacity stays."""
        for number, pages in enumerate(self._pages):
            pages.release(max(kept - (number << self._shift), 0) * self._row_bytes)
        self._on_huge_pages = min(self._on_huge_pages, kept >> self._shift)

    def read(self, slots: Indices, out: HostArray, offset: int = 0) -> int:
        """Fill the matrix `out` from each slot's row, from `offset` bytes in. Skips and counts negative slots."""
        return gather(self.block_table, offset, slots, out.view(np.uint8)) if out.size else 0

    def write(self, slots: Indices, values: HostArray, offset: int = 0) -> None:
        if values.size:
            scatter(self.block_table, offset, slots, values.view(np.uint8))


@helper
def locate(block_table: Indices, slot: int) -> int:
    """The address of a slot's row."""
    shift = block_table[0]
    return block_table[np.uint64(2 + (slot >> shift))] + (slot & ((1 << shift) - 1)) * block_table[1]  # type: ignore[no-any-return]


@helper
def look_ahead(block_table: Indices, slots: Indices, i: int, size: int, offset: int = 0) -> None:
    """Prefetch `size` bytes of the row that the loop will reach soon."""
    ahead = i + (AHEAD if size <= _SHORT_ROW_BYTES else AHEAD // 3)
    if ahead < len(slots):
        slot = slots[np.uint64(ahead)]
        if slot >= 0:
            start, wanted = locate(block_table, slot) + offset, min(size, _PREFETCH_BYTES)
            for line in range(0, wanted, CACHE_LINE):
                prefetch(start + line)
            prefetch(start + wanted - 1)


_copy_words = row_loop(lambda _, target, source: [source])


@helper
def copy_row(target: int, source: int, size: int) -> None:
    _copy_words((np.float32(0),), size >> 2, (target, source))
    if size & 3:
        for byte in range(size & -4, size):
            pointer(target, np.uint8)[byte] = pointer(source, np.uint8)[byte]


@helper
def start_of(array: HostArray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


def for_short_rows(loop: Callable[..., T]) -> Callable[..., T]:
    """Make a helper of `loop(size, *rest)`, with a copy of its own for each of the usual short row sizes.

    A row of a size that is known when compiling needs no inner loops, which would take longer than the row.
    """
    body = helper(loop)

    @helper
    def choose(size: int, rest: tuple[Any, ...]) -> T:
        if size == 32:
            return body(32, *rest)
        if size == 64:
            return body(64, *rest)
        if size == 128:
            return body(128, *rest)
        return body(size, *rest)

    return choose


@for_short_rows
def _gather(size: int, block_table: Indices, offset: int, slots: Indices, target: int) -> int:
    skipped = 0
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, size, offset)
        if slots[i] >= 0:
            copy_row(target + i * size, locate(block_table, slots[i]) + offset, size)
        else:
            skipped += 1
    return skipped


@kernel(I64(reads(I64), I64, reads(I64), writes(types.uint8, 2)))
def gather(block_table: Indices, offset: int, slots: Indices, out: HostArray) -> int:
    """Returns how many slots were negative, and so skipped."""
    return _gather(out.shape[1], (block_table, offset, slots, start_of(out)))


@kernel(NONE(reads(I64), I64, reads(I64), reads(types.uint8, 2)))
def scatter(block_table: Indices, offset: int, slots: Indices, values: HostArray) -> None:
    size, source = values.shape[1], start_of(values)
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, size, offset)
        copy_row(locate(block_table, slots[i]) + offset, source + i * size, size)
