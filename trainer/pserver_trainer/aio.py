"""The client for asyncio: the blocking client's calls, made on threads."""

import asyncio
import copy
import logging
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from pserver_kernels.arrays import Array, HostArray, Indices, is_cupy
from pserver_proto.checks import check_name
from pserver_proto.errors import PServerError

from .attributes import TableAttributes
from .background import in_background
from .connect import connect as connect_blocking
from .protocol.session import Mode

if TYPE_CHECKING:
    from .changes import Changes as BlockingChanges
    from .changes import Chunk
    from .client import Client as BlockingClient
    from .connection import Connection
    from .copies import Copy
    from .table import Table as BlockingTable

T = TypeVar("T")
_Opening: TypeAlias = "AbstractContextManager[Copy[Any, T]]"
logger = logging.getLogger("pserver")

_READERS = 8


async def connect(addresses: str | Iterable[str] | None = None, **options: Any) -> "Client":
    """As `pserver.connect`, with the same keywords."""
    connected = in_background(lambda: connect_blocking(addresses, **options), "pserver-connect")
    try:
        return Client(await asyncio.wrap_future(connected))
    except asyncio.CancelledError:
        connected.add_done_callback(_disconnect)
        raise


def _disconnect(connected: "Future[BlockingClient]") -> None:
    if connected.exception() is None:
        _connection_of(connected.result()).transport.close()


def _connection_of(client: "BlockingClient") -> "Connection":
    from .connection import connection_of  # This loads the kernels, which `connect` does off the event loop.

    return connection_of(client)


class _Handover:
    """The arguments of one call, on their way from the caller's thread to one of the client's."""

    def __init__(self) -> None:
        self._take_overs: list[Callable[[], None]] = []

    def keep(self, value: T) -> T:
        """A cancelled call may go on after its caller has reused its arrays, so it works on a copy."""
        copies: dict[int, Any] = {}
        try:
            kept = copy.deepcopy(value, copies)
        except (TypeError, RuntimeError):
            return value  # The blocking client says what is wrong with it, and tells the other ranks.
        for array in filter(is_cupy, copies.values()):
            from .batches import gpu

            self._take_overs.append(gpu.hand_over(array))
        return kept

    def keep_by_table(self, by_table: Any) -> Any:
        """Anything but a dict of tables passes unchanged, for the blocking client to judge."""
        if not isinstance(by_table, Mapping):
            return by_table
        return {_unwrap(table): self.keep(value) for table, value in by_table.items()}

    def run(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Make the call, on the GPUs and streams of the arrays that were kept."""
        for take_over in self._take_overs:
            take_over()
        return call(*arguments, **keywords)


def _report(write: Future[Any]) -> None:
    if not write.cancelled() and (error := write.exception()):
        logger.warning("a write failed after it had been cancelled: %s", error)


def _report_copy(start: Future[Future[Any]]) -> None:
    if start.cancelled() or start.exception():
        _report(start)
    else:
        start.result().add_done_callback(_report)


class Client:
    """The client of one event loop. Made by `connect`.

    Reads run side by side, and writes in the order of their calls. A save or an export takes its turn among the
    writes only to freeze its step.
    A call that is cancelled before its turn never happens. One that has begun runs to its end unobserved.
    """

    def __init__(self, blocking: "BlockingClient") -> None:
        self._blocking = blocking
        self._connection = _connection_of(blocking)
        self._readers = ThreadPoolExecutor(_READERS, "pserver-read")
        # Writes have their own thread, so that one that waits for other ranks holds up no read.
        self._writer = ThreadPoolExecutor(1, "pserver-write")
        self._awaited: set[asyncio.Future[Any]] = set()
        self._closing: asyncio.Task[None] | None = None

    @property
    def mode(self) -> Mode:
        return self._blocking.mode

    @property
    def rank(self) -> int:
        return self._blocking.rank

    @property
    def world_size(self) -> int:
        return self._blocking.world_size

    @property
    def step(self) -> int:
        return self._blocking.step

    def _submit(self, pool: ThreadPoolExecutor, call: Callable[[], T]) -> Future[T]:
        self._connection.transport.check_usable()  # A forked child has the pools without their threads.
        if self._closing:
            raise PServerError("the client has been closed")
        return pool.submit(call)

    async def _wait(self, running: Future[T]) -> T:
        awaited = asyncio.wrap_future(running)
        self._awaited.add(awaited)
        try:
            return await awaited
        finally:
            self._awaited.discard(awaited)

    async def _read(self, call: Callable[[], T]) -> T:
        return await self._wait(self._submit(self._readers, call))

    async def _write(self, call: Callable[[], T]) -> T:
        running = self._submit(self._writer, call)
        try:
            return await self._wait(running)
        except asyncio.CancelledError:
            running.add_done_callback(_report)
            raise

    async def _copy(self, opener: Callable[[], "_Opening[T]"], *, wait: bool) -> "asyncio.Future[T]":
        """Freeze a save or an export after the earlier writes, and give the future of the rest of it.

        A caller who will `wait` for that wants it to start again if its view is lost.
        """

        def start() -> Future[T]:
            rest = self._connection.copies.start(opener(), any_step=wait)
            # Its error is this call's alone. One that has not been asked for is raised by the next save too.
            rest.add_done_callback(lambda ended: ended.exception())
            return rest

        started = self._submit(self._writer, start)
        try:
            outcome = asyncio.wrap_future(await self._wait(started))
        except asyncio.CancelledError:
            started.add_done_callback(_report_copy)
            raise
        outcome.add_done_callback(lambda ended: _report_copy(started) if ended.cancelled() else None)
        return outcome

    async def _save(
        self, opener: Callable[[], "_Opening[None]"], wait: bool
    ) -> "asyncio.Future[None] | None":
        outcome = await self._copy(opener, wait=wait)
        if not wait:
            return outcome
        await outcome
        return None

    async def table(self, name: str, **spec: Any) -> "Table":
        """As the blocking `client.table`, with the same keywords."""
        return Table(self, await self._read(lambda: self._blocking.table(name, **spec)))

    async def tables(self) -> list[str]:
        return await self._read(self._blocking.tables)

    async def drop_table(self, name: str) -> None:
        await self._write(lambda: self._blocking.drop_table(name))

    async def pull(self, ids: Mapping["Table", Any]) -> dict["Table", Array]:
        handover = _Handover()
        wanted = handover.keep_by_table(ids)
        tables = list(ids) if isinstance(ids, Mapping) else []
        rows = await self._read(lambda: handover.run(self._blocking.pull, wanted))
        return dict(zip(tables, rows.values(), strict=True))

    async def prefetch(self, ids: Mapping["Table", Any]) -> None:
        handover = _Handover()
        wanted = handover.keep_by_table(ids)
        await self._read(lambda: handover.run(self._blocking.prefetch, wanted))

    def stats(self) -> dict[str, Any]:
        return self._blocking.stats()

    async def push(
        self,
        gradients: Mapping["Table", Any],
        *,
        lr: float | Mapping["Table", float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        handover = _Handover()
        given = handover.keep_by_table(gradients)
        rates = handover.keep_by_table(lr)
        await self._write(lambda: handover.run(self._blocking.push, given, lr=rates, clip_norm=clip_norm))

    async def skip_step(self, reason: str) -> None:
        await self._write(lambda: self._blocking.skip_step(reason))

    async def save(
        self,
        path: str | os.PathLike[str],
        *,
        extra: bytes | None = None,
        tables: "Iterable[str | Table] | None" = None,
        wait: bool = True,
    ) -> "asyncio.Future[None] | None":
        """With `wait=False` it returns a future once the step is frozen, and only that future raises a later error."""
        kept = _Handover().keep(extra)
        chosen = None if tables is None else _unwrap_all(tables)

        def opener() -> "_Opening[None]":
            from .checkpoint.folders.folder import folder_to_save
            from .checkpoint.saving import saving
            from .client import names_of

            names = None if chosen is None else names_of(chosen)
            return saving(
                folder_to_save(path, in_background=True), kept, names, self._connection.shards.step_timeout
            )

        return await self._save(opener, wait)

    async def export(self, table: "str | Table", path: str | os.PathLike[str]) -> int:
        def opener() -> "_Opening[int]":
            from .checkpoint.weights.exporting import exporting

            name = table.name if isinstance(table, TableAttributes) else table
            return exporting(check_name(name, "the table's name"), path)

        return await (await self._copy(opener, wait=True))

    async def import_rows(
        self, table: "str | Table", path: str | os.PathLike[str], *, key: str | None = None
    ) -> int:
        return await self._write(lambda: self._blocking.import_rows(_unwrap(table), path, key=key))

    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable["str | Table"] | Mapping[Any, "str | Table"] | None = None,
        optimizer_state: bool = True,
        allow_non_finite: bool = False,
    ) -> bytes | None:
        chosen: Any = None
        if isinstance(tables, Mapping):
            chosen = {_unwrap(saved): _unwrap(target) for saved, target in tables.items()}
        elif tables is not None:
            chosen = _unwrap_all(tables)
        return await self._write(
            lambda: self._blocking.load(
                path, tables=chosen, optimizer_state=optimizer_state, allow_non_finite=allow_non_finite
            )
        )

    async def close(self) -> None:
        """Let the calls that were made finish, then leave the job and disconnect. It goes on if cancelled."""
        if self._closing is None:
            if not self._connection.transport.usable:
                return
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            if self._awaited:
                await asyncio.wait(self._awaited)
            await asyncio.wrap_future(self._writer.submit(self._blocking.close))
        except BaseException as error:
            if isinstance(error, Exception) and self._connection.transport.usable:
                self._closing = None  # A write is still open, and another call may finish it.
            else:
                self._abort()
            raise
        self._abort()

    def _abort(self) -> None:
        self._connection.disconnect()
        self._readers.shutdown(wait=False)
        self._writer.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """After an exception, calls in flight fail and the rank stays in its job."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            await self.close()
        else:
            self._abort()


class Table(TableAttributes):
    """A table on the shards, with the blocking table's methods as coroutines. Made by `Client.table`."""

    def __init__(self, client: Client, blocking: "BlockingTable") -> None:
        from .connection import router_of

        self._client, self._blocking = client, blocking
        self._spec = router_of(blocking).spec

    def __repr__(self) -> str:
        return f"aio.{self._blocking!r}"

    async def pull(self, ids: Any) -> Array:
        return (await self._client.pull({self: ids}))[self]

    async def prefetch(self, ids: Any) -> None:
        await self._client.prefetch({self: ids})

    async def push(self, ids: Any, values: Any, *, lr: float | None = None) -> None:
        handover = _Handover()
        kept = handover.keep((ids, values))
        await self._client._write(lambda: handover.run(self._blocking.push, *kept, lr=lr))

    async def assign(self, ids: Any, values: Any) -> None:
        handover = _Handover()
        kept = handover.keep((ids, values))
        await self._client._write(lambda: handover.run(self._blocking.assign, *kept))

    async def delete(self, ids: Any) -> None:
        handover = _Handover()
        kept = handover.keep(ids)
        await self._client._write(lambda: handover.run(self._blocking.delete, kept))

    async def contains(self, ids: Any) -> HostArray:
        handover = _Handover()
        kept = handover.keep(ids)
        return await self._client._read(lambda: handover.run(self._blocking.contains, kept))

    async def state(self, ids: Any) -> dict[str, HostArray]:
        handover = _Handover()
        kept = handover.keep(ids)
        return await self._client._read(lambda: handover.run(self._blocking.state, kept))

    async def scan(self) -> AsyncIterator[tuple[Indices, HostArray]]:
        chunks = self._blocking.scan()
        while (chunk := await self._client._read(lambda: next(chunks, None))) is not None:
            yield chunk

    def changes(self, since: str | None = None) -> "Changes":
        """As the blocking `table.changes`, for `async for`. The step is frozen when the iteration begins."""
        return Changes(self._client, lambda: self._blocking.changes(since))

    async def top_k(self, queries: Any, k: int) -> tuple[Indices, HostArray]:
        handover = _Handover()
        kept = handover.keep(queries)
        return await self._client._read(lambda: handover.run(self._blocking.top_k, kept, k))

    async def to_dense(self) -> HostArray:
        return await self._client._read(self._blocking.to_dense)

    async def count(self) -> int:
        return await self._client._read(self._blocking.count)

    async def steps(self) -> int:
        return await self._client._read(self._blocking.steps)


class Changes:
    """An asynchronous iterator of `(ids, values, removed_ids)`, all at one `step`. Made by `Table.changes`."""

    def __init__(self, client: Client, start: Callable[[], "BlockingChanges"]) -> None:
        # The generator must not refer to this object, or dropping that would not free the views at once.
        self._begun: list[BlockingChanges] = []
        self._chunks = _chunks(client, start, self._begun.append)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> "Chunk":
        return await anext(self._chunks)

    @property
    def step(self) -> int:
        """The synchronous job's step. It exists once the iteration has begun."""
        if not self._begun:
            raise ValueError("begin to iterate over the changes before taking their step")
        return self._begun[0].step

    @property
    def cursor(self) -> str:
        """The `since` of the next call. It exists only once all the changes have been taken."""
        if not self._begun:
            raise ValueError("iterate over all the changes before taking their cursor")
        return self._begun[0].cursor

    async def aclose(self) -> None:
        """Stop early, and let the shards free their views. Dropping the last reference does the same."""
        await self._chunks.aclose()


async def _chunks(
    client: Client, start: Callable[[], "BlockingChanges"], tell: Callable[["BlockingChanges"], None]
) -> AsyncGenerator["Chunk", None]:
    """A cancellation ends it, since the chunk that was on its way is lost."""
    changes, lock = await client._read(start), threading.Lock()
    tell(changes)

    def locked(call: Callable[[], T]) -> T:
        with lock:  # A read that was cancelled may still be running.
            return call()

    try:
        while (chunk := await client._read(lambda: locked(lambda: next(changes, None)))) is not None:
            yield chunk
    except BaseException:
        in_background(lambda: locked(changes.close), "pserver-close-view")
        raise


class Checkpoints:
    """A series of checkpoints, as `pserver.Checkpoints`, with its methods as coroutines."""

    def __init__(self, root: str | os.PathLike[str], *, keep: int = 3) -> None:
        from .series import Checkpoints as BlockingCheckpoints

        self._blocking = BlockingCheckpoints(root, keep=keep)

    def __repr__(self) -> str:
        return f"aio.{self._blocking!r}"

    async def save(
        self,
        client: Client,
        *,
        extra: bytes | None = None,
        tables: Iterable[str | Table] | None = None,
        wait: bool = True,
    ) -> "asyncio.Future[None] | None":
        from .series import next_save

        blocking, kept = _blocking_of(client), _Handover().keep(extra)
        chosen = None if tables is None else _unwrap_all(tables)
        return await client._save(lambda: next_save(self._blocking, blocking, kept, chosen), wait)

    async def steps(self) -> list[int]:
        return await asyncio.to_thread(self._blocking.steps)

    async def path(self, step: int) -> str:
        return await asyncio.to_thread(self._blocking.path, step)

    async def load(self, client: Client, step: int | None = None) -> bytes | None:
        blocking = _blocking_of(client)
        return await client._write(lambda: self._blocking.load(blocking, step))


def _blocking_of(client: Client) -> "BlockingClient":
    if not isinstance(client, Client):
        raise TypeError(
            f"client is {client!r}, expected what pserver.aio.connect returns; "
            "a blocking client takes pserver.Checkpoints"
        )
    return client._blocking


def _unwrap_all(tables: Any) -> list[Any]:
    return [_unwrap(table) for table in ([tables] if isinstance(tables, str | Table) else tables)]


def _unwrap(table: Any) -> Any:
    return table._blocking if isinstance(table, Table) else table
