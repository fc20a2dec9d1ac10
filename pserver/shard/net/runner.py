"""Runs the core on an event loop: one operation at a time, with waits, and with snapshots in between."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import DeviceError
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import DiskError
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..core import dispatch, freezing
from ..core.misses import may_miss
from ..core.operations import Operation, operation_of
from ..core.shard import ShardBroken, ShardCore
from .pacing import Pacing
from .slow_creates import SlowCreates
from .stats import Stats

if TYPE_CHECKING:
    from ..storage.data_dir import DataDir

T = TypeVar("T")
logger = logging.getLogger("pserver.shard")

_INLINE_BYTES = 16 << 20
"""Larger operations go to a thread, so that the loop keeps taking messages. Smaller ones save the handover."""
_MAX_WAIT_MS = 10_000
_BUSY_POLL_SECONDS = 0.02
_TICK_SECONDS = 60.0
_SNAPSHOT_RETRY_SECONDS = 10.0


class Runner:
    """The only caller of a shard's core. Small operations run on the event loop, and large ones in a thread."""

    def __init__(self, core: ShardCore, storage: "DataDir | None", stats: Stats) -> None:
        self.core = core
        self._storage = storage
        self.stats = stats
        for table in core.catalog:
            table.traffic.clear()  # So far it has counted only the replay.
        self._on_cpu = core.catalog.backend.name == "cpu"
        self._lock = asyncio.Lock()
        """Held while the thread has the core."""
        self._worker = ThreadPoolExecutor(1, "pserver-core")
        self._admits_pulls = False
        """Whether the thread is working on an operation that pulls may run beside."""
        self._waiters: set[asyncio.Future[None]] = set()
        self._slow_creates = SlowCreates(self._create)
        self._pacing = Pacing(core.views)
        self._snapshot_wanted = asyncio.Event()
        self._snapshot_lock = asyncio.Lock()
        self.on_feed: Callable[[], None] = lambda: None
        """Called after each operation that may have added to the core's feed."""
        self._round = 0, 0
        """The run and the round that the waiters are in."""
        self.stopping = asyncio.Event()
        self.failure: ShardBroken | None = None

    def is_for_readers(self, request: pb.Request) -> bool:
        return operation_of(request).for_readers

    def is_between_copies(self, request: pb.Request) -> bool:
        return operation_of(request).between_copies

    def uses_root(self, request: pb.Request) -> bool:
        return operation_of(request).uses_root

    async def execute(
        self, request: pb.Request, payload: Payload, allocate: Allocate = aligned_bytes
    ) -> tuple[pb.Reply, Payload]:
        """Answer one operation, waiting for up to its `wait_ms` for an answer that lets the client go on."""
        operation = operation_of(request)
        if (operation.fills_tables or self._slow_creates) and request.wait_ms:
            if answer := self._peek(request, payload, allocate):
                return answer
            if failure := await self._slow_creates.wait(request, operation, patience(request)):
                return pb.Reply(failure=failure), EMPTY
        if operation.name == "read_view" and not request.read_view.hurried:
            async with self._pacing.turn():
                return await self._execute(request, operation, payload, allocate)
        answer = await self._execute(request, operation, payload, allocate)
        if operation.name == "move" and _announces_outcome(request) and not answer[0].HasField("failure"):
            where = "here" if request.move.stage == pb.Move.ARRIVED else "away"
            logger.info("the cluster has moved %s, to %s", where, ",".join(request.move.addresses))
            if self._storage:  # Even without --fsync, no power cut may undo a move.
                await self.beside(self._storage.log.flush)
        return answer

    async def take_piece(self, key: int, number: int) -> freezing.Taken:
        """A piece of a client's view, for the shard itself to write."""
        async with self._pacing.turn():
            return await self.alone(
                lambda: freezing.take_piece(self.core, key, number, time.monotonic()),
                slow=lambda: True,
                admits_pulls=self._on_cpu,
            )

    async def _create(self, request: pb.Request) -> pb.Reply:
        return (await self._execute(request, operation_of(request), EMPTY, aligned_bytes))[0]

    async def _execute(
        self, request: pb.Request, operation: Operation, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        started, waited = time.monotonic(), 0.0
        if operation.held_by_lease:
            self._pacing.last_write = started
        while True:
            if self._lock.locked() or self._is_slow(request, operation, payload):
                reply, result = await self._handle_in_turn(request, operation, payload, allocate)
            else:
                reply, result = self._inline(
                    dispatch.handle, self.core, request, payload, time.monotonic(), allocate
                )
            self._after(request, operation, reply)
            if reply.HasField("failure"):
                if reply.failure.code != pb.Failure.BUSY or time.monotonic() >= started + patience(request):
                    return reply, result
                await asyncio.sleep(_BUSY_POLL_SECONDS)
                continue
            if not operation.waits_for_round:
                return reply, result
            left = started + patience(request) - time.monotonic()
            if left > 0 and _is_open(getattr(request, operation.name), reply.round):
                waited += await self._round_ends(_name_of(reply.round), left)
                is_ready = self.core.rounds.ready and not (self._lock.locked() or self.failure)
                if not (is_ready and (held := dispatch.answer_held_part(self.core, request))):
                    continue
                reply = held
            reply.waited_seconds = waited
            return reply, result

    async def _handle_in_turn(
        self, request: pb.Request, operation: Operation, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        return self._peek(request, payload, allocate) or await self.alone(
            lambda: dispatch.handle(self.core, request, payload, time.monotonic(), allocate),
            lambda: self._is_slow(request, operation, payload),
            admits_pulls=self._on_cpu and operation.beside_pulls and not request.HasField("commit"),
        )

    def is_large(self, request: pb.Request, operation: Operation, payload: Payload) -> bool:
        return operation.slow or self._size(request, payload) > _INLINE_BYTES

    def _is_slow(self, request: pb.Request, operation: Operation, payload: Payload) -> bool:
        """Ask only while the thread is idle."""
        if self.is_large(request, operation, payload):
            return True
        if not self.core.catalog.on_disk:
            return False
        held = self.core.rounds.updates() if request.HasField("commit") else ()
        return may_miss(self.core.catalog, request, payload, held)

    def _peek(
        self, request: pb.Request, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload] | None:
        if self._admits_pulls and self._size(request, payload) <= _INLINE_BYTES:
            return dispatch.peek(self.core, request, payload, allocate)
        return None

    def catch_up(self) -> None:
        """Apply the write that was last answered. The next operation would, so this only saves it the wait."""
        if self.core.newest_logged and not self._lock.locked():
            with contextlib.suppress(ShardBroken):  # The shard is stopping, and answers nothing more.
                self._inline(self.core.catch_up)

    def _size(self, request: pb.Request, payload: Payload) -> int:
        """Roughly the bytes that an operation moves."""
        size = len(payload)
        if request.HasField("commit"):
            size += self.core.rounds.payload_bytes
        for rows in request.pull.rows if request.HasField("pull") else ():
            if table := self.core.catalog.find(rows.table):
                size += rows.count * table.form.width * table.form.dtype.itemsize
        return size

    async def alone(
        self, work: Callable[[], T], slow: Callable[[], bool] = lambda: False, *, admits_pulls: bool = False
    ) -> T:
        """Wait until the thread is idle, and then do `work`: in the thread if it is `slow`, else on the loop."""
        await self._lock.acquire()
        running = None
        try:
            # Pulls that run beside the thread must see every write that has been answered.
            self._inline(self.core.catch_up)
            if not slow():
                return self._inline(work)
            self._admits_pulls = admits_pulls
            running = asyncio.get_running_loop().run_in_executor(self._worker, self._in_thread, work)
        finally:
            if running is None:
                self._release()
        # The lock is held until the thread is done, even if the caller is cancelled.
        running.add_done_callback(lambda _: self._release())
        return await asyncio.shield(running)

    async def beside(self, work: Callable[[], None]) -> None:
        """Do work on the log in another thread, while the core goes on."""
        try:
            await asyncio.to_thread(work)
        except ShardBroken as error:
            self.failure = error
            self.stopping.set()
            raise

    async def between_snapshots(self, work: Callable[[], None]) -> None:
        """End any snapshot that is under way, and do `work` before the next."""
        await self.alone(self.core.abandon_frozen_view)
        async with self._snapshot_lock:
            await self.alone(work, slow=lambda: True)

    def _inline(self, work: Callable[..., T], *arguments: object) -> T:
        """Do `work` on the loop itself, while the thread is idle."""
        try:
            return self._guarded(work, *arguments)
        finally:
            if self.failure:
                self.stopping.set()

    def _in_thread(self, work: Callable[[], T]) -> T:
        result = self._guarded(work)
        self._guarded(self.core.catch_up)  # A large write would hold up the loop if it were left for later.
        return result

    def _guarded(self, work: Callable[..., T], *arguments: object) -> T:
        if self.failure:
            raise self.failure
        try:
            return work(*arguments)
        except ShardBroken as error:
            self.failure = error
            raise
        except Exception as error:
            try:
                self.core.catalog.backend.check_alive()
            except DeviceError as fatal:
                self.failure = ShardBroken(str(fatal))
                raise self.failure from error
            raise

    def _release(self) -> None:
        self._admits_pulls = False
        if self.failure:
            self.stopping.set()
        self._lock.release()

    def _after(self, request: pb.Request, operation: Operation, reply: pb.Reply) -> None:
        """Note a part's arrival, wake the ranks that wait for this round, and see if a snapshot is due."""
        if operation.name == "part" and not reply.HasField("failure"):
            self.stats.arrived(request.part, reply.round, time.monotonic())
        if self._waiters and (
            reply.round.HasField("ready") or _name_of(reply.round) != self._round or operation.name == "move"
        ):
            waiters, self._waiters = self._waiters, set()
            for waiter in waiters:
                _wake(waiter)
        if self.core.pair.feed:
            self.on_feed()
        self.look_at_storage()

    def look_at_storage(self) -> None:
        if self._storage and not self._snapshot_wanted.is_set() and self._storage.wants_snapshot():
            self._snapshot_wanted.set()

    async def _round_ends(self, name: tuple[int, int], seconds: float) -> float:
        """Returns how long that took."""
        rounds = self.core.rounds
        # Other operations may have run since the thread made its reply, and found no waiter to wake.
        if rounds.ready or (rounds.job.run, rounds.job.round) != name:
            return 0.0
        self._round = name
        loop, started = asyncio.get_running_loop(), time.monotonic()
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _wake, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
            return time.monotonic() - started
        finally:
            timer.cancel()
            self._waiters.discard(waiter)

    async def maintain(self) -> None:
        """Forget idle clients and take snapshots, until cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._snapshot_wanted.wait(), _TICK_SECONDS)
            await self.alone(lambda: dispatch.forget_idle_clients(self.core, time.monotonic()))
            if self._storage and self._snapshot_wanted.is_set():
                written = self._storage.log.written
                try:
                    async with self._snapshot_lock:
                        await self._snapshot(self._storage)
                except (OSError, MemoryError, DiskError) as error:
                    logger.warning("a snapshot failed, so the log goes on growing: %s", error)
                    await asyncio.sleep(_SNAPSHOT_RETRY_SECONDS)
                # What was logged meanwhile may be over the limit already, with no later operation to notice.
                is_idle = self._storage.log.written == written and self._storage.joining is None
                if is_idle or not self._storage.wants_snapshot():
                    self._snapshot_wanted.clear()

    async def _snapshot(self, storage: "DataDir") -> None:
        if not self.core.journal:
            return  # The data has been discarded since the snapshot was wanted.
        await asyncio.to_thread(storage.log.flush)  # So the syncs that start a new segment find little to do.
        writer = await self.alone(storage.begin_snapshot, slow=lambda: True)
        try:
            while piece := await self.alone(writer.view.take, lambda: self.core.catalog.on_disk > 0):
                await asyncio.to_thread(writer.write, piece)
            if not writer.view.abandoned:
                await asyncio.to_thread(storage.finish_snapshot, writer)
        finally:
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                await self.alone(self.core.abandon_frozen_view)
                await asyncio.to_thread(writer.discard)

    async def close(self) -> None:
        await self._lock.acquire()
        self._worker.shutdown()


def patience(request: pb.Request) -> float:
    return min(request.wait_ms, _MAX_WAIT_MS) / 1000


def _announces_outcome(request: pb.Request) -> bool:
    """The LEFT that decides a move comes in the pause, with `despite_move`. The mover repeats it afterwards."""
    return request.move.stage in (pb.Move.LEFT, pb.Move.ARRIVED) and not request.despite_move


def _name_of(state: pb.Round) -> tuple[int, int]:
    return state.run, state.number


def _is_open(identity: pb.Part | pb.Poll, state: pb.Round) -> bool:
    """Whether the round still waits for other ranks."""
    return (identity.run, identity.round) == (state.run, state.number) and not state.HasField("ready")


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
