"""The clock, the network, the arbiter and the disk that a server lends to its `Copy`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable
from pserver_proto.wire.payload import Payload

from ..core.operations import operation_of
from ..core.shard import new_lineage
from ..standby.host import Line
from .runner import Runner

if TYPE_CHECKING:
    from ..arbiters import Arbiter
    from ..storage.data_dir import DataDir

T = TypeVar("T")
logger = logging.getLogger("pserver.shard")
_TICK_SECONDS = 0.1


class Caller(Protocol):
    """A client's connection, which the command lends to the shard. `tick` and `cancel` are for other threads."""

    def ask(
        self, address: str, request: pb.Request, patience: float, sent: Callable[[], object]
    ) -> tuple[pb.Reply, Payload]: ...

    def tick(self, seconds: float) -> None: ...

    def cancel(self) -> None: ...

    def close(self) -> None: ...


NewCaller: TypeAlias = Callable[[], Caller]


class LoopSignal:
    """A `Signal` on the event loop."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


class CopyHost:
    """A `Host`, whose methods are described there. Whatever blocks runs in a thread."""

    def __init__(
        self,
        runner: Runner,
        storage: "DataDir | None",
        arbiter: "Arbiter | None",
        new_caller: NewCaller,
        on_report: Callable[[], Awaitable[None]],
    ) -> None:
        self._runner, self._storage, self._arbiter = runner, storage, arbiter
        self._new_caller, self._on_report = new_caller, on_report
        self._lines: dict[Line, tuple[Caller, ThreadPoolExecutor]] = {}
        self._sync_lock = asyncio.Lock()
        self._shown: tuple[str, bool] | None = None
        self.standing = pb.Standing()
        """The last one that was reported, for other threads to read."""

    def now(self) -> float:
        return time.monotonic()

    def new_id(self) -> int:
        return new_lineage()

    def new_signal(self) -> LoopSignal:
        return LoopSignal()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def alone(self, work: Callable[[], T], *, slow: bool = False) -> T:
        result = await self._runner.alone(work, lambda: slow)
        self._runner.look_at_storage()
        return result

    def is_slow(self, record: pb.Request, payload: Payload) -> bool:
        runner = self._runner
        return runner.core.catalog.on_disk > 0 or runner.is_large(record, operation_of(record), payload)

    async def ask(
        self, line: Line, address: str, request: pb.Request, patience: float
    ) -> tuple[pb.Reply, Payload]:
        try:
            return await self._ask(line, address, request, patience)
        except ValueError as error:
            # A bad address, or a token or key file that cannot be read just now, must not stop a shard that serves.
            raise ShardUnavailable(str(error)) from None

    async def _ask(
        self, line: Line, address: str, request: pb.Request, patience: float
    ) -> tuple[pb.Reply, Payload]:
        if line not in self._lines:
            self._lines[line] = self._new_caller(), ThreadPoolExecutor(1, f"pserver-{line}")
        (caller, thread), loop = self._lines[line], asyncio.get_running_loop()

        def sent() -> None:
            """A standby applies its last record while the acknowledgement travels."""
            loop.call_soon_threadsafe(self._runner.catch_up)

        asked = loop.run_in_executor(thread, caller.ask, address, request, patience, sent)
        # If the shard stops meanwhile, nobody takes the outcome.
        asked.add_done_callback(lambda _: asked.cancelled() or asked.exception())
        while not (await asyncio.wait([asked], timeout=_TICK_SECONDS))[0]:
            caller.tick(_TICK_SECONDS)
        return asked.result()

    async def read_arbiter(self) -> tuple[str, str]:
        assert self._arbiter
        return await asyncio.to_thread(self._arbiter.read)

    async def swap_arbiter(self, version: str, text: str) -> bool:
        assert self._arbiter
        return await asyncio.to_thread(self._arbiter.swap, version, text)

    async def sync(self) -> None:
        if not (self._storage and (log := self._storage.log).owes_sync(wanted := log.written)):
            return
        async with self._sync_lock:
            if log.owes_sync(wanted):
                await self._runner.beside(log.sync)

    async def flush(self) -> None:
        if self._storage:
            await self._runner.beside(self._storage.log.flush)

    async def discard_data(self, primary: str) -> None:
        if storage := self._storage:
            logger.info("emptying the data directory, to start this copy afresh")
            await self._runner.between_snapshots(lambda: storage.discard(primary))

    async def keep_data(self) -> None:
        if self._storage:
            await self.alone(self._storage.keep, slow=True)

    @property
    def is_durable(self) -> bool:
        return not self._storage or self._storage.joining is None

    async def report(self, standing: pb.Standing) -> None:
        self.standing = standing
        role = pb.Standing.Role.Name(standing.role).lower()
        text = f"{role}, epoch {standing.pairing.epoch}{', in step' * standing.in_step}"
        text += f": {standing.problem}" if standing.problem else ""
        if (text, standing.serves) != self._shown:
            if self._shown or not standing.serves or standing.pairing.primary_address:
                logger.log(logging.WARNING if standing.problem else logging.INFO, "this copy is %s", text)
            self._shown = text, standing.serves
        await self._on_report()

    def close(self) -> None:
        for caller, thread in self._lines.values():
            caller.cancel()
            thread.submit(caller.close)
            thread.shutdown()
