"""One thread's line to one shard: reconnecting, sending again, and giving up when the shard stays silent."""

import math
import time
from collections.abc import Iterator

import grpc

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import AccessDenied, PServerError, ShardUnavailable
from pserver_proto.limits import size_text
from pserver_proto.wire.framing import Assembler, frames
from pserver_proto.wire.in_place import outgoing
from pserver_proto.wire.payload import Payload
from pserver_proto.wire.shared_memory import HALF_BYTES, SharedMemory, find_shared_memory

from ..protocol.shards import Answer, Message
from .credentials import Credentials
from .diagnosis import diagnose
from .streams import Stream, StreamBroken, open_stream

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.01, 0.25
_SHARE_BETWEEN_TRIES = 0.25
"""How much of its patience a link that is down can lose between two tries, while its thread is with other links."""
_NO_FRAMES: Iterator[bytes] = iter(())
_FINAL = {
    grpc.StatusCode.UNIMPLEMENTED: PServerError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: PServerError,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
}


class Link:
    """A stream to one shard, opened again whenever it breaks, with the message that is on its way.

    A transfer of any length may go on while chunks keep moving. `tick` and `cancel` are for other threads.
    """

    def __init__(self, name: str, address: str, credentials: Credentials, *, shared_memory: bool) -> None:
        self._name = name
        self._address = address
        self._credentials = credentials
        self._wants_shared_memory = shared_memory
        self._stream: Stream | None = None
        self._shared: SharedMemory | None = None
        self._message: Message | None = None
        self._frames = _NO_FRAMES
        self._assembler = Assembler(pb.Reply)
        self._patience = self._silence = self._pause = 0.0
        self._chunks = self._most_chunks = 0
        self._waiting = self._cancelled = False
        self._last_error = ""
        self._next_try = 0.0
        self._countable = 0.0
        """How much more time may count as silence although nobody is waiting for this link."""
        self._limit = math.inf
        self._unwanted = 0
        """How many answers to posted requests come before the one that is awaited."""
        self.unsent = 0
        """How many of the frames have yet to be sent."""

    def allocate(self, size: int) -> Payload:
        """A buffer for the next message, which will need no copying if it can be in shared memory."""
        if size > self._limit:
            raise BadValue(
                f"{self._name} would be sent {size_text(size)}, over its limit of {size_text(self._limit)}; "
                "send fewer rows at once, or raise --max-pending"
            )
        return self._shared.requests[:size] if self._shared and size <= HALF_BYTES else outgoing(size)

    def start(self, message: Message, patience: float) -> None:
        self._patience = patience
        self._silence = 0.0
        self._countable = 0.0
        self._most_chunks = 0
        self._pause = _FIRST_RETRY_SECONDS
        self._last_error = ""
        self._begin(message)

    def post(self, request: pb.Request) -> None:
        """Send a request with no payload, if a stream is open, and pass over its answer later."""
        if self._stream and not self._unwanted:
            try:
                self._unwanted = 1
                self._stream.send(request.SerializeToString())
            except BaseException:
                self.close()  # Whether an answer will come is unknown.
                raise

    def _begin(self, message: Message) -> None:
        if self._cancelled:
            raise PServerError("the client has been closed")
        request = message.request
        self._message = message
        self._chunks = 0
        request.large_messages = is_first = self._stream is None
        request.want_lane = self._wants_shared_memory and is_first
        request.in_lane = self._shared is not None and message.payload.base is self._shared.requests
        self._stream = self._stream or open_stream(self._address, self._credentials)
        self.unsent, self._frames = frames(request, message.payload)
        self.advance()

    def advance(self) -> Answer | None:
        """Send one chunk, or if all are sent, receive one. Returns the answer once it is whole."""
        stream = self._stream
        whole = None
        self._waiting = True
        assert stream is not None
        try:
            if self.unsent:
                self.unsent -= 1
                stream.send(next(self._frames), last=not self.unsent)
                if not self.unsent:
                    self._frames = _NO_FRAMES  # They would keep the payload in memory.
            elif self._unwanted:
                stream.receive()
                self._unwanted -= 1
            else:
                whole = self._assembler.feed(stream.receive())
        except StreamBroken as error:
            self._retry(error)
            return None
        finally:
            self._waiting = False
        # Only getting further than before counts, or a shard that fails each time would be tried for ever.
        self._chunks += 1
        if self._chunks > self._most_chunks and self._silence < self._patience:
            self._most_chunks = self._chunks
            self._countable = 0.0
            self._silence = 0.0
        return whole and self._finish(*whole)

    def _finish(self, reply: pb.Reply, payload: Payload) -> Answer:
        self._message = None
        self._limit = reply.limit or self._limit
        if reply.in_lane and self._shared:
            payload = self._shared.replies[: reply.payload_size]
        elif reply.HasField("lane"):
            self._shared = find_shared_memory(reply.lane)
        return Answer(reply, payload)

    def _retry(self, error: StreamBroken) -> None:
        message = self._message
        assert message is not None
        self.abandon()
        if error.code in _FINAL:
            raise _FINAL[error.code](f"{self._name} refused the connection: {error}") from None
        if error.code != grpc.StatusCode.CANCELLED:
            self._last_error = f" (last error: {error})"
        if self._silence >= self._patience:
            raise self._unavailable() from None
        # The links of one thread pause side by side: time spent on the others is part of this one's pause.
        time.sleep(max(0.0, self._next_try - time.monotonic()))
        self._next_try = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LAST_RETRY_SECONDS)
        self._countable = _SHARE_BETWEEN_TRIES * self._patience
        self._begin(message)

    def _unavailable(self) -> ShardUnavailable:
        # With no error of its own the shard is frozen or cut off, and asking it more would only add a wait.
        cause = self._last_error and diagnose(self._address, tls=self._credentials.tls)
        advice = f": {cause}" if cause else f"; is it running?{self._last_error}"
        return ShardUnavailable(f"{self._name} has not answered for {self._patience:g} s{advice}")

    def abandon(self) -> None:
        """Give up on an outstanding answer, and so on the stream that it would come by."""
        message, self._message = self._message, None
        if message is not None:
            message.in_doubt = True
            self._assembler = Assembler(pb.Reply)
            self.close()

    def close(self) -> None:
        stream = self._stream
        self._stream = None
        self._shared = None
        self._unwanted = 0
        self._frames = _NO_FRAMES
        if stream:
            stream.close()

    def tick(self, seconds: float) -> None:
        """Count time against the shard while it is waited for, or is known to be down."""
        if self._waiting:
            self._silence += seconds
            if self._silence >= self._patience and (stream := self._stream):
                stream.cancel()
        elif self._message and self._countable > 0:
            self._silence += min(seconds, self._countable)
            self._countable -= seconds

    def cancel(self) -> None:
        self._cancelled = True
        if stream := self._stream:
            stream.cancel()
