"""The three methods of `shard.proto`, as a thin shell around the service."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS
from pserver_proto.limits import MAX_MESSAGE_BYTES, size_text
from pserver_proto.wire.framing import Assembler, frames
from pserver_proto.wire.grpc_options import SERVICE
from pserver_proto.wire.payload import Allocate, Payload, components_of

from .access import Role
from .connections import Connection
from .service import Service, TryLater

_MAX_CALL_PAYLOAD = MAX_MESSAGE_BYTES - (4 << 20)
_MAX_LOOKUP_PAYLOAD = 1 << 20
_STATUS = {
    pb.Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.Failure.TABLE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
}


def grpc_handler(service: Service) -> Any:
    """Operations stay bytes as far as `framing`, which parses them without copying the payload."""

    def bound(method: Callable[[Service, Any, Any], Awaitable[Any]]) -> Any:
        @functools.wraps(method)
        async def call(message: Any, context: Any) -> Any:
            try:
                return await method(service, message, context)
            except TryLater as reason:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(reason))

        return call

    methods: dict[str, Any] = {
        "Exchange": grpc.stream_stream_rpc_method_handler(bound(_exchange)),
        "Call": grpc.unary_unary_rpc_method_handler(bound(_call)),
        "Lookup": grpc.unary_unary_rpc_method_handler(
            bound(_lookup), pb.LookupRequest.FromString, pb.LookupReply.SerializeToString
        ),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


class _StreamPath:
    """An Exchange stream, as the service's `Path`."""

    def __init__(self, context: Any, connection: Connection) -> None:
        self._context = context
        self._connection = connection
        self._assembler = Assembler(pb.Request, connection.admit)

    async def receive(self) -> tuple[pb.Request, Payload] | None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            if operation := self._assembler.feed(data):
                self._connection.large_messages |= operation[0].large_messages
                return operation
            self._connection.receiving(self._assembler.pending, len(data))
        return None

    async def send(self, reply: pb.Reply, payload: Payload) -> None:
        for frame in frames(reply, payload)[1]:
            self._connection.account(len(payload), moved=len(frame))
            await self._context.write(frame)


async def _exchange(service: Service, _: Any, context: Any) -> None:
    with service.connections.open(service.access.role(context.invocation_metadata())) as connection:
        try:
            await service.serve(_StreamPath(context, connection), connection)
        finally:
            service.doors.forget(connection)


async def _call(service: Service, data: bytes, context: Any) -> bytes:
    within_limit = _within(_MAX_CALL_PAYLOAD, "Call")
    try:
        operation = Assembler(pb.Request, within_limit).feed(data)
        if operation is None or operation[0].in_lane:
            raise BadValue(
                "the payload is not all in the message; only Exchange takes chunks and shared memory"
            )
    except REFUSALS as error:
        return service.refusal(error).SerializeToString()
    role = service.access.role(context.invocation_metadata())
    reply, payload = await service.answer(*operation, role, within_limit)
    service.catch_up()
    return next(frames(reply, payload, MAX_MESSAGE_BYTES)[1])


async def _lookup(service: Service, lookup: pb.LookupRequest, context: Any) -> pb.LookupReply:
    ids = np.array(lookup.ids, np.int64)
    request = pb.Request(pull=pb.Pull(rows=[pb.Rows(table=lookup.table, count=len(ids))]))
    allocate = _within(_MAX_LOOKUP_PAYLOAD, "Lookup")
    reply, payload = await service.answer(request, ids.view(np.uint8), Role.READ, allocate)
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
