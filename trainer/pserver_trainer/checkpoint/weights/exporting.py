"""Writes one table's weights to a single file, piece by piece. docs/storage.md gives the layouts."""

import contextlib
import dataclasses
import errno
import io
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pserver_kernels.arrays import HostArray
from pserver_proto.errors import CheckpointError, LeaseLost, ViewLost
from pserver_proto.formats import atomic_files
from pserver_proto.formats.saved_rows import in_storage_of
from pserver_proto.limits import size_text
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import IDS, Records

from ...copies import Copy
from ...protocol.shards import Lend, Op
from ...protocol.views import View, Wanted
from ..first_rows import FirstRows
from ..folders.chain import open_chain
from ..folders.folder import folder_to_read
from ..places import Remote, place_of
from ..progress import progress
from ..source import Source
from .ordering import RowSorter

SUFFIXES = (".npy", ".safetensors")


def export_checkpoint(checkpoint: str, name: str, target: str, seconds: float) -> int:
    """Returns the number of rows."""
    folder, path = folder_to_read(checkpoint), place_of(target)
    with open_chain(folder, seconds) as chain:
        source = Source(chain, [name], optimizer_state=False)
        table = source.tables[0]
        spec = dataclasses.replace(table.spec, storage_dtype=None, tier="memory")
        count = (spec.height or 0) if spec.is_dense else source.count(table)
        with _replacing(path) as descriptor:
            output, unwritten = _Output(descriptor, path, spec, count), FirstRows(table, spec)
            with output.taking() as take:
                for records in source.records(table):
                    unwritten.leave_out(records["ids"])
                    take(in_storage_of(spec, records))
                for records in unwritten:
                    take(records)
            return output.finish()


@contextlib.contextmanager
def exporting(name: str, target: str | os.PathLike[str]) -> Iterator[Copy["_Output", int]]:
    """Open the file for an export from the shards."""
    path = place_of(target)

    def read(view: View, lend: Lend) -> Op[_Output]:
        output = _Output(descriptor, path, view.tables[name].spec, view.tables[name].rows)
        with output.taking() as take:
            while not view.is_read:
                for piece in (yield from view.read(lend)):
                    take(piece.records)
        return output

    try:
        with _replacing(path) as descriptor:
            yield Copy(Wanted([name], values_only=True, count=True), read, _Output.finish)
    except (LeaseLost, ViewLost) as error:
        raise CheckpointError(f"cannot export to {str(path)!r}: {error}") from None


@contextlib.contextmanager
def _replacing(path: Path | Remote) -> Iterator[int]:
    """A file that gets its name only once it is whole. Pieces come in any order, so for a store it is made here."""
    if not str(path).endswith(SUFFIXES):
        raise ValueError(f"the output is {str(path)!r}, expected a name that ends in {' or '.join(SUFFIXES)}")
    folder = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    temporary = folder / f".pserver-{secrets.token_hex(8)}{atomic_files.TEMPORARY}"
    try:
        with atomic_files.opened(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            if isinstance(path, Remote):
                os.fchmod(descriptor, 0o600)
            yield descriptor
            os.fsync(descriptor)
        if isinstance(path, Path):
            atomic_files.publish(temporary, path)
        else:
            path.upload(temporary)
    except OSError as error:
        way = "" if isinstance(path, Path) else f", by way of {str(folder)!r}"
        raise CheckpointError(f"cannot export to {str(path)!r}{way}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            atomic_files.remove(temporary)


class _Output:
    """The file of an export, which takes the table's pieces in any order."""

    def __init__(self, descriptor: int, path: Path | Remote, spec: TableSpec, count: int) -> None:
        self.count = count
        self._descriptor = descriptor
        self._spec = spec
        self._as_npy = str(path).endswith(".npy")
        self._done = 0
        os.ftruncate(descriptor, 0)
        _check_room(descriptor, spec, count)
        header = _npy_header(spec, count) if self._as_npy else _safetensors_header(spec, count)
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

    def finish(self) -> int:
        if self._sorter:
            self._sorter.finish()
        return self.count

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


def _check_room(descriptor: int, spec: TableSpec, count: int) -> None:
    """The unwritten rows of a table on the disk tier could otherwise fill the disk that its shards use."""
    disk, size = os.fstatvfs(descriptor), count * spec.dim * spec.dtype.itemsize
    # Some file systems do not know their size, and report no blocks at all.
    if disk.f_blocks and size > (free := disk.f_bfree * disk.f_frsize):
        raise OSError(
            errno.ENOSPC, f"the {count} rows of {spec} take {size_text(size)}, and {size_text(free)} is free"
        )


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
