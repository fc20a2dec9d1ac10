"""The two things that can carry a link's messages: a gRPC stream, and a plain socket."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import grpc

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.framing import CHUNK_BYTES, Assembler, frames
from pserver_proto.wire.in_place import outgoing
from pserver_proto.wire.payload import EMPTY, Payload
from pserver_proto.wire.socket_frames import POLL_SECONDS, Receiver, drop_sent, pieces

from .streams import Stream, StreamBroken

_NO_FRAMES: Iterator[bytes] = iter(())
_LOOK_UP_MICROSECONDS = 100_000
"""How often a thread that waits on a socket looks whether the shard still answers pings."""


class Carrier(Protocol):
    """Moves one operation at a time, a bounded piece per call. Any of its waits may end in StreamBroken."""

    moved: int
    """The bytes that have gone either way since `begin`."""

    @property
    def is_sending(self) -> bool: ...

    def allocate(self, size: int) -> Payload:
        """A buffer that can be sent without a copy."""

    def begin(self, request: pb.Request, payload: Payload) -> None: ...

    def send_more(self) -> None: ...

    def receive_more(self) -> tuple[pb.Reply, Payload] | None: ...

    def post(self, request: pb.Request) -> None:
        """Send a short request at once. Another may follow before its reply is received."""

    def cancel(self) -> None:
        """End any wait. This alone may be called from another thread."""

    def close(self) -> None: ...


class GrpcCarrier:
    """An Exchange stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.moved = 0
        self._assembler = Assembler(pb.Reply)
        self._frames = _NO_FRAMES
        self._unsent = 0

    @property
    def is_sending(self) -> bool:
        return self._unsent > 0

    def allocate(self, size: int) -> Payload:
        return outgoing(size)

    def begin(self, request: pb.Request, payload: Payload) -> None:
        self.moved = 0
        self._unsent, self._frames = frames(request, payload)

    def send_more(self) -> None:
        self._unsent -= 1
        frame = next(self._frames)
        if not self._unsent:
            self._frames = _NO_FRAMES  # They would keep the payload in memory.
        self.stream.send(frame, last=not self._unsent)
        self.moved += len(frame)

    def receive_more(self) -> tuple[pb.Reply, Payload] | None:
        frame = self.stream.receive()
        self.moved += len(frame)
        return self._assembler.feed(frame)

    def post(self, request: pb.Request) -> None:
        self.stream.send(request.SerializeToString())

    def cancel(self) -> None:
        self.stream.cancel()

    def close(self) -> None:
        self.stream.close()


class SocketCarrier:
    """A socket that a ticket has opened. The stream that got the ticket stays open, to notice a frozen shard."""

    def __init__(self, connected: socket.socket, stream: Stream) -> None:
        self.stream = stream
        self.moved = 0
        self._socket = connected
        # With the system's own timeouts, a wait is one call.
        connected.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _LOOK_UP_MICROSECONDS))
        self._poll = select.poll()
        self._poll.register(connected, select.POLLIN)
        self._receiver = Receiver(pb.Reply)
        self._unsent: list[bytes | memoryview] = []
        self._came_soon = False
        """Whether the last reply came within POLL_SECONDS."""
        self._main_thread = threading.main_thread().ident
        self._cancelled = False
        self._ending = threading.RLock()
        """Keeps `cancel` off a descriptor that `close` has given up, and that may be another's by then."""

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def allocate(self, size: int) -> Payload:
        return aligned_bytes(size)

    def begin(self, request: pb.Request, payload: Payload) -> None:
        self.moved = 0
        self._unsent = pieces(request, payload)

    def send_more(self) -> None:
        some = self._unsent
        if len(some[-1]) > CHUNK_BYTES:
            some = [*some[:-1], some[-1][:CHUNK_BYTES]]
        while True:
            try:
                count = self._socket.sendmsg(some, (), socket.MSG_NOSIGNAL)
                break
            except OSError as error:
                self._check_worth_waiting(error)
        self.moved += count
        drop_sent(self._unsent, count)

    def receive_more(self) -> tuple[pb.Reply, Payload] | None:
        receiver = self._receiver
        try:
            if receiver.in_payload:
                return receiver.feed(self._read(receiver.space()[:CHUNK_BYTES], socket.MSG_WAITALL))
            if receiver.pending and (whole := receiver.feed(0)):
                return whole
            started = time.monotonic()
            if self._came_soon and threading.get_ident() == self._main_thread:
                # Only the main thread polls, since any other would keep taking the interpreter from it.
                while not self._poll.poll(0) and time.monotonic() < started + POLL_SECONDS:
                    os.sched_yield()
            count = self._read(receiver.space(), 0)
            self._came_soon = time.monotonic() < started + POLL_SECONDS
            return receiver.feed(count)
        except BadValue as error:
            raise self._lost(str(error)) from None

    def _read(self, space: memoryview, flags: int) -> int:
        while True:
            try:
                count = self._socket.recv_into(space, 0, flags)
                break
            except OSError as error:
                self._check_worth_waiting(error)
        if not count:
            raise self._lost("the shard has closed the connection")
        self.moved += count
        return count

    def _check_worth_waiting(self, error: OSError) -> None:
        if error.errno is None:
            raise error  # It is from a signal handler, such as one that raises TimeoutError.
        if not isinstance(error, BlockingIOError):
            raise self._lost(error.strerror or "") from None
        if not self.stream.is_connected():
            raise self._lost("the shard does not answer pings") from None

    def _lost(self, cause: str) -> StreamBroken:
        if self._cancelled:
            return StreamBroken(grpc.StatusCode.CANCELLED, "")
        return StreamBroken(grpc.StatusCode.UNAVAILABLE, cause)

    def post(self, request: pb.Request) -> None:
        self.begin(request, EMPTY)
        while self._unsent:
            self.send_more()

    def cancel(self) -> None:
        self._cancelled = True
        # A flag would not do: each signal starts the system's timeout again, so a wait may never look up.
        with self._ending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._ending:
            self._socket.close()
        self.stream.close()
