"""Row files, which checkpoints and snapshots share: safetensors files of records, each with a checksum."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import BufferedReader
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from pserver_kernels.arrays import DType, HostArray, Indices, aligned_bytes
from pserver_kernels.errors import BadValue
from pserver_kernels.rules import HALF_DTYPES, SUMS_OF_SQUARES

from ..tables.spec import TableSpec
from ..wire.payload import IDS, Payload, Records
from . import atomic_files, tensor_files
from .atomic_files import Buffer

T = TypeVar("T")
R = TypeVar("R")

_READERS = 2
ROW_FILE_BYTES = 8 << 20
"""About how large a row file, or a piece of a scan, is."""


class Readable(Protocol):
    """A file on this machine or in a store."""

    def read_bytes(self) -> Buffer: ...


def checksum_of(pieces: Iterable[Buffer]) -> str:
    import xxhash

    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def encode_row_file(records: Records) -> tuple[list[Buffer], str]:
    """A row file's bytes, in pieces that share the records' memory, and their checksum."""
    pieces = tensor_files.to_buffers(records)
    return pieces, checksum_of(pieces)


def write_row_file(path: Path, records: Records) -> str:
    """Write and sync a row file. Returns its checksum."""
    pieces, checksum = encode_row_file(records)
    atomic_files.write_synced(path, pieces)
    return checksum


def read_open_file(file: BufferedReader, size: int) -> Payload:
    data = aligned_bytes(size)
    return data[: file.readinto(data.data)]


def _read(path: Readable) -> Payload:
    """The bytes are writable, since the kernels are compiled only for such arrays."""
    if isinstance(path, Path) and path.is_file():
        with path.open("rb") as file:
            return read_open_file(file, os.fstat(file.fileno()).st_size)
    return np.require(np.frombuffer(path.read_bytes(), np.uint8), requirements="W")


def read_checked(path: Readable, checksum: str) -> Payload:
    """A file's bytes. Raises ValueError, naming the file, unless they are whole."""
    try:
        data = _read(path)
    except OSError as error:
        raise BadValue(f"{str(path)!r} cannot be read: {error.strerror}") from None
    if checksum_of([data.data]) != checksum:
        raise BadValue(f"{str(path)!r} is damaged or cut short: its checksum does not match")
    return data


def read_row_file(path: Readable, checksum: str) -> Records:
    return parse_row_file(path, read_checked(path, checksum))


def parse_row_file(path: Readable, data: Payload) -> Records:
    try:
        return tensor_files.from_bytes(data)
    except BadValue as error:
        raise BadValue(f"{str(path)!r} is not a safetensors file: {error}") from None


def read_ahead(read: Callable[[T], R], listing: Iterable[T]) -> Iterator[R]:
    """`read` of each item in turn, with the next few being read in other threads."""
    with ThreadPoolExecutor(_READERS) as pool:
        running: deque[Future[R]] = deque()
        for item in listing:
            running.append(pool.submit(read, item))
            if len(running) > _READERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def check_records(spec: TableSpec, records: Records, *, any_storage: bool = False) -> None:
    """Refuse records whose columns do not suit the table. Optimizer state may be missing.

    With `any_storage`, the values may be those of a table with another `storage_dtype`.
    """
    form, count = spec.row_format, records["ids"].size if "ids" in records else 0
    expected: dict[str, tuple[tuple[int, ...], DType]] = {"ids": ((count,), IDS)}
    if "counts" in records and spec.admit_after > 1:
        expected["counts"] = (count,), IDS
    else:
        given = records["values"].dtype if any_storage and "values" in records else form.stored_dtype
        is_storage = given in (form.dtype, *HALF_DTYPES.values())
        expected["values"] = (count, form.width), given if is_storage else form.stored_dtype
        if "state" in records and form.state_width:
            expected["state"] = (count, form.state_width), form.dtype
    if "touched" in records and spec.expire_after is not None:
        expected["touched"] = (count,), IDS
    found = {name: (array.shape, np.dtype(array.dtype)) for name, array in records.items()}
    if found != expected:
        raise BadValue(f"{spec}: the records have columns {found}, expected {expected}")


def check_contents(spec: TableSpec, records: Records, *, finite: bool = True) -> None:
    """Refuse numbers that training could not go on from, in records that have passed `check_records`."""
    ids = records["ids"]
    if "counts" in records:
        counts = records["counts"]
        _refuse_any(
            (counts < 1) | (counts >= spec.admit_after), ids, spec, "a count that admit_after rules out"
        )
        return
    if not finite:
        return
    if not (good := _is_finite(records["values"])).all():
        _refuse_any(~good, ids, spec, "a value that is not finite")
    for name, columns in spec.row_format.state_columns.items() if "state" in records else ():
        part = records["state"][:, columns]
        # A sum of squares may have overflowed, which only stops that number from changing.
        if not (good := part >= 0 if name in SUMS_OF_SQUARES else np.isfinite(part)).all():
            _refuse_any(~good, ids, spec, "optimizer state that is not finite, or a negative sum of squares")


def _is_finite(stored: HostArray) -> HostArray:
    if stored.itemsize != 2:
        return np.isfinite(stored)
    exponent = 0x7F80 if stored.dtype.kind == "u" else 0x7C00
    return stored.view(np.uint16) & exponent != exponent  # type: ignore[no-any-return]


def _refuse_any(bad: HostArray, ids: Indices, spec: TableSpec, problem: str) -> None:
    if bad.any():
        raise BadValue(f"{spec}: id {ids[np.argwhere(bad)[0][0]]} has {problem}")
