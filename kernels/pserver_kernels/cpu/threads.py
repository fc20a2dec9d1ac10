"""Spreads large operations over cores. Rows are independent, so the bits do not depend on how."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from ..arrays import HostArray

T = TypeVar("T")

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


def share_count(size: int) -> int:
    """How many threads are worth using on so many bytes."""
    return max(1, min(_threads, size // _MIN_SHARE_BYTES))


def in_shares(work: Callable[[int], T], shares: int) -> list[T]:
    """Call `work` with each share's number, side by side. There are at most as many shares as threads."""
    running = [_pool.submit(work, share) for share in range(1, shares)] if _pool else []
    try:
        mine = work(0)
    finally:
        if running:
            wait(running)
    return [mine, *(future.result() for future in running)]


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
    work: Callable[..., object], arrays: Sequence[HostArray], row_bytes: int, lock: FairLock | None = None
) -> bool:
    """Call `work` on matching pieces of the arrays, and say whether any call returned something true.

    `lock` is held meanwhile, but let go every few megabytes.
    """
    count = len(arrays[0])
    guard = lock or contextlib.nullcontext()
    found = False
    if count * row_bytes <= _MIN_SHARE_BYTES:
        with guard:
            return bool(work(*arrays))
    share = max(
        min(max(-(-count // _threads) * row_bytes, _MIN_SHARE_BYTES), _MAX_SHARE_BYTES) // row_bytes, 1
    )
    for start in range(0, count, share * _threads):
        begins = range(start, min(start + share * _threads, count), share)
        pieces = [[array[begin : begin + share] for array in arrays] for begin in begins]
        with guard:
            found |= any(in_shares(lambda k: work(*pieces[k]), len(pieces)))  # noqa: B023
    return found
