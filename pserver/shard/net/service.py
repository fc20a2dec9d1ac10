"""The gRPC methods: a thin shell around the runner."""

import logging
import time
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
import numpy as np

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, AccessDenied, to_failure
from pserver_proto.limits import MAX_MESSAGE_BYTES, size_text
from pserver_proto.wire.framing import Assembler, frames
from pserver_proto.wire.grpc_options import SERVICE
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, components_of

from .access import Access, Role
from .connections import Connection, Connections, Overloaded
from .startup import Startup

if TYPE_CHECKING:
    from .runner import Runner

logger = logging.getLogger("pserver.shard")

_MAX_CALL_PAYLOAD = MAX_MESSAGE_BYTES - (4 << 20)
_MAX_LOOKUP_PAYLOAD = 1 << 20
_MAX_STARTUP_WAIT_MS = 1000
_STATUS = {
    pb.Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.Failure.TABLE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
}


class Service:
    """The three methods of `shard.proto`. It turns messages into operations for the runner, and back."""

    def __init__(self, access: Access, connections: Connections) -> None:
        self._access = access
        self._connections = connections
        self._stats = connections.stats
        self.runner: Runner | None = None
        """Set once the shard has compiled its kernels and recovered its data."""
        self.startup = Startup()

    def handler(self) -> Any:
        """Operations stay bytes as far as `framing`, which parses them without copying the payload."""
        lookup: Any = grpc.unary_unary_rpc_method_handler(
            self._lookup, pb.LookupRequest.FromString, pb.LookupReply.SerializeToString
        )
        return grpc.method_handlers_generic_handler(
            SERVICE,
            {
                "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
                "Call": grpc.unary_unary_rpc_method_handler(self._call),
                "Lookup": lookup,
            },
        )

    async def _answer(
        self, request: pb.Request, payload: Payload, role: Role, context: Any, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        runner, started = self.runner, time.perf_counter()
        if runner is None:
            return await self._answer_while_starting(request, context), EMPTY
        try:
            if role != Role.WRITE:
                self._access.check_read(request, for_readers=runner.is_for_readers(request))
            reply, result = await runner.execute(request, payload, allocate)
            if role != Role.WRITE:
                self._access.sign(reply.round)
        except AccessDenied as error:
            reply, result = pb.Reply(failure=to_failure(error)), EMPTY
        except Overloaded:
            raise
        except Exception as error:
            if runner.failure:
                await _try_later(context, str(error))
            logger.exception("an operation failed")
            reply = pb.Reply(failure=pb.Failure(message=f"internal error: {error!r}"))
            result = EMPTY
        name = request.WhichOneof("operation")
        self._stats.answered(name, reply, time.perf_counter() - started, len(payload), len(result))
        return reply, result

    async def _answer_while_starting(self, request: pb.Request, context: Any) -> pb.Reply:
        """BUSY makes a client wait beyond its `timeout`, so only a start that advances may answer with it."""
        if not (request.wait_ms and self.startup.is_advancing()):
            await _try_later(context, self.startup.describe())
        await self.startup.wait(min(request.wait_ms, _MAX_STARTUP_WAIT_MS) / 1000)
        return pb.Reply(failure=pb.Failure(code=pb.Failure.BUSY, message=self.startup.describe()))

    def _refusal(self, error: Exception) -> bytes:
        reply = pb.Reply(failure=to_failure(error))
        self._stats.refused(reply.failure)
        return reply.SerializeToString()

    async def _exchange(self, _: Any, context: Any) -> None:
        role = self._access.role(context.invocation_metadata())
        assembler = Assembler(pb.Request, self._connections.admit)
        with self._connections.open() as connection:
            try:
                while await self._serve_one(context, role, assembler, connection):
                    connection.account(0)
            except Overloaded as error:
                self._stats.refusals["overloaded"] += 1
                await _try_later(context, str(error))
            except REFUSALS as error:
                # Where the next operation starts is unknown, so the stream ends with this answer.
                await context.write(self._refusal(error))

    async def _serve_one(
        self, context: Any, role: Role, assembler: Assembler[pb.Request], connection: Connection
    ) -> bool:
        while True:
            data = await context.read()
            if data is grpc.aio.EOF:
                return False
            if operation := assembler.feed(data):
                break
            connection.account(assembler.pending, moved=len(data))
            self._connections.check_pending()
        request, payload = operation
        connection.large_messages |= request.large_messages
        if request.in_lane:
            payload = connection.take_from_shared_memory(request.payload_size)
        connection.account(len(payload))
        allocate = connection.allocate_shared if request.in_lane else connection.allocate
        reply, result = await self._answer(request, payload, role, context, allocate)
        reply.in_lane = connection.is_shared(result)
        if not connection.greeted:
            reply.limit = self._connections.limit
            connection.greeted = True
        if request.want_lane:
            connection.offer_shared_memory(reply)
        try:
            for frame in frames(reply, result)[1]:
                connection.account(len(result), moved=len(frame))
                await context.write(frame)
        finally:
            self._catch_up()
        return True

    def _catch_up(self) -> None:
        if self.runner:
            self.runner.catch_up()

    async def _call(self, data: bytes, context: Any) -> bytes:
        try:
            operation = Assembler(pb.Request, _within(_MAX_CALL_PAYLOAD, "Call")).feed(data)
            if operation is None or operation[0].in_lane:
                raise BadValue(
                    "the payload is not all in the message; only Exchange takes chunks and shared memory"
                )
        except REFUSALS as error:
            return self._refusal(error)
        role = self._access.role(context.invocation_metadata())
        reply, payload = await self._answer(*operation, role, context, _within(_MAX_CALL_PAYLOAD, "Call"))
        self._catch_up()
        return next(frames(reply, payload, MAX_MESSAGE_BYTES)[1])

    async def _lookup(self, lookup: pb.LookupRequest, context: Any) -> pb.LookupReply:
        ids = np.array(lookup.ids, np.int64)
        request = pb.Request(pull=pb.Pull(rows=[pb.Rows(table=lookup.table, count=len(ids))]))
        allocate = _within(_MAX_LOOKUP_PAYLOAD, "Lookup")
        reply, payload = await self._answer(request, ids.view(np.uint8), Role.READ, context, allocate)
        if reply.HasField("failure"):
            await context.abort(
                _STATUS.get(reply.failure.code, grpc.StatusCode.FAILED_PRECONDITION), reply.failure.message
            )
        rows = zip(ids.tolist(), components_of(reply.rows[0], payload).tolist(), strict=True)
        return pb.LookupReply(rows=[pb.LookupReply.Row(id=key, values=values) for key, values in rows])


def _within(limit: int, method: str) -> Allocate:
    def allocate(size: int) -> Payload:
        if size > limit:
            raise BadValue(
                f"a payload of {size_text(size)} is over {method}'s limit, {size_text(limit)}; use Exchange"
            )
        return np.empty(size, np.uint8)

    return allocate


async def _try_later(context: Any, reason: str) -> NoReturn:
    await context.abort(grpc.StatusCode.UNAVAILABLE, reason)
    raise AssertionError("abort raises")
