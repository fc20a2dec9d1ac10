"""Writes a run's files so that a crash leaves each one whole."""

import os
from collections.abc import Iterable
from pathlib import Path

TEMPORARY = ".tmp"


def replace_file(path: Path, pieces: Iterable[bytes], temporary_name: str | None = None) -> None:
    """Write `pieces` under another name in the same folder, and rename the file once it is on the disk."""
    temporary = path.with_name((temporary_name or path.name) + TEMPORARY)
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file)
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
