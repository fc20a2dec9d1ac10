"""Filling a large table outlasts a client's timeout, so it runs on its own while clients are told BUSY."""

import asyncio
from collections.abc import Awaitable, Callable

from pserver_proto import shard_pb2 as pb

OPERATIONS = frozenset({"create_table", "begin_load"})
_KEEP_FAILURE_SECONDS = 10.0


class SlowCreates:
    def __init__(self, execute: Callable[[pb.Request], Awaitable[pb.Reply]]) -> None:
        self._execute = execute
        self._tasks: dict[bytes, asyncio.Task[pb.Failure | None]] = {}

    def __bool__(self) -> bool:
        return bool(self._tasks)

    async def wait(self, request: pb.Request, seconds: float) -> pb.Failure | None:
        """Start the request's build, if it has one. Returns its answer, or None if it may now run as usual."""
        name = str(request.WhichOneof("operation"))
        key = getattr(request, name).SerializeToString(deterministic=True) if name in OPERATIONS else b""
        if key and key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._build(key, request))
        mine, running = self._tasks.get(key), [task for task in self._tasks.values() if not task.done()]
        if running and (await asyncio.wait(running, timeout=seconds))[1]:
            return pb.Failure(code=pb.Failure.BUSY, message="a table is being filled")
        self._forget(key, mine)
        return mine.result() if mine else None

    async def _build(self, key: bytes, request: pb.Request) -> pb.Failure | None:
        """A success need not be kept, since the request is safe to repeat. A failure waits for its client."""
        reply, task = await self._execute(request), self._tasks[key]
        if reply.HasField("failure"):
            asyncio.get_running_loop().call_later(_KEEP_FAILURE_SECONDS, self._forget, key, task)
            return reply.failure
        self._forget(key, task)
        return None

    def _forget(self, key: bytes, task: object) -> None:
        if key in self._tasks and self._tasks[key] is task:
            del self._tasks[key]
