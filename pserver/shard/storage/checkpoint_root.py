"""The one place where clients may have a shard read and write files. No path that they give can lead out of it."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pserver_proto.errors import AccessDenied, CheckpointError
from pserver_proto.formats import atomic_files
from pserver_proto.formats.atomic_files import Buffer
from pserver_proto.formats.places import Remote, place_of
from pserver_proto.formats.root_paths import is_in_rows_folder
from pserver_proto.formats.row_files import read_open_file
from pserver_proto.limits import MAX_ROOT_FILE_BYTES, size_text


class RootFile(Protocol):
    """A file below the root. Both methods raise only OSError."""

    def read_bytes(self) -> Buffer: ...

    def create(self, pieces: Sequence[Buffer]) -> None:
        """Write a new file into a folder that exists, and make it durable."""


class CheckpointRoot:
    """The folder or the URL of `--checkpoint-root`. `name` is what clients are told."""

    def __init__(self, given: str) -> None:
        """A store is not contacted, since a shard must be able to start while that is down."""
        try:
            place = place_of(given)
        except CheckpointError as error:
            raise ValueError(f"--checkpoint-root: {error}") from None
        self.name = os.path.abspath(place) if isinstance(place, Path) else place.url
        if isinstance(place, Remote) and getattr(place.store, "local_file", False):
            place = Path(place.path)  # fsspec's own driver for local files would follow links.
        if not self.name.isprintable():
            raise ValueError(f"--checkpoint-root is {given!r}, expected printable text")
        if isinstance(place, Path):
            place = Path(os.path.abspath(place))
            try:
                place.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ValueError(
                    f"--checkpoint-root {given!r} is not a folder, and cannot be made one: {error.strerror}"
                ) from None
        self._place = place

    def file(self, path: str) -> RootFile:
        if not is_in_rows_folder(path):
            raise AccessDenied(
                f"{path[:200]!r} is not the path of a file in a checkpoint's folder of rows, below the checkpoint root"
            )
        if isinstance(self._place, Path):
            return _LocalFile(self._place, path)
        return _StoredFile(self._place / path)


def _check_size(size: int) -> None:
    if size > MAX_ROOT_FILE_BYTES:
        raise OSError(errno.EFBIG, f"it is over a shard's limit of {size_text(MAX_ROOT_FILE_BYTES)}")


@dataclass(frozen=True)
class _LocalFile:
    """A file below a root on this machine."""

    root: Path
    path: str

    def __str__(self) -> str:
        return str(self.root / self.path)

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        """Each name is opened from the folder before it, so a link cannot be put in between a check and its use."""
        *folders, name = self.path.split("/")
        folder_flags = os.O_RDONLY | os.O_DIRECTORY
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(atomic_files.opened(self.root, folder_flags))
            for each in folders:
                folder = stack.enter_context(atomic_files.opened(each, folder_flags | os.O_NOFOLLOW, folder))
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            yield stack.enter_context(
                atomic_files.opened(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, folder)
            )

    def read_bytes(self) -> Buffer:
        with self._opened(os.O_RDONLY) as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            _check_size(status.st_size)
            with open(descriptor, "rb", closefd=False) as file:
                return read_open_file(file, status.st_size).data

    def create(self, pieces: Sequence[Buffer]) -> None:
        with self._opened(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            atomic_files.write_at(descriptor, 0, pieces)
            os.fsync(descriptor)


@dataclass(frozen=True)
class _StoredFile:
    """A file below a root in a store."""

    place: Remote

    def __str__(self) -> str:
        return str(self.place)

    def read_bytes(self) -> Buffer:
        data = self.place.read_start(MAX_ROOT_FILE_BYTES + 1)
        _check_size(len(data))
        return data

    def create(self, pieces: Sequence[Buffer]) -> None:
        self.place.write_bytes(b"".join(pieces))
