"""The gRPC methods: a thin shell around the runner."""

from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.channels import SERVICE
from pserver_proto.errors import OutOfSpace, to_failure
from pserver_proto.framing import Assembler, frames
from pserver_proto.limits import MAX_MESSAGE_BYTES, size_text
from pserver_proto.payload import EMPTY, Payload

from .core import ShardBroken
from .runner import Runner, logger

_MAX_CALL_PAYLOAD = MAX_MESSAGE_BYTES - (4 << 20)


class Service:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def handler(self) -> Any:
        """Messages stay bytes as far as `framing`, which parses them without copying the payload."""
        return grpc.method_handlers_generic_handler(
            SERVICE,
            {
                "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
                "Call": grpc.unary_unary_rpc_method_handler(self._call),
            },
        )

    def _assembler(self) -> Assembler[pb.Request]:
        return Assembler(pb.Request, self._runner.core.operation_limit)

    async def _answer(self, request: pb.Request, payload: Payload, context: Any) -> tuple[pb.Reply, Payload]:
        try:
            return await self._runner.execute(request, payload)
        except ShardBroken as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            raise
        except Exception as error:
            logger.exception("an operation failed")
            return pb.Reply(failure=pb.Failure(message=f"internal error: {error!r}")), EMPTY

    async def _exchange(self, _: Any, context: Any) -> None:
        assembler = self._assembler()
        while (data := await context.read()) is not grpc.aio.EOF:  # type: ignore[attr-defined]
            try:
                operation = assembler.feed(data)
            except (ValueError, OutOfSpace, MemoryError) as error:
                # Where the next operation starts is unknown, so the stream ends with this answer.
                await context.write(pb.Reply(failure=to_failure(error)).SerializeToString())
                return
            if operation is not None:
                answer = await self._answer(*operation, context)
                for frame in frames(*answer):
                    await context.write(frame)
                # An idle stream must not keep its last payloads in memory.
                del operation, answer, data, frame

    async def _call(self, data: bytes, context: Any) -> bytes:
        try:
            operation = self._assembler().feed(data)
            if operation is None:
                raise ValueError("payload_size is larger than the payload; only Exchange takes chunks")
            reply, payload = await self._answer(*operation, context)
            if len(payload) > _MAX_CALL_PAYLOAD:
                raise ValueError(f"the reply is {size_text(len(payload))}, too large for Call; use Exchange")
        except (ValueError, OutOfSpace, MemoryError) as error:
            reply, payload = pb.Reply(failure=to_failure(error)), EMPTY
        return next(frames(reply, payload, MAX_MESSAGE_BYTES))
