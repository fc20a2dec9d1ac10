"""A checkpoint with all that it builds on: its increments, the newest first, and last a full one."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from pserver_proto.errors import CheckpointError

from ..manifest import Manifest
from .folder import Folder

MAX_LINKS = 64
"""A series makes no longer chain, and none is read."""


class Link(NamedTuple):
    """One checkpoint of a chain."""

    folder: Folder
    manifest: Manifest


@contextlib.contextmanager
def open_chain(folder: Folder, seconds: float) -> Iterator[list[Link]]:
    """The chain that ends in `folder`. Where there are locks, no save removes any of it until the block ends."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.reading(seconds))
        chain = [Link(folder, folder.manifest())]
        while base := chain[-1].manifest.base:
            newer = chain[-1]
            try:
                if len(chain) == MAX_LINKS:
                    raise CheckpointError(f"a chain has at most {MAX_LINKS} checkpoints")
                older = newer.folder.sibling(base.folder)
                stack.enter_context(older.reading(seconds))
                chain.append(Link(older, older.manifest()))
                check_follows(newer.manifest, chain[-1].manifest)
            except CheckpointError as error:
                raise CheckpointError(
                    f"{str(newer.folder.place)!r} holds only the changes since {base.folder!r}, "
                    f"which must lie beside it: {error}"
                ) from error
        yield chain


def check_follows(newer: Manifest, older: Manifest) -> None:
    if not newer.base or newer.base.id != older.id:
        raise CheckpointError("another checkpoint has been saved in its place")
    forms = {table.spec.name: table.spec.row_format.row_bytes for table in older.tables}
    for table in newer.tables:
        if table.changes_only and forms.get(table.spec.name) != table.spec.row_format.row_bytes:
            raise CheckpointError(f"it lacks {table.spec}")
