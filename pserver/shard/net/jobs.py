"""Work that may outlast a client's timeout. It runs on its own, while the client is told BUSY and asks again."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from pserver_proto.errors import Busy

T = TypeVar("T")

MAX_JOBS = 4
_SECONDS_WITHOUT_WAIT_MS = 10.0
"""A client that sets no `wait_ms` is answered when the work is done, if that is soon enough."""
_UNCLAIMED_SECONDS = 10.0
_REMEMBERED = 128


class Jobs(Generic[T]):
    """The jobs that are running or whose outcomes wait for their clients, by a key that a repeat has too."""

    def __init__(self, activity: str, limit: int = MAX_JOBS) -> None:
        self._activity, self._limit = activity, limit
        self._tasks: dict[bytes, asyncio.Task[T]] = {}
        self._remembered: OrderedDict[bytes, asyncio.Task[T]] = OrderedDict()

    async def outcome(
        self, key: bytes, work: Callable[[], Coroutine[Any, Any, T]], seconds: float, *, once: bool
    ) -> T:
        """Start the job or join it, and wait for `seconds` at most. With `once`, its outcome is kept for repeats."""
        seconds = seconds or _SECONDS_WITHOUT_WAIT_MS
        if key in self._remembered:
            return self._remembered[key].result()
        if key not in self._tasks and len(self._tasks) >= self._limit:
            await asyncio.sleep(min(seconds, 0.05))
            raise Busy(f"the shard is {self._activity} for {self._limit} other requests")
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
            self._tasks[key].add_done_callback(lambda task: self._ended(key, task, once))
        task = self._tasks[key]
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise Busy(f"the shard is {self._activity}")
        self._forget(key, task)
        return task.result()

    def _ended(self, key: bytes, task: asyncio.Task[T], once: bool) -> None:
        # Looking at the error keeps asyncio from logging it when its client has gone.
        has_failed = task.cancelled() or task.exception()
        if once and not has_failed:
            self._remembered[key] = task
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
            self._forget(key, task)
        else:
            # The timer must not hold the outcome, which may be large, once its client has taken it.
            asyncio.get_running_loop().call_later(_UNCLAIMED_SECONDS, self._expire, key, weakref.ref(task))

    def _expire(self, key: bytes, task: "weakref.ref[asyncio.Task[T]]") -> None:
        self._forget(key, task())

    def _forget(self, key: bytes, task: object) -> None:
        if key in self._tasks and self._tasks[key] is task:
            del self._tasks[key]
