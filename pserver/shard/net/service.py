"""What a shard does for every request, whichever path it has come by: limits, roles, the start and the counts."""

import logging
import time
from typing import TYPE_CHECKING, Protocol

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, AccessDenied, NotPrimary, to_failure
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from .access import Access, Role
from .connections import Connection, Connections, Overloaded
from .doors import Doors
from .sockets import Poller, SocketPath
from .startup import Startup

if TYPE_CHECKING:
    import socket

    from ..standby.copy import Copy
    from .rankings import Rankings
    from .root_requests import RootRequests
    from .runner import Runner

logger = logging.getLogger("pserver.shard")

_MAX_STARTUP_WAIT_MS = 1000
_MAX_WAIT_BESIDE_COPY_MS = 50


class Path(Protocol):
    """One client's way to the shard: a gRPC stream or a socket. It tells its Connection of the bytes that move."""

    async def receive(self) -> tuple[pb.Request, Payload] | None:
        """The next operation, or None once the client has gone. Raises a refusal if its bytes make no sense."""

    async def send(self, reply: pb.Reply, payload: Payload) -> None: ...


class TryLater(Exception):
    """The shard cannot answer now. The path is to end, so that its client connects again and repeats the request."""


class Service:
    """The one way in to the runner."""

    def __init__(self, access: Access, connections: Connections) -> None:
        self.access = access
        self.connections = connections
        self._stats = connections.stats
        self.doors = Doors(self._serve_socket, self._stats)
        self._poller = Poller()
        self.runner: Runner | None = None
        """Set once the shard has compiled its kernels and recovered its data."""
        self.root_requests: RootRequests | None = None
        """Set along with the runner. It does the part of an operation that needs files."""
        self.rankings: Rankings | None = None
        """Set along with the runner."""
        self.copy: Copy | None = None
        """Set before the runner."""
        self.early_greeting: pb.Standing | None = None
        """The last one that came while the shard was starting."""
        self.startup = Startup()

    def open(self, runner: "Runner", root_requests: "RootRequests", rankings: "Rankings") -> None:
        """End the start."""
        self.runner, self.root_requests, self.rankings = runner, root_requests, rankings
        if self.copy:
            runner.on_feed = self.copy.leader.has_work.notify
        self.startup.finish()

    async def serve(self, path: Path, connection: Connection) -> None:
        """Answer a client's operations in order, until it goes."""
        try:
            while await self._serve_one(path, connection):
                connection.account(0)
        except Overloaded as error:
            self._stats.refusals["overloaded"] += 1
            raise TryLater(error) from None
        except REFUSALS as error:
            # Where the next operation starts is unknown, so the path ends with this answer.
            await path.send(self.refusal(error), EMPTY)

    async def _serve_socket(self, accepted: "socket.socket", stream: Connection) -> None:
        with (
            self.connections.open(beside=stream) as connection,
            SocketPath(accepted, connection, self._poller) as path,
        ):
            try:
                await self.serve(path, connection)
            except (TryLater, OSError):
                return  # The client repeats its request over gRPC, which can give a reason.

    async def _serve_one(self, path: Path, connection: Connection) -> bool:
        if (operation := await path.receive()) is None:
            return False
        request, payload = operation
        allocate = connection.allocate
        if in_lane := request.in_lane:
            payload = connection.take_from_shared_memory(request.payload_size)
            allocate = connection.allocate_shared
        connection.account(len(payload))
        connection.carries_records = request.HasField("follow")
        reply, result = await self.answer(request, payload, connection.role, allocate)
        if in_lane and connection.is_shared(result):
            reply.in_lane = True
        if not connection.is_socket:
            self._make_offers(request, reply, connection)
        try:
            await path.send(reply, result)
        finally:
            self.catch_up()
        return True

    def _make_offers(self, request: pb.Request, reply: pb.Reply, connection: Connection) -> None:
        if not connection.greeted:
            reply.limit = self.connections.limit
            connection.greeted = True
        if request.want_lane:
            connection.offer_shared_memory(reply)
        if request.want_ticket:
            self.doors.offer(connection, reply)

    async def answer(
        self, request: pb.Request, payload: Payload, role: Role, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        runner, started = self.runner, time.perf_counter()
        if runner is None:
            return await self._answer_while_starting(request, role), EMPTY
        try:
            if role is not Role.WRITE:
                self.access.check_read(request, for_readers=runner.is_for_readers(request))
            if self.copy and runner.is_between_copies(request):
                return await self.copy.answer(request, allocate)
            reply, result = await self._execute(runner, request, payload, allocate)
            if role is not Role.WRITE:
                self.access.fit_for_reader(reply)
        except AccessDenied as error:
            reply, result = pb.Reply(failure=to_failure(error)), EMPTY
        except NotPrimary as error:
            self._stats.refusals["not_primary"] += 1
            raise TryLater(error) from None
        except Overloaded:
            raise
        except Exception as error:
            if runner.failure:
                raise TryLater(error) from None
            logger.exception("an operation failed")
            reply = pb.Reply(failure=pb.Failure(message=f"internal error: {error!r}"))
            result = EMPTY
        self._stats.answered(request.WhichOneof("operation"), reply, time.perf_counter() - started)
        return reply, result

    async def _execute(
        self, runner: "Runner", request: pb.Request, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        pair = runner.core.pair
        if self.copy and not pair.is_alone:
            self.copy.admit()
        identity = pair.copy
        executor = self.rankings if self.rankings and request.HasField("rank_view") else runner
        reply, result = await executor.execute(request, payload, allocate)
        if (files := self.root_requests) and reply.HasField("info"):
            files.describe(reply.info)
        elif files and runner.uses_root(request) and not reply.HasField("failure"):
            result = await files.complete(request, reply, allocate)
        if self.copy and not (pair.is_alone and pair.copy == identity and not reply.HasField("failure")):
            await self.copy.confirm(identity, reply)
        return reply, result

    async def _answer_while_starting(self, request: pb.Request, role: Role) -> pb.Reply:
        """BUSY makes a client wait beyond its `timeout`, so only a start that advances may answer with it."""
        if role is Role.WRITE and request.greet.HasField("standing"):
            self.early_greeting = request.greet.standing
        if not (request.wait_ms and self.startup.is_advancing()):
            raise TryLater(self.startup.describe())
        longest = _MAX_WAIT_BESIDE_COPY_MS if self.early_greeting else _MAX_STARTUP_WAIT_MS
        await self.startup.wait(min(request.wait_ms, longest) / 1000)
        return pb.Reply(
            failure=pb.Failure(code=pb.Failure.BUSY, message=self.startup.describe(), try_other_copy=True)
        )

    def refusal(self, error: Exception) -> pb.Reply:
        """The reply to a request that could not be read."""
        reply = pb.Reply(failure=to_failure(error))
        self._stats.refused(reply.failure)
        return reply

    def catch_up(self) -> None:
        """Call this once a reply is on its way."""
        if self.runner:
            self.runner.catch_up()
