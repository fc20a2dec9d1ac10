"""The checksummed record files that hold a log or a snapshot's state. docs/storage.md gives the layout."""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from pserver_kernels.arrays import aligned_bytes
from pserver_proto.errors import PServerError
from pserver_proto.formats.atomic_files import Buffer
from pserver_proto.wire.payload import EMPTY, Payload

FORMAT = 2
"""Format 1 has the same records, but its logs replay with another FTRL rule."""
_MAGIC = b"pserver\n"
_PREAMBLE = struct.Struct("<8sI")
_SIZES = struct.Struct("<IQ")
_HEAD = struct.Struct("<12sI")
_TAIL = struct.Struct("<QB")
_END_MARK = 0xA5
_JOIN_BYTES = 1 << 16
PREAMBLE = _PREAMBLE.pack(_MAGIC, FORMAT)


class StorageError(PServerError):
    """A data directory cannot be used. None of its data has been changed."""


def _digest(message: bytes, payload: Payload) -> int:
    return xxhash.xxh3_64_intdigest(payload.data, seed=xxhash.xxh3_64_intdigest(message))


def encode(message: bytes, payload: Payload = EMPTY) -> list[Buffer]:
    sizes = _SIZES.pack(len(message), len(payload))
    head = _HEAD.pack(sizes, zlib.crc32(sizes)) + message
    tail = _TAIL.pack(_digest(message, payload), _END_MARK)
    pieces: list[Buffer] = [head, payload.data, tail]
    return [b"".join(pieces)] if len(payload) < _JOIN_BYTES else pieces


class RecordReader:
    """A reader of one file's records. `end` is the offset after the last whole one that it has read."""

    def __init__(self, path: Path, *, may_be_torn: bool = False) -> None:
        self.path = path
        self.end = 0
        self.format = 0
        """The file's format, once reading has begun."""
        self._may_be_torn = may_be_torn

    def damaged(self, problem: str) -> StorageError:
        return StorageError(
            f"{str(self.path)!r} is damaged at byte {self.end}: {problem}; "
            "restore it from a copy, or start the shard on an empty folder and load a checkpoint"
        )

    def __iter__(self) -> Iterator[tuple[bytes, Payload]]:
        try:
            with self.path.open("rb") as file:
                self._check_preamble(file.read(_PREAMBLE.size))
                size = os.fstat(file.fileno()).st_size
                while self.end < size and (record := self._read(file, size)):
                    yield record
                    self.end = file.tell()
        except OSError as error:
            raise StorageError(f"{str(self.path)!r} cannot be read: {error.strerror}") from None

    def _check_preamble(self, data: bytes) -> None:
        magic, version = _PREAMBLE.unpack(data.ljust(_PREAMBLE.size, b"\0"))
        if magic != _MAGIC or len(data) < _PREAMBLE.size or not version:
            raise self.damaged("it does not start as a pserver file does")
        if version > FORMAT:
            raise StorageError(
                f"{str(self.path)!r} has format {version}, newer than {FORMAT}; upgrade pserver"
            )
        self.format = version
        self.end = _PREAMBLE.size

    def _read(self, file: BinaryIO, size: int) -> tuple[bytes, Payload] | None:
        stop = self.end + _HEAD.size
        if stop <= size:
            sizes, checksum = _HEAD.unpack(file.read(_HEAD.size))
            if zlib.crc32(sizes) == checksum:
                message_size, payload_size = _SIZES.unpack(sizes)
                stop += message_size + payload_size + _TAIL.size
                if stop <= size:
                    message = file.read(message_size)
                    payload = aligned_bytes(payload_size) if payload_size else EMPTY
                    file.readinto(payload.data)  # type: ignore[attr-defined]
                    if file.read(_TAIL.size) == _TAIL.pack(_digest(message, payload), _END_MARK):
                        return message, payload
        # A write that was cut off leaves the file ending inside the record, or after a power cut, zeros in the
        # place of its end. A record's last byte is never zero, so anything else is damage.
        file.seek(min(stop - 1, size))
        if self._may_be_torn and not any(
            block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b"")
        ):
            return None
        raise self.damaged("a record is cut short" if stop > size else "a checksum does not match")
