"""Row files, which checkpoints and snapshots share: safetensors files of records, each with a checksum."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from pserver_kernels.arrays import DType, HostArray, Indices
from pserver_kernels.errors import BadValue
from pserver_kernels.rules import Rule

from ..tables.spec import TableSpec
from ..wire.payload import IDS, Records
from . import atomic_files

T = TypeVar("T")
R = TypeVar("R")

_READERS = 2
ROW_FILE_BYTES = 8 << 20
"""About how large a row file, or a piece of a scan, is."""


def write_row_file(path: Path, records: Records) -> str:
    """Write and sync a row file. Returns its checksum."""
    import safetensors.numpy
    import xxhash

    data = safetensors.numpy.save(records)
    atomic_files.write_synced(path, [data])
    return xxhash.xxh3_64_hexdigest(data)


def read_checked(path: Path, checksum: str) -> bytes:
    """A file's bytes. Raises ValueError, naming the file, unless they are whole."""
    import xxhash

    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadValue(f"{str(path)!r} cannot be read: {error.strerror}") from None
    if xxhash.xxh3_64_hexdigest(data) != checksum:
        raise BadValue(f"{str(path)!r} is damaged or cut short: its checksum does not match")
    return data


def read_row_file(path: Path, checksum: str) -> Records:
    import safetensors.numpy

    try:
        return dict(safetensors.numpy.load(read_checked(path, checksum)))
    except (safetensors.SafetensorError, KeyError) as error:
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


def check_records(spec: TableSpec, records: Records) -> None:
    """Refuse records whose columns do not suit the table. Optimizer state may be missing."""
    form, count = spec.row_format, records["ids"].size if "ids" in records else 0
    expected: dict[str, tuple[tuple[int, ...], DType]] = {"ids": ((count,), IDS)}
    if "counts" in records and spec.admit_after > 1:
        expected["counts"] = (count,), IDS
    else:
        expected["values"] = (count, form.width), form.dtype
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
    if not np.isfinite(records["values"]).all():
        _refuse_any(~np.isfinite(records["values"]), ids, spec, "a value that is not finite")
    if "state" in records:
        state, form = records["state"], spec.row_format
        bad = ~np.isfinite(state)
        columns = {Rule.MOMENTUM: slice(0), Rule.ADAM: slice(form.width, None)}.get(
            form.rule, slice(form.width)
        )
        # A sum of squares may have overflowed, which only stops that number from changing.
        bad[:, columns] = ~(state[:, columns] >= 0)
        _refuse_any(bad, ids, spec, "optimizer state that is not finite, or a negative sum of squares")


def _refuse_any(bad: HostArray, ids: Indices, spec: TableSpec, problem: str) -> None:
    if bad.any():
        raise BadValue(f"{spec}: id {ids[np.argwhere(bad)[0][0]]} has {problem}")
