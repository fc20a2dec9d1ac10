"""Spreads large operations over cores. Rows are independent, so the bits do not depend on how."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from ..arrays import HostArray

_MIN_SHARE_BYTES = 1 << 20
"""Less than this is done sooner than handed over."""
_MAX_SHARE_BYTES = 8 << 20

_threads = 1
_pool: ThreadPoolExecutor | None = None


def set_threads(count: int) -> None:
    """How many threads one operation may use, the caller's included. Call it while none is running."""
    global _threads, _pool
    if _pool is not None:
        _pool.shutdown()
    _threads = count
    _pool = ThreadPoolExecutor(count - 1, "pserver-kernel") if count > 1 else None


class FairLock:
    """A lock that a thread cannot release and take again while another is waiting for it."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._turn:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def spread(
    work: Callable[[HostArray, HostArray], object],
    slots: HostArray,
    rows: HostArray,
    row_bytes: int,
    lock: FairLock | None = None,
) -> bool:
    """Call `work` on matching pieces of two arrays, and say whether any call returned something true.

    `lock` is held meanwhile, but let go every few megabytes.
    """
    count = len(slots)
    guard = lock or contextlib.nullcontext()
    found = False
    if count * row_bytes <= _MIN_SHARE_BYTES:
        with guard:
            return bool(work(slots, rows))
    share = max(
        min(max(-(-count // _threads) * row_bytes, _MIN_SHARE_BYTES), _MAX_SHARE_BYTES) // row_bytes, 1
    )
    for start in range(0, count, share * _threads):
        begins = range(start, min(start + share * _threads, count), share)
        mine, *others = [(slots[begin : begin + share], rows[begin : begin + share]) for begin in begins]
        with guard:
            running = [_pool.submit(work, *piece) for piece in others] if _pool else []
            try:
                found |= bool(work(*mine))
            finally:
                wait(running)
            found |= any([future.result() for future in running])  # noqa: C419
    return found
