"""What saving and loading share: the folder's lock, and the progress bar."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files


@contextlib.contextmanager
def locked(folder: Path, seconds: float, *, shared: bool) -> Iterator[None]:
    """Keeps a save from removing the row files that a load, or another save, is using."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(atomic_files.opened(folder, os.O_RDONLY))
        except OSError as error:
            raise CheckpointError(f"there is no checkpoint in {str(folder)!r}: {error.strerror}") from None
        # Some network file systems cannot lock a folder. Checksums still catch a load that meets a save.
        with contextlib.suppress(OSError):
            if not atomic_files.try_lock(descriptor, seconds, shared=shared):
                raise CheckpointError(
                    f"{str(folder)!r} has been in use by another save, load or open_checkpoint for {seconds:g} s"
                )
        yield


def progress(verb: str, rows: int) -> "tqdm[Any]":
    """Shown on a terminal, once the work has taken a second."""
    return tqdm(desc=verb, total=rows, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False)
