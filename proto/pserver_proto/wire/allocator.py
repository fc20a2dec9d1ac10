"""Tunes the C library's allocator for a process that keeps taking and freeing large messages.

This takes ctypes, and saves about a quarter of a large step over gRPC.
"""

import ctypes
import functools
import os
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse message buffers rather than map and fault them in anew. PSERVER_MALLOPT=0 opts out."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # musl has none.
    if mallopt and os.environ.get("PSERVER_MALLOPT") != "0":
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            mallopt(_M_ARENA_MAX, 1)  # Each further arena would take 64 MiB of the address space.
