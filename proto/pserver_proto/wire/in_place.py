"""Payloads that are built inside the message that will carry them, and read where they arrive.

grpcio takes and gives only `bytes`. So a message is made as such an object, and filled in place before anyone
else has seen it:

    padding | payload | the other fields | padding

The first padding aligns the payload, and the last takes up the room that the other fields leave. This takes ctypes,
and saves a copy at each end, which is a tenth of the benchmarks' `wide` step over gRPC.
"""

import ctypes

import numpy as np

from pserver_kernels.arrays import aligned_bytes

from .payload import Payload

SMALLEST, LARGEST = 256 << 10, 8 << 20
"""A smaller payload is copied sooner than it is wrapped, and a larger one travels in chunks."""
PAYLOAD_TAG, _PADDING_TAG = 0x0A, 0x7A
_KEY_BYTES, _START, _FIELD_ROOM = 6, 16, 8192

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address_of_bytes = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


def _key(tag: int, size: int) -> bytes:
    """A field's tag and length, with the length at its full five bytes."""
    return bytes((tag, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28))


def _padding(size: int) -> bytes:
    return _key(_PADDING_TAG, size - _KEY_BYTES).ljust(size, b"\0")


OPENING = _padding(_START - _KEY_BYTES)
"""What such a message starts with. Its payload field comes next."""


class _Blank:
    """A message that is yet to be filled. NumPy sees it as the array of its payload."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.message: bytes = _new_bytes(None, _START + size + _FIELD_ROOM)
        self.address: int = _address_of_bytes(self.message)
        ctypes.memmove(self.address, OPENING + _key(PAYLOAD_TAG, size), _START)
        self.__array_interface__ = {
            "data": (self.address + _START, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def outgoing(size: int) -> Payload:
    """Uninitialised bytes that are to be sent over a stream."""
    return np.asarray(_Blank(size)) if SMALLEST <= size <= LARGEST else aligned_bytes(size)


def finish(payload: Payload, fields: bytes) -> bytes | None:
    """The whole message, if the payload came from `outgoing` and the serialized `fields` fit in it.

    Finishing it again changes the same object, so do that only once the last copy is answered or given up.
    """
    blank: object = payload.base
    if not isinstance(blank, _Blank) or len(fields) > _FIELD_ROOM - _KEY_BYTES:
        return None
    rest = fields + _padding(_FIELD_ROOM - len(fields))
    ctypes.memmove(blank.address + _START + blank.size, rest, _FIELD_ROOM)
    return blank.message
