"""Operations on a plain socket: the size of a message, the message, and then its payload as it lies in memory."""

import socket
from collections.abc import Callable
from typing import Generic

from google.protobuf.message import DecodeError

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import BadValue

from ..limits import MAX_MESSAGE_BYTES, size_text
from .framing import M
from .grpc_options import PING_SECONDS, PING_TIMEOUT_SECONDS
from .payload import EMPTY, Payload

TICKET_BYTES = 16
POLL_SECONDS = 0.0005
"""Waking a core is slow. So if the last message came this soon, an end polls this long for the next one."""
_SIZE_BYTES = 4
_BUFFER_BYTES = 4096
"""One read takes a usual message and the start of its payload. The rest goes straight to its place."""


def tune(connection: socket.socket) -> None:
    """Send at once, and notice a cut in the network as soon as gRPC would."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, PING_SECONDS),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * (PING_SECONDS + PING_TIMEOUT_SECONDS)),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def pieces(message: M, payload: Payload) -> list[bytes | memoryview]:
    """What to send for one operation. The payload is not copied."""
    message.payload_size = size = len(payload)
    header = message.SerializeToString()
    head = len(header).to_bytes(_SIZE_BYTES, "little") + header
    return [head, payload.data] if size and not message.in_lane else [head]


def drop_sent(unsent: list[bytes | memoryview], count: int) -> None:
    while unsent and count >= len(unsent[0]):
        count -= len(unsent.pop(0))
    if count:
        unsent[0] = unsent[0][count:]


class Receiver(Generic[M]):
    """The parser of a socket's bytes. Its caller reads into `space`, and tells `feed` how much has come.

    After an error the socket is of no use.
    """

    def __init__(self, kind: type[M], admit: Callable[[int], object] = lambda _: None) -> None:
        """`admit` sees the size of each payload and large message before it is allocated, and may raise."""
        self._kind: type[M] = kind
        self._admit = admit
        self._usual = self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._buffered = 0
        self._message: M | None = None
        """The message whose payload is arriving."""
        self._payload = EMPTY
        self._filled = 0

    @property
    def pending(self) -> int:
        """The bytes that have arrived and are not yet part of a whole operation."""
        return self._buffered + self._filled

    @property
    def in_payload(self) -> bool:
        """Whether all of `space` is sure to come."""
        return self._message is not None

    def space(self) -> memoryview:
        return self._buffer[self._buffered :] if self._message is None else self._payload.data[self._filled :]

    def feed(self, count: int) -> tuple[M, Payload] | None:
        """Returns an operation once it is whole. If bytes are `pending` after that, feed 0 before the next read."""
        if self._message is None:
            self._buffered += count
            self._take_message()
        else:
            self._filled += count
        if self._message is None or self._filled < len(self._payload):
            return None
        whole = self._message, self._payload
        self._message = None
        self._payload = EMPTY
        self._filled = 0
        return whole

    def _take_message(self) -> None:
        buffer, buffered = self._buffer, self._buffered
        if buffered < _SIZE_BYTES:
            return
        end = _SIZE_BYTES + int.from_bytes(buffer[:_SIZE_BYTES], "little")
        if end > buffered:
            if end > len(buffer):
                self._enlarge(end)
            return
        try:
            message = self._kind.FromString(buffer[_SIZE_BYTES:end].tobytes())
        except DecodeError as error:
            raise BadValue(f"the message is not a valid {self._kind.__name__}: {error}") from None
        if not message.in_lane and (size := message.payload_size):
            self._admit(size)
            self._payload = aligned_bytes(size)
            self._filled = min(size, buffered - end)
            self._payload.data[: self._filled] = buffer[end : end + self._filled]
            end += self._filled
        self._message = message
        self._buffer = self._usual
        self._buffered = buffered - end
        if self._buffered:
            self._buffer[: self._buffered] = buffer[end:buffered]

    def _enlarge(self, size: int) -> None:
        if size - _SIZE_BYTES > MAX_MESSAGE_BYTES:
            raise BadValue(
                f"a message of {size_text(size)} is over the limit, {size_text(MAX_MESSAGE_BYTES)}"
            )
        self._admit(size)
        larger = aligned_bytes(size).data
        larger[: self._buffered] = self._buffer[: self._buffered]
        self._buffer = larger
