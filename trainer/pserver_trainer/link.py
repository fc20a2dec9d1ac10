"""One thread's line to one shard: reconnecting, sending again, and giving up when the shard stays silent."""

import time
from collections.abc import Iterator

import grpc

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import AccessDenied, PServerError, ShardUnavailable
from pserver_proto.framing import Assembler, frames
from pserver_proto.lanes import HALF_BYTES, Lane, find_lane
from pserver_proto.payload import Payload

from .credentials import Metadata
from .protocol.shards import Answer, Message
from .streams import Stream, StreamBroken

_RETRY_SECONDS = 0.03
_FINAL = {
    grpc.StatusCode.UNIMPLEMENTED: PServerError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: PServerError,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
}


class Link:
    """A transfer of any length may go on while chunks keep moving. `tick` and `close` come from other threads."""

    def __init__(self, name: str, channel: grpc.Channel, metadata: Metadata, *, want_lane: bool) -> None:
        self._name, self._channel, self._metadata, self._want_lane = name, channel, metadata, want_lane
        self._stream: Stream | None = None
        self._lane: Lane | None = None
        self._message: Message | None = None
        self._patience = self._silence = 0.0
        self._chunks = self._most_chunks = 0
        self._waiting = self._closed = False

    def allocate(self, size: int) -> Payload:
        """A buffer for the next message, which will need no copying if it can be in the lane."""
        return self._lane.requests[:size] if self._lane and size <= HALF_BYTES else aligned_bytes(size)

    def start(self, message: Message, patience: float) -> None:
        self._patience, self._silence, self._most_chunks = patience, 0.0, 0
        self._send(message)

    def _send(self, message: Message) -> None:
        request, self._message, self._chunks = message.request, message, 0
        request.want_lane = self._want_lane and self._stream is None
        request.in_lane = self._lane is not None and message.payload.base is self._lane.requests
        try:
            if self._closed:
                raise ValueError
            self._stream = self._stream or Stream(self._channel, self._metadata)
        except ValueError:
            raise PServerError("the client has been closed") from None
        self._stream.send(self._counted(frames(request, message.payload)))

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._progress()
            yield chunk

    def _progress(self) -> None:
        # Only getting further than before counts, or a shard that fails each time would be tried for ever.
        self._chunks += 1
        if self._chunks > self._most_chunks:
            self._most_chunks, self._silence = self._chunks, 0.0

    def finish(self) -> Answer:
        message, reason = self._message, ""
        assert message is not None
        self._waiting = True
        try:
            while True:
                try:
                    return self._receive()
                except StreamBroken as error:
                    self.reset()
                    if error.code in _FINAL:
                        raise _FINAL[error.code](f"{self._name} refused the connection: {error}") from None
                    reason = reason if error.code == grpc.StatusCode.CANCELLED else f" (last error: {error})"
                if self._silence >= self._patience:
                    raise ShardUnavailable(
                        f"{self._name} has not answered for {self._patience:g} s; is it running?{reason}"
                    )
                time.sleep(_RETRY_SECONDS)
                self._send(message)
        finally:
            self._waiting = False

    def _receive(self) -> Answer:
        assembler, stream = Assembler(pb.Reply), self._stream
        assert stream is not None
        while (whole := assembler.feed(stream.receive())) is None:
            self._progress()
        self._message = None
        reply, payload = whole
        if reply.in_lane and self._lane:
            payload = self._lane.replies[: reply.payload_size]
        elif reply.HasField("lane"):
            self._lane = find_lane(reply.lane)
        return Answer(reply, payload)

    def reset(self) -> None:
        """Drop the stream, and its lane, if an answer is outstanding on it."""
        message, self._message = self._message, None
        if message is not None:
            message.in_doubt = True
            stream, self._stream, self._lane = self._stream, None, None
            if stream:
                stream.cancel()

    def tick(self, seconds: float) -> None:
        if self._waiting:
            self._silence += seconds
            if self._silence >= self._patience and (stream := self._stream):
                stream.cancel()

    def close(self) -> None:
        self._closed, self._lane = True, None
        if stream := self._stream:
            stream.cancel()
