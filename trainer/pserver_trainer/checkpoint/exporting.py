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
from .ordering import RowSorter
from .scanning import scan, whole_tables
from .source import Source

SUFFIXES = (".npy", ".safetensors")


def export_checkpoint(folder: Path, name: str, path: Path, seconds: float) -> int:
    """Returns the number of rows, as `export_live` does."""
    with locked(folder, seconds, shared=True):
        source = Source(folder, [name], optimizer_state=False)
        table = source.tables[0]
        with _replacing(path) as descriptor:
            output = _Output(descriptor, path, table.spec, table.rows)
            with output.taking() as take:
                for records in source.records(table, table.row_files):
                    take(records)
            output.finish()
    return table.rows


def export_live(session: Session, name: str, path: Path, lend: Lend) -> Op[int]:
    """Export the table as it is at one step. Writes wait until its rows have been read."""
    shards = session.shards
    yield from session.settle_if_there_is_room()

    def fetch(lease: int, _: pb.Round) -> Op[_Output]:
        infos = yield from shards.describe(count=name)
        if name not in (tables := whole_tables(infos)):
            raise no_table(infos, name)
        spec = TableSpec.from_message(tables[name][0].spec)
        output = _Output(descriptor, path, spec, sum(section.rows for section in tables[name]))
        with output.taking() as take:
            yield from scan(shards, lend, lease, name, pb.Scan.VALUES, take)
        return output

    try:
        with _replacing(path) as descriptor:
            output = yield from shards.pinned(fetch)
            output.finish()  # This may take longer than a lease lasts, and writers need not wait for it.
            return output.count
    except LeaseLost as error:
        raise CheckpointError(f"cannot export to {str(path)!r}: time after time, {error}") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[int]:
    """A file that gets its name only once it is whole."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"the output is {str(path)!r}, expected a name that ends in {' or '.join(SUFFIXES)}")
    temporary = path.with_name(f".pserver-{secrets.token_hex(8)}{atomic_files.TEMPORARY}")
    try:
        with atomic_files.opened(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            yield descriptor
            os.fsync(descriptor)
        atomic_files.publish(temporary, path)
    except OSError as error:
        raise CheckpointError(f"cannot export to {str(path)!r}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            atomic_files.remove(temporary)


class _Output:
    """The file of an export, which takes the table's pieces in any order."""

    def __init__(self, descriptor: int, path: Path, spec: TableSpec, count: int) -> None:
        self.count = count
        self._descriptor = descriptor
        self._spec = spec
        self._as_npy = path.suffix == ".npy"
        self._done = 0
        header = _npy_header(spec, count) if self._as_npy else _safetensors_header(spec, count)
        os.ftruncate(descriptor, 0)
        self._start = atomic_files.write_at(descriptor, 0, [header])
        scattered = spec.is_dense and spec.placement == "hash"
        self._sorter = RowSorter(descriptor, self._start, spec, count) if scattered else None

    @contextlib.contextmanager
    def taking(self) -> Iterator[Callable[[Records], None]]:
        """Give a function that must be called with every piece."""

        def take(records: Records) -> None:
            self._place(records["ids"], records["values"])
            self._done += len(records["ids"])
            bar.update(len(records["ids"]))

        with progress("exporting", self.count) as bar:
            yield take
        if self._done != self.count:
            raise CheckpointError(f"{self._spec} has {self._done} rows, expected {self.count}")

    def finish(self) -> None:
        if self._sorter:
            self._sorter.finish()

    def _place(self, ids: HostArray, values: HostArray) -> None:
        row_bytes = self._spec.dim * self._spec.dtype.itemsize
        if self._sorter:
            self._sorter.add(ids, values)
        elif self._spec.is_dense:
            ends = [*(np.flatnonzero(np.diff(ids) != 1) + 1).tolist(), len(ids)]
            for first, end in zip([0, *ends], ends, strict=False):
                self._put(int(ids[first]) * row_bytes, values[first:end])
        elif self._as_npy:
            pairs = np.hstack([ids.reshape(-1, 1).view(np.uint8), values.view(np.uint8)])
            self._put(self._done * pairs.shape[1], pairs)
        else:
            self._put(self._done * IDS.itemsize, ids)
            self._put(self.count * IDS.itemsize + self._done * row_bytes, values)

    def _put(self, offset: int, array: HostArray) -> None:
        atomic_files.write_at(self._descriptor, self._start + offset, [array.reshape(-1).view(np.uint8).data])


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
