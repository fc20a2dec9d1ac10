"""Cuts an operation into gRPC messages, and joins it again.

The payload field is written and sliced out by hand, which keeps the bytes valid protobuf and spares the two
copies that the protobuf library would make.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from pserver_kernels.arrays import address_of, aligned_bytes
from pserver_kernels.errors import BadValue

from .. import shard_pb2 as pb
from .in_place import OPENING, PAYLOAD_TAG, finish
from .payload import EMPTY, Payload

M = TypeVar("M", pb.Request, pb.Reply)

CHUNK_BYTES = 2 << 20
_NOTHING = memoryview(b"")
_UNSEEN = secrets.token_bytes(16)
_UNSEEN_FIELD = pb.Request(payload=_UNSEEN).SerializeToString()
"""Stands in for a payload that has been sliced out. In protobuf a later one replaces it, even an empty one."""


def _payload_prefix(size: int) -> bytearray:
    prefix = bytearray([PAYLOAD_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return prefix


def frames(message: M, payload: Payload, chunk: int = CHUNK_BYTES) -> tuple[int, Iterator[bytes]]:
    """How many messages an operation takes, and those. `message` is read now, and `payload` as they are taken."""
    message.payload_size = len(payload)
    header = message.SerializeToString()
    if message.in_lane or not len(payload):
        return 1, iter((header,))
    if whole := finish(payload, header):
        return 1, iter((whole,))
    starts = range(0, len(payload), chunk)
    pieces = (payload.data[start : start + chunk] for start in starts)
    return len(starts), (
        b"".join((_payload_prefix(len(piece)), piece, b"" if index else header))
        for index, piece in enumerate(pieces)
    )


def parse(kind: type[M], data: bytes) -> tuple[M, memoryview]:
    """A message without its payload field, and that field."""
    rest = data
    chunk = _NOTHING
    at = len(OPENING) if data.startswith(OPENING) else 0
    if len(data) > at and data[at] == PAYLOAD_TAG:
        size = 0
        for place, byte in enumerate(data[at + 1 : at + 6]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                if (end := at + place + 2 + size) <= len(data):
                    chunk, rest = memoryview(data)[end - size : end], data[end:]
                break
    stand_in = _UNSEEN if chunk else b""
    try:
        message = kind.FromString(_UNSEEN_FIELD + rest if chunk else rest)
    except DecodeError as error:
        raise BadValue(f"the message is not a valid {kind.__name__}: {error}") from None
    if payload := message.payload:
        message.ClearField("payload")
    if payload != stand_in:
        chunk = memoryview(payload)
    message.ClearField("padding")
    return message, chunk


class Assembler(Generic[M]):
    """A buffer that joins a stream's messages into whole operations, whose payloads may be read-only.

    After an error the stream is of no use.
    """

    def __init__(self, kind: type[M], admit: Callable[[int], object] = lambda _: None) -> None:
        """`admit` sees each payload's size before it is allocated, and may raise."""
        self._kind: type[M] = kind
        self._admit = admit
        self._head: M | None = None
        self._payload = EMPTY
        self._filled = 0

    @property
    def pending(self) -> int:
        """The bytes that have arrived of an operation that is not yet whole."""
        return 0 if self._head is None else self._filled

    def feed(self, data: bytes) -> tuple[M, Payload] | None:
        message, chunk = parse(self._kind, data)
        if self._head is None:
            size = message.payload_size or len(chunk)
            if not size or message.in_lane:
                return message, EMPTY
            self._admit(size)
            if size == len(chunk) and data.startswith(OPENING):
                arrived = np.frombuffer(chunk, np.uint8)
                if not address_of(arrived) % 8:
                    return message, arrived
            self._head = message
            self._payload = aligned_bytes(size)
            self._filled = 0
        elif message.ByteSize():
            raise BadValue(
                f"a new operation began after {self._filled} of {len(self._payload)} payload bytes"
            )
        end = self._filled + len(chunk)
        if end > len(self._payload):
            raise BadValue(f"the payload is longer than its payload_size, {len(self._payload)}")
        self._payload.data[self._filled : end] = chunk
        self._filled = end
        if end < len(self._payload):
            return None
        whole = self._head, self._payload
        self._head = None
        self._payload = EMPTY
        return whole
