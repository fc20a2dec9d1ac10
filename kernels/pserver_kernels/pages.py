"""Memory that tables live in, and how much of it the system really backs.

Rows are read at random, so large tables get huge pages. A huge page is backed whole at its first write, so a
table that grows starts on small ones.
"""

import contextlib
import mmap

import numpy as np

from .arrays import HostArray, address_of, aligned_bytes

HUGE_PAGE = 2 << 20
SMALL_PAGES_UP_TO = 4 * HUGE_PAGE
"""The size at which memory that grows turns to huge pages."""


def map_memory(size: int) -> mmap.mmap:
    """Zeros that take address space at once, and memory only as they are written."""
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system will not map {size} bytes: {error}") from None


class Pages:
    """A mapping of zeros that starts on a huge page's boundary."""

    def __init__(self, size: int) -> None:
        self._mapping = map_memory(size + 2 * HUGE_PAGE)
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -address_of(whole) % HUGE_PAGE
        self.array: HostArray = whole[self._start : self._start + size]
        self._advise(mmap.MADV_NOHUGEPAGE, 0, len(whole))

    def use_huge_pages(self, size: int) -> None:
        self._advise(mmap.MADV_HUGEPAGE, self._start, size)

    def release(self, kept: int = 0) -> None:
        """Give back the pages after the first `kept` bytes. Their addresses read as zeros, on small pages again."""
        if kept < len(self.array):
            start = self._start + kept + -kept % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, start)
            self._advise(mmap.MADV_NOHUGEPAGE, start, len(self._mapping) - start)

    def _advise(self, advice: int, start: int, size: int) -> None:
        with contextlib.suppress(OSError):  # Linux may have been built without huge pages.
            self._mapping.madvise(advice, start, size)


def lasting_bytes(size: int) -> HostArray:
    """Zeros that are soon all written, and then kept."""
    if size < HUGE_PAGE:
        memory = aligned_bytes(size)
        memory[:] = 0
        return memory
    pages = Pages(size)
    pages.use_huge_pages(fixed_footprint(size))
    return pages.array


def fixed_footprint(size: int) -> int:
    """The memory of `lasting_bytes(size)`. Its end is rounded up to a huge page only where that wastes little."""
    rest = -size % HUGE_PAGE
    return size + rest if size >= HUGE_PAGE and rest < size // 8 else size


def growing_footprint(size: int) -> int:
    """A bound on the memory of blocks with `size` bytes written, whose last huge page is partly empty."""
    return size + min(-(-size * HUGE_PAGE // SMALL_PAGES_UP_TO), HUGE_PAGE)
