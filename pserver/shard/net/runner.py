"""Runs the core on an event loop: one operation at a time, with waits, and with snapshots in between."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..core.shard import ShardBroken, ShardCore
from . import slow_creates
from .stats import Stats

if TYPE_CHECKING:
    from ..storage.data_dir import DataDir

T = TypeVar("T")
logger = logging.getLogger("pserver.shard")

_INLINE_BYTES = 16 << 20
"""Larger operations go to a thread, so that the loop keeps taking messages. Smaller ones save the handover."""
_SLOW_OPERATIONS = frozenset(
    {"create_table", "drop_table", "describe", "begin_load", "restore", "scan", "bind"}
)
_BESIDE_PULLS = frozenset({"write", "part", "scan", "describe", "create_table"})
"""While a thread works on one of these, small pulls are answered rather than queued."""
_MAX_WAIT_MS = 10_000
_BUSY_POLL_SECONDS = 0.02
_TICK_SECONDS = 60.0
_SNAPSHOT_RETRY_SECONDS = 10.0


class Runner:
    def __init__(self, core: ShardCore, storage: "DataDir | None", stats: Stats) -> None:
        self.core, self._storage, self.stats = core, storage, stats
        self._on_cpu, self._admits_pulls = core.catalog.backend.name == "cpu", False
        self._lock = asyncio.Lock()
        self._worker = ThreadPoolExecutor(1, "pserver-core")
        self._waiters: set[asyncio.Future[None]] = set()
        self._slow_creates = slow_creates.SlowCreates(self._build)
        self._snapshot_wanted = asyncio.Event()
        self._round = 0, 0
        self.stopping = asyncio.Event()
        self.failure: ShardBroken | None = None

    async def execute(
        self, request: pb.Request, payload: Payload, allocate: Allocate = aligned_bytes
    ) -> tuple[pb.Reply, Payload]:
        """Answer one operation, waiting for up to its `wait_ms` for an answer that lets the client go on."""
        name = request.WhichOneof("operation")
        if request.wait_ms and (self._slow_creates or name in slow_creates.OPERATIONS):
            if answer := self._peek(request, payload, allocate):
                return answer
            if failure := await self._slow_creates.wait(request, min(request.wait_ms, _MAX_WAIT_MS) / 1000):
                return pb.Reply(failure=failure), EMPTY
        return await self._execute(request, name, payload, allocate)

    async def _build(self, request: pb.Request) -> pb.Reply:
        return (await self._execute(request, request.WhichOneof("operation"), EMPTY, aligned_bytes))[0]

    async def _execute(
        self, request: pb.Request, name: str | None, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        deadline = time.monotonic() + min(request.wait_ms, _MAX_WAIT_MS) / 1000
        while True:
            if answer := self._peek(request, payload, allocate):
                return answer
            if self._lock.locked() or self._is_slow(request, name, payload):
                reply, result = await self._alone(
                    lambda: self.core.handle(request, payload, time.monotonic(), allocate),
                    slow=lambda: self._is_slow(request, name, payload),
                    admits_pulls=self._on_cpu and name in _BESIDE_PULLS and not request.HasField("commit"),
                )
            else:
                reply, result = self._inline(
                    lambda: self.core.handle(request, payload, time.monotonic(), allocate, defer=True)
                )
            if name == "part" and not reply.HasField("failure"):
                self.stats.arrived(request.part, reply.round, time.monotonic())
            self._after(reply)
            left = deadline - time.monotonic()
            if left <= 0:
                return reply, result
            if reply.HasField("failure"):
                if reply.failure.code != pb.Failure.BUSY:
                    return reply, result
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            elif name in ("part", "poll") and _is_open(getattr(request, str(name)), reply.round):
                await self._round_ends(left)
            else:
                return reply, result

    def _peek(
        self, request: pb.Request, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload] | None:
        if self._admits_pulls and self._size(request, payload) <= _INLINE_BYTES:
            return self.core.peek(request, payload, allocate)
        return None

    def catch_up(self) -> None:
        """Apply the write that was last answered. Every operation does so first, so this only saves it the wait."""
        if self.core.unapplied and not self._lock.locked():
            with contextlib.suppress(ShardBroken):  # The shard is stopping, and answers nothing more.
                self._inline(lambda: None)

    def _is_slow(self, request: pb.Request, name: str | None, payload: Payload) -> bool:
        return name in _SLOW_OPERATIONS or self._size(request, payload) > _INLINE_BYTES

    def _size(self, request: pb.Request, payload: Payload) -> int:
        """Roughly the bytes that an operation moves."""
        size = len(payload)
        if request.HasField("commit"):
            size += sum(len(held.payload) for held in list(self.core.rounds.held.values()))
        if (
            size > 4096
            and (pulled := request.pull.rows)
            and (table := self.core.catalog.find(pulled[0].table))
        ):
            size += len(payload) // 8 * table.form.width * table.form.dtype.itemsize
        return size

    async def _alone(
        self, work: Callable[[], T], slow: Callable[[], bool] = lambda: False, *, admits_pulls: bool = False
    ) -> T:
        await self._lock.acquire()
        running = None
        try:
            if not self._inline(slow):
                return self._inline(work)
            self._admits_pulls = admits_pulls
            running = asyncio.get_running_loop().run_in_executor(self._worker, self._guarded, work)
        finally:
            if running is None:
                self._release()
        # The lock is held until the thread is done, even if the caller is cancelled.
        running.add_done_callback(lambda _: self._release())
        return await asyncio.shield(running)

    def _inline(self, work: Callable[[], T]) -> T:
        """Apply any accepted write and then do `work`, on the loop itself, while no thread has the core."""
        try:
            if self.core.unapplied:
                self._guarded(self.core.catch_up)
            return self._guarded(work)
        finally:
            if self.failure:
                self.stopping.set()

    def _guarded(self, work: Callable[[], T]) -> T:
        if self.failure:
            raise self.failure
        try:
            return work()
        except ShardBroken as error:
            self.failure = error
            raise

    def _release(self) -> None:
        self._admits_pulls = False
        if self.failure:
            self.stopping.set()
        self._lock.release()

    def _after(self, reply: pb.Reply) -> None:
        state = reply.round
        if self._waiters and (state.HasField("ready") or (state.run, state.number) != self._round):
            for waiter in self._waiters:
                _wake(waiter)
        self._round = state.run, state.number
        if self._storage and not self._snapshot_wanted.is_set() and self._storage.wants_snapshot():
            self._snapshot_wanted.set()

    async def _round_ends(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _wake, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            self._waiters.discard(waiter)

    async def maintain(self) -> None:
        """Expire idle writers and take snapshots, until cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._snapshot_wanted.wait(), _TICK_SECONDS)
            await self._alone(lambda: self.core.tick(time.monotonic()))
            if self._storage and self._snapshot_wanted.is_set():
                written = self._storage.log.written
                try:
                    await self._snapshot(self._storage)
                except OSError as error:
                    logger.warning("a snapshot failed, so the log goes on growing: %s", error)
                    await asyncio.sleep(_SNAPSHOT_RETRY_SECONDS)
                # What was logged meanwhile may be over the limit already, with no later operation to notice.
                if self._storage.log.written == written or not self._storage.wants_snapshot():
                    self._snapshot_wanted.clear()

    async def _snapshot(self, storage: "DataDir") -> None:
        await asyncio.to_thread(storage.log.flush)
        writer = await self._alone(storage.begin_snapshot, slow=lambda: True)
        try:
            while part := await self._alone(writer.view.take):
                await asyncio.to_thread(writer.write, *part)
            if not writer.view.abandoned:
                await asyncio.to_thread(storage.finish_snapshot, writer)
        except OSError:
            await self._alone(writer.view.close)
            raise
        finally:
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                await asyncio.to_thread(writer.discard)

    async def close(self) -> None:
        await self._lock.acquire()
        self._worker.shutdown()


def _is_open(identity: pb.Part | pb.Poll, state: pb.Round) -> bool:
    """Whether the round still waits for other ranks."""
    return (identity.run, identity.round) == (state.run, state.number) and not state.HasField("ready")


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
