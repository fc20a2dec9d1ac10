"""The folder of a checkpoint, wherever it is."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pserver_proto.errors import CheckpointError
from pserver_proto.formats.atomic_files import Buffer

from ..manifest import SAVE, Damaged, Manifest
from ..places import Remote, anchored, place_of
from .local import LocalFolder
from .remote import RemoteFolder

logger = logging.getLogger("pserver")


class Destination(Protocol):
    """Where a save goes. However that ends, it holds a whole checkpoint if it did before."""

    @property
    def place(self) -> Path | Remote: ...

    def saving(self, seconds: float) -> contextlib.AbstractContextManager[dict[str, str] | None]:
        """The block in which the other methods are called. At its end, files that are no longer needed are removed.

        A series gives the cursors of the tables whose changes are enough.
        """

    def begin(self, step: int) -> Manifest:
        """An empty manifest, whose folder of rows is new. A save that starts over calls it again."""

    @property
    def begun(self) -> Path | Remote:
        """The folder of the checkpoint that was begun last."""

    def write(self, file: str, pieces: Sequence[Buffer]) -> None:
        """Any thread may call it."""

    def commit(self, manifest: Manifest) -> None:
        """Make it the folder's checkpoint."""


class Folder(Destination, Protocol):
    """The place of one checkpoint."""

    def has_checkpoint(self) -> bool: ...

    def manifest(self) -> Manifest: ...

    def sibling(self, name: str) -> "Folder": ...

    def reading(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Keeps saves from removing its files, where that can be done. It waits for one that is under way."""

    def remove(self) -> None:
        """Remove the manifest, and then the rest of pserver's files. Raises CheckpointError if it is in use."""


def folder_in(place: Path | Remote) -> Folder:
    return LocalFolder(place) if isinstance(place, Path) else RemoteFolder(place)


def folder_at(path: object) -> Folder:
    return folder_in(place_of(path))


def folder_to_save(path: object, *, in_background: bool) -> Folder:
    folder = folder_in(anchored(place_of(path))) if in_background else folder_at(path)
    with contextlib.suppress(Damaged):
        if SAVE.fullmatch(os.path.basename(str(folder.place))) and folder.manifest().keep:
            raise CheckpointError(
                f"{str(folder.place)!r} belongs to a series, whose later checkpoints may build on it; save elsewhere"
            )
    return folder


def folder_to_read(path: str | os.PathLike[str]) -> Folder:
    """Release 1 took `~` and `s3:` for the names of local folders, and what it saved there still opens."""
    try:
        folder = folder_at(path)
    except CheckpointError as error:
        if not (path and LocalFolder(Path(path)).has_checkpoint()):
            raise
        raise CheckpointError(
            f"{error}; for the local checkpoint of that name, give {os.path.abspath(path)!r}"
        ) from error
    literal = LocalFolder(Path(path))
    with contextlib.suppress(OSError):  # A store that is out of reach may well have a newer checkpoint.
        if literal.place != folder.place and literal.has_checkpoint() and not folder.has_checkpoint():
            logger.warning(
                "there is no checkpoint in %r, so the one in %r is read",
                str(folder.place),
                str(literal.place.absolute()),
            )
            return literal
    return folder
