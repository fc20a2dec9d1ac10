"""Filling a large table outlasts a client's timeout, so it runs on its own while clients are told BUSY."""

import asyncio
from collections.abc import Awaitable, Callable

from pserver_proto import shard_pb2 as pb

from ..core.operations import Operation

_KEEP_FAILURE_SECONDS = 10.0


class SlowCreates:
    """The operations that are filling tables now, each a task that outlives the request that started it."""

    def __init__(self, execute: Callable[[pb.Request], Awaitable[pb.Reply]]) -> None:
        self._execute = execute
        self._tasks: dict[bytes, asyncio.Task[pb.Failure | None]] = {}

    def __bool__(self) -> bool:
        return bool(self._tasks)

    async def wait(self, request: pb.Request, operation: Operation, seconds: float) -> pb.Failure | None:
        """Start the request's task if it fills tables, and wait for all such tasks.

        Returns the failure to answer with, or None if the request may now run as usual.
        """
        key = b""
        if operation.fills_tables:
            key = getattr(request, operation.name).SerializeToString(deterministic=True)
        if key and key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._run(key, request))
        mine = self._tasks.get(key)
        running = [task for task in self._tasks.values() if not task.done()]
        if running and (await asyncio.wait(running, timeout=seconds))[1]:
            return pb.Failure(code=pb.Failure.BUSY, message="a table is being filled")
        self._forget(key, mine)
        return mine.result() if mine else None

    async def _run(self, key: bytes, request: pb.Request) -> pb.Failure | None:
        """A success need not be kept, since the request is safe to repeat. A failure waits for its client."""
        reply = await self._execute(request)
        task = self._tasks[key]
        if reply.HasField("failure"):
            asyncio.get_running_loop().call_later(_KEEP_FAILURE_SECONDS, self._forget, key, task)
            return reply.failure
        self._forget(key, task)
        return None

    def _forget(self, key: bytes, task: object) -> None:
        if key in self._tasks and self._tasks[key] is task:
            del self._tasks[key]
