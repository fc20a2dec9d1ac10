"""Spreads large operations over cores. Rows are independent, so the bits do not depend on how."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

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
    _threads, _pool = count, ThreadPoolExecutor(count - 1, "pserver-kernel") if count > 1 else None


class FairLock:
    """A lock that a thread cannot release and take again while another is waiting for it."""

    def __init__(self) -> None:
        self._turn, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turn:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def spread(count: int, row_bytes: int, work: Callable[[slice], None], lock: FairLock | None = None) -> None:
    """Call `work` on slices that cover `count` rows. `lock` is held meanwhile, but let go every few megabytes."""
    even = min(max(-(-count // _threads) * row_bytes, _MIN_SHARE_BYTES), _MAX_SHARE_BYTES)
    share = max(even // row_bytes, 1)
    for start in range(0, count, share * _threads):
        others = range(start + share, min(start + share * _threads, count), share)
        with lock or contextlib.nullcontext():
            running = [_pool.submit(work, slice(begin, begin + share)) for begin in others] if _pool else []
            try:
                work(slice(start, start + share))
            finally:
                if running:
                    wait(running)
            for future in running:
                future.result()
