"""Memory that stands for a device's, or for pinned host memory."""

import ctypes
import mmap
import os
import weakref

import numpy as np

capacity = int(os.environ.get("HOST_CUPY_BYTES", 1 << 36))
_LARGEST_SPOILED = 16 << 20
"""Larger allocations stay untouched, and so take no real memory."""
_libc = ctypes.CDLL(None)
_allocations = {}
streams = weakref.WeakValueDictionary()
"""By address, the stream that made an allocation. CuPy's pool gives it to that stream again once it is freed."""


def allocate(size, place):
    """Bytes on the device numbered `place`, or with "pinned" on the host."""
    if place != "pinned" and used(place) + size > capacity:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    region = mmap.mmap(-1, pages + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(region, np.uint8, size, (pages - size) // 16 * 16)
    start = array.ctypes.data
    guard = start + size + -(start + size) % mmap.PAGESIZE
    assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    if size <= _LARGEST_SPOILED:
        array[:] = 0x5A
    _allocations[start] = (size, place)
    weakref.finalize(array, _allocations.pop, start)
    return array


def used(place):
    return sum(size for size, where in _allocations.copy().values() if where == place)


def place_of(address, size):
    """Where `size` bytes lie, if they are all in one live allocation."""
    spans = _allocations.copy().items()
    return next((place for start, (n, place) in spans if start <= address <= start + n - size), None)
