"""One gRPC stream to one shard, on a channel of its own."""

import ctypes
import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc

from pserver_proto.wire.grpc_options import SERVICE

from . import fork_gate
from .credentials import Credentials, Metadata

logger = logging.getLogger("pserver")

_METHOD = f"/{SERVICE}/Exchange"
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class StreamBroken(Exception):
    """A stream or a socket has ended or failed, with this gRPC status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details or "the stream has ended")
        self.code = code


class Stream(Protocol):
    """A two-way stream of messages to one shard."""

    def send(self, frame: bytes, *, last: bool = False) -> None:
        """Wait for the frame before this one to be taken. If the stream is broken, `receive` says why.

        After the `last` frame, the caller must receive before it sends again.
        """

    def receive(self) -> bytes: ...

    def is_connected(self) -> bool:
        """Whether the shard still answers gRPC's pings. This does not wait."""

    def cancel(self) -> None:
        """End any wait. This alone may be called from another thread."""

    def close(self) -> None:
        """Close the stream and its channel."""


def open_stream(address: str, credentials: Credentials, *, has_standby: bool = False) -> Stream:
    """Its channel is new, and so looks the name up again: a shard that has moved is found."""
    try:
        fork_gate.enter()
        channel = credentials.channel(address, has_standby=has_standby)
        try:
            return InnerStream(channel, credentials.metadata)
        except (ImportError, AttributeError, TypeError) as error:
            _report_fallback(repr(error))
            return PublicStream(channel, credentials.metadata)
    finally:
        fork_gate.leave()


@functools.cache
def _report_fallback(cause: str) -> None:
    logger.warning(
        "grpcio %s has changed its inner layer (%s), so small steps over gRPC will be slower",
        grpc.__version__,
        cause,
    )


class InnerStream:
    """A stream on grpcio's inner layer, which drives the call object in the caller's thread.

    The public API passes each message through two more threads, which costs about a third of a small step. The
    layer below it is not public, so `open_stream` falls back if a grpcio version has changed it.
    """

    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        from grpc._cython import cygrpc  # type: ignore[attr-defined]

        self._channel, core = channel, channel._channel  # type: ignore[attr-defined]
        self._send_operation = cygrpc.SendMessageOperation
        self._receive_operation = cygrpc.ReceiveMessageOperation
        self._next_event = core.next_call_event
        self._state, self._ready = core.check_connectivity_state, cygrpc.ConnectivityState.ready
        self._cancelled = cygrpc.StatusCode.cancelled
        opening = (cygrpc.SendInitialMetadataOperation(metadata, 0),), "send"
        headers = (cygrpc.ReceiveInitialMetadataOperation(0),), "headers"
        status = (cygrpc.ReceiveStatusOnClientOperation(0),), "status"
        # Closing or collecting a channel waits until all its events have been taken, and an exception from a
        # signal handler can lose one. So only a clean `close` lets go of the channel, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))
        self._call = core.integrated_call(
            0, _METHOD.encode(), None, None, metadata, None, (opening, headers, status)
        )
        self._due = {"send", "headers", "status"}
        self._done: dict[str, Any] = {}
        self._exact = True
        """Whether `_due` is known to be right."""
        self._wakes_sent: list[None] = []
        """A list, to which several forking threads can add at once."""
        self._wakes_taken = 0
        self._closing = False

    def _start(self, tag: str, *operations: Any) -> None:
        self._exact = False
        if self._call.operate(operations, tag):
            self._due.add(tag)
        self._exact = True

    def _wait(self, tag: str) -> None:
        self._exact = False
        while tag in self._due:
            self._take_event()
        self._exact = True

    def _take_event(self) -> None:
        event = self._next_event()
        if event.tag == "wake":
            self._wakes_taken += 1
            fork_gate.enter(None if self._closing else self._wake)
        else:
            self._due.remove(event.tag)
            self._done[event.tag] = event.batch_operations[0] if event.tag != "send" else None

    def _wake(self) -> None:
        """For a thread that is about to fork. An empty batch ends at once, and does nothing to the call."""
        if self._call.operate((), "wake"):
            self._wakes_sent.append(None)

    def _read_ahead(self) -> None:
        if "receive" not in self._due and "receive" not in self._done:
            self._start("receive", self._receive_operation(0))

    def send(self, frame: bytes, *, last: bool = False) -> None:
        try:
            fork_gate.enter(self._wake)
            if "send" in self._due:
                self._wait("send")
            if last and "receive" not in self._due and "receive" not in self._done:
                # As one batch, the two end in one event, and wake this thread once.
                self._start("receive", self._receive_operation(0), self._send_operation(frame, 0))
            else:
                self._start("send", self._send_operation(frame, 0))
                self._read_ahead()
        finally:
            fork_gate.leave()

    def receive(self) -> bytes:
        try:
            fork_gate.enter(self._wake)
            self._read_ahead()
            self._wait("receive")
            received = self._done.pop("receive", None)
            data: bytes | None = received and received.message()
            if data is None:
                self._wait("status")
                status = self._done["status"]
                raise StreamBroken(_CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details())
            return data
        finally:
            fork_gate.leave()

    def is_connected(self) -> bool:
        try:
            fork_gate.enter()
            return bool(self._state(False) == self._ready)
        finally:
            fork_gate.leave()

    def cancel(self) -> None:
        self._call.cancel(self._cancelled, "cancelled")

    def close(self) -> None:
        self._closing = (
            True  # Its waits are short now, and a late wake would leave an event that nobody takes.
        )
        try:
            fork_gate.enter()
            self.cancel()
            if self._exact:
                self._exact = False
                while self._due or self._wakes_taken < len(self._wakes_sent):
                    self._take_event()
                self._channel.close()
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._channel))
        finally:
            fork_gate.leave()


class PublicStream:
    """A stream on grpcio's public API, for versions whose inner layer has changed."""

    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        self._channel = channel
        self._outbox = queue.SimpleQueue[bytes | None]()
        self._free = threading.Semaphore(2)
        method: Callable[..., Any] = channel.stream_stream(_METHOD)
        self._call = method(self._frames(), metadata=metadata)
        self._call.add_done_callback(lambda _: self._free.release())

    def _frames(self) -> Iterator[bytes]:
        for frame in iter(self._outbox.get, None):
            yield frame
            self._free.release()

    def send(self, frame: bytes, *, last: bool = False) -> None:
        if not self._call.done():
            self._free.acquire()
            self._outbox.put(frame)

    def receive(self) -> bytes:
        try:
            return bytes(next(self._call))
        except StopIteration:
            raise StreamBroken(grpc.StatusCode.OK, "") from None
        except grpc.RpcError as error:
            raise StreamBroken(error.code(), error.details() or "") from None

    def is_connected(self) -> bool:
        return not self._call.done()

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self.cancel()
        self._outbox.put(None)  # gRPC's sending thread lives until its iterator ends.
        self._channel.close()
