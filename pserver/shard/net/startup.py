"""What a shard tells its clients while it compiles kernels and recovers its data."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

from ..storage.progress import Position, Progress

_STALL_SECONDS = 10.0


class Startup:
    """A watch on the thread that starts a shard. Clients wait for a start that advances, but not for a stuck one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.progress = Progress()
        self._clock = clock
        self._cpu_clock: int | None = None
        self._last_seen: tuple[Position, int] | None = None
        self._moved_at = clock()
        self._finished = asyncio.Event()

    def watch_this_thread(self) -> None:
        """Count this thread's CPU time as progress, since compiling, or one large record, moves no position."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def finish(self) -> None:
        self._finished.set()

    async def wait(self, seconds: float) -> None:
        """Return when the start has finished, or after `seconds`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._finished.wait(), seconds)

    def is_advancing(self) -> bool:
        seen = self.progress.position, self._cpu_time()
        if seen != self._last_seen:
            self._last_seen = seen
            self._moved_at = self._clock()
        return self._clock() - self._moved_at < _STALL_SECONDS

    def _cpu_time(self) -> int:
        with contextlib.suppress(OSError):  # The thread has ended.
            if self._cpu_clock is not None:
                return time.clock_gettime_ns(self._cpu_clock)
        return 0

    def describe(self) -> str:
        text = f"the shard is {self.progress.position}"
        if self.is_advancing():
            return text
        return f"{text}, and has made no progress for {self._clock() - self._moved_at:.0f} s"
