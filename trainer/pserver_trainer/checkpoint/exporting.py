"""Writes one table's weights to a single file, piece by piece. docs/storage.md gives the layouts."""

import contextlib
import io
import json
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pserver_kernels.arrays import HostArray
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, LeaseLost
from pserver_proto.formats import atomic_files
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import IDS, Records

from ..protocol.session import Session
from ..protocol.shards import Lend, Op
from ..protocol.tables import no_table
from .folders import locked, progress
from .scanning import scan, whole_tables
from .source import Source

SUFFIXES = (".npy", ".safetensors")


def export_checkpoint(folder: Path, name: str, path: Path, seconds: float) -> int:
    """Returns the number of rows, as `export_live` does."""
    with locked(folder, seconds, shared=True):
        source = Source(folder, [name], optimizer_state=False)
        table = source.tables[0]
        with _replacing(path) as descriptor, _rows(descriptor, path, table.spec, table.rows) as take:
            for records in source.records(table, table.row_files):
                take(records)
    return table.rows


def export_live(session: Session, name: str, path: Path, lend: Lend) -> Op[int]:
    """Export the table as it is at one step. Writes wait until this ends."""
    shards = session.shards
    yield from session.settle()

    def fetch(lease: int, _: pb.Round) -> Op[int]:
        infos = yield from shards.describe(count=name)
        if name not in (tables := whole_tables(infos)):
            raise no_table(infos, name)
        spec = TableSpec.from_message(tables[name][0].spec)
        count = sum(section.rows for section in tables[name])
        with _rows(descriptor, path, spec, count) as take:
            yield from scan(shards, lend, lease, name, pb.Scan.VALUES, take)
        return count

    try:
        with _replacing(path) as descriptor:
            return (yield from shards.pinned(fetch))
    except LeaseLost as error:
        raise CheckpointError(f"cannot export to {str(path)!r}: time after time, {error}") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[int]:
    """A file that gets its name only once it is whole."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"the output is {str(path)!r}, expected a name that ends in {' or '.join(SUFFIXES)}")
    temporary = path.with_name(f".pserver-{secrets.token_hex(8)}{atomic_files.TEMPORARY}")
    try:
        with atomic_files.opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            yield descriptor
            os.fsync(descriptor)
        atomic_files.publish(temporary, path)
    except OSError as error:
        raise CheckpointError(f"cannot export to {str(path)!r}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            atomic_files.remove(temporary)


@contextlib.contextmanager
def _rows(descriptor: int, path: Path, spec: TableSpec, count: int) -> Iterator[Callable[[Records], None]]:
    """Start the file, and give a function that puts a piece in its place."""
    as_npy = path.suffix == ".npy"
    row_bytes = spec.dim * spec.dtype.itemsize
    done = 0
    header = _npy_header(spec, count) if as_npy else _safetensors_header(spec, count)
    os.ftruncate(descriptor, 0)
    start = atomic_files.write_at(descriptor, 0, [header])

    def put(offset: int, array: HostArray) -> None:
        atomic_files.write_at(descriptor, start + offset, [array.reshape(-1).view(np.uint8).data])

    def take(records: Records) -> None:
        nonlocal done
        ids, values = records["ids"], records["values"]
        if spec.is_dense:
            ends = [*(np.flatnonzero(np.diff(ids) != 1) + 1).tolist(), len(ids)]
            for first, end in zip([0, *ends], ends, strict=False):
                put(int(ids[first]) * row_bytes, values[first:end])
        elif as_npy:
            pairs = np.hstack([ids.reshape(-1, 1).view(np.uint8), values.view(np.uint8)])
            put(done * pairs.shape[1], pairs)
        else:
            put(done * IDS.itemsize, ids)
            put(count * IDS.itemsize + done * row_bytes, values)
        done += len(ids)
        bar.update(len(ids))

    with progress("exporting", count) as bar:
        yield take
    if done != count:
        raise CheckpointError(f"{spec} has {done} rows, expected {count}")


def _npy_header(spec: TableSpec, count: int) -> bytes:
    pair = np.dtype([("ids", IDS), ("weights", spec.dtype, (spec.dim,))])
    dtype, shape = (spec.dtype, (count, spec.dim)) if spec.is_dense else (pair, (count,))
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _safetensors_header(spec: TableSpec, count: int) -> bytes:
    """The library writes only arrays that are whole in memory."""
    start = 0 if spec.is_dense else count * IDS.itemsize
    entries: dict[str, object] = {"__metadata__": {"table": spec.name, "dtype": spec.dtype.name}}
    if not spec.is_dense:
        entries["ids"] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    entries["weights"] = {
        "dtype": f"F{8 * spec.precision.itemsize}",
        "shape": [count, spec.dim, 2] if spec.dtype.kind == "c" else [count, spec.dim],
        "data_offsets": [start, start + count * spec.dim * spec.dtype.itemsize],
    }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
