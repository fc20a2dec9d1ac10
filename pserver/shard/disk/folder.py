"""The folder of `--disk-dir`, and its files. They are working space, which no later process reads."""

import contextlib
import fcntl
import os
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, address_of
from pserver_kernels.pages import Pages
from pserver_proto.errors import DiskError, OutOfSpace, PServerError
from pserver_proto.formats import atomic_files
from pserver_proto.limits import size_text

from .reader import reader_of

BLOCK = 4096
"""Direct I/O takes offsets, sizes and addresses that are multiples of this."""
_BUFFER_BYTES = 16 << 20
_PATTERN = "pserver-{}.rows"


class Folder:
    """Where a shard makes its files. Shards may share one, since each locks its own files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffer = np.empty(0, np.uint8)
        try:
            self.reader = reader_of(os.getpid())
            with contextlib.suppress(FileExistsError):  # If it is no folder, the next lines say so.
                path.mkdir(parents=True)
            self.device = path.stat().st_dev
            self._remove_leftovers()
            WorkingFile(self, "").close()
        except OSError as error:
            raise PServerError(f"--disk-dir {str(path)!r} cannot be used: {error.strerror}") from None

    def _remove_leftovers(self) -> None:
        for path in self.path.glob(_PATTERN.format("[0-9a-f]" * 16)):
            with contextlib.suppress(OSError), atomic_files.opened(path, os.O_RDWR) as descriptor:
                if atomic_files.try_lock(descriptor, 0):
                    path.unlink()

    def free_bytes(self) -> int:
        try:
            disk = os.statvfs(self.path)
        except OSError:
            return 0
        return disk.f_bavail * disk.f_frsize

    def buffer(self, at_least: int) -> HostArray:
        """Memory for reads, which all the files share."""
        if len(self._buffer) < at_least:
            pages = Pages(size := max(at_least, _BUFFER_BYTES))
            pages.use_huge_pages(size)
            self._buffer = pages.array
        return self._buffer


def _remove(path: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    os.close(descriptor)


class WorkingFile:
    """One table's file, which bypasses the page cache. It is removed when it is closed or forgotten."""

    def __init__(self, folder: Folder, subject: str) -> None:
        self._folder, self._subject = folder, subject
        self.path = folder.path / _PATTERN.format(secrets.token_hex(8))
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.close = weakref.finalize(self, _remove, self.path, self._descriptor)
        self.size = 0
        atomic_files.try_lock(self._descriptor, 1)
        # A file system without direct I/O, such as an old tmpfs, caches the file instead.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def extend(self, size: int) -> None:
        """Take the disk's space now, so that no later write can lack it."""
        try:
            os.posix_fallocate(self._descriptor, self.size, size - self.size)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.size)
            raise OutOfSpace(
                f"{self._subject} needs {size_text(size - self.size)} more under --disk-dir: {error.strerror}; "
                "free some of that disk, add shards or drop a table"
            ) from None
        self.size = size

    def write(self, offset: int, data: HostArray) -> None:
        try:
            atomic_files.write_at(self._descriptor, offset, [data.data])
        except OSError as error:
            raise self.error(f"cannot be written: {error.strerror}") from None

    def read(self, offset: int, out: HostArray) -> None:
        self._read(np.array([offset]), np.array([len(out)]), np.array([address_of(out)]))

    def read_scattered(self, offsets: Indices, size: int) -> Iterator[tuple[slice, Indices]]:
        """Read `size` bytes at each of these ascending offsets. Neighbours share one read.

        It gives some of them at a time, with the addresses where they lie until the next are asked for.
        """
        buffer = self._folder.buffer(size + 2 * BLOCK)
        starts, stops = offsets & -BLOCK, (offsets + size + BLOCK - 1) & -BLOCK
        first = 0
        while first < len(offsets):
            # Only the first few can fit, and they are found without looking at all the rest.
            some = slice(first, first + len(buffer) // size)
            start, stop = starts[some], stops[some]
            before = np.concatenate([[-1], stop[:-1]])
            # Each adds the blocks that the one before it has not brought. These are their ends in the buffer.
            ends = np.cumsum(stop - np.maximum(start, before))
            count = int(np.searchsorted(ends, len(buffer), "right"))
            # From an offset in the file to an address in the buffer.
            shifts = address_of(buffer) + ends[:count] - stop[:count]
            (runs,) = (start[:count] > before[:count]).nonzero()
            lasts = np.append(runs[1:], count) - 1
            self._read(start[runs], stop[lasts] - start[runs], start[runs] + shifts[runs])
            yield slice(first, first + count), offsets[first : first + count] + shifts
            first += count

    def _read(self, offsets: Indices, sizes: Indices, addresses: Indices) -> None:
        try:
            self._folder.reader.read(self._descriptor, offsets, sizes, addresses)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None

    def error(self, problem: str) -> DiskError:
        return DiskError(
            f"{self._subject}: {str(self.path)!r} {problem}; check that disk, and then restart the shard, "
            "which makes the file again from its --data-dir, or load a checkpoint"
        )
