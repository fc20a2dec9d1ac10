"""What saving and loading share: the folder's lock, and the progress bar."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pserver_kernels.errors import BadType
from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files

from .manifest import check_replaceable

_LOCK_FILE = "manifest.lock"


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"the path is {path!r}, expected a string or a Path")
    return Path(path)


@contextlib.contextmanager
def locked(folder: Path, seconds: float, *, shared: bool) -> Iterator[None]:
    """Keeps a save from removing the row files that a load, or another save, is using.

    Earlier releases lock only the folder, which on NFS other hosts do not see. So a file in it is locked too.
    """
    deadline = time.monotonic() + seconds

    def hold(descriptor: int) -> None:
        # Some network file systems have no locks. Checksums still catch a load that meets a save.
        with contextlib.suppress(OSError):
            if not atomic_files.try_lock(descriptor, deadline - time.monotonic(), shared=shared):
                raise CheckpointError(
                    f"{str(folder)!r} has been in use by another save, load or open_checkpoint for {seconds:g} s"
                )

    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(atomic_files.opened(folder, os.O_RDONLY))
        except OSError as error:
            raise CheckpointError(f"there is no checkpoint in {str(folder)!r}: {error.strerror}") from None
        hold(descriptor)
        if not shared and not (folder / _LOCK_FILE).exists():
            check_replaceable(folder)  # Another program's folder must not be left with our file in it.
        # Only a save makes the file, so a reader writes nothing, and can read a folder that is not writable.
        with contextlib.suppress(OSError):
            flags = os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT
            hold(stack.enter_context(atomic_files.opened(folder / _LOCK_FILE, flags)))
        yield


def progress(verb: str, rows: int) -> "tqdm[Any]":
    """Shown on a terminal, once the work has taken a second."""
    return tqdm(desc=verb, total=rows, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False)
