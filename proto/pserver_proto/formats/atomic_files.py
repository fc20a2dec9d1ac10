"""Every write, sync, rename and removal that stored data depends on."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

Buffer: TypeAlias = bytes | memoryview
TEMPORARY = ".tmp"
_POLL_SECONDS = 0.05


def write_at(descriptor: int, offset: int, pieces: Iterable[Buffer]) -> int:
    """Write all of `pieces`, or raise. Returns the offset after them."""
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest):
            written = os.pwrite(descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]
    return offset


def write_synced(path: Path, pieces: Iterable[Buffer]) -> None:
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        write_at(descriptor, 0, pieces)
        os.fsync(descriptor)


def link(source: Path, path: Path) -> None:
    """Give a synced file a second name, or on a file system without hard links, a synced copy."""
    try:
        os.link(source, path)
    except OSError:
        write_synced(path, [source.read_bytes()])


def sync_folder(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def sync_parent(path: Path) -> None:
    """Make the name of a folder durable, unless the folder above may not be read."""
    with contextlib.suppress(PermissionError):
        sync_folder(path.resolve().parent)


def sync_parents(path: Path) -> None:
    """Make the whole way to a folder durable, since the folders above it may be new too."""
    resolved = path.resolve()
    for folder in (resolved, *resolved.parents):
        if os.path.ismount(folder):
            return
        sync_parent(folder)


def publish(temporary: Path, path: Path) -> None:
    """Give a synced file or folder its name, in one step that survives a power cut."""
    os.replace(temporary, path)
    sync_folder(path.parent)


def write_atomically(path: Path, pieces: Iterable[Buffer]) -> None:
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        write_synced(temporary, pieces)
        publish(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, seconds: float, *, shared: bool = False) -> bool:
    """Lock a file or folder against other processes until it is closed, waiting for `seconds` at most.

    NFS tells other hosts only of a regular file's lock, and the file must be open for writing unless it is `shared`.
    """
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
