"""Places as a client uses them. A shard needs only those parts that `pserver_proto` has."""

import contextlib
import os
from pathlib import Path

from pserver_proto.formats.places import Remote, place_of

__all__ = ["Remote", "anchored", "names_in", "place_of", "remove_file"]


def names_in(place: Path | Remote) -> set[str]:
    """What is directly in a folder, which is nothing if there is no such folder."""
    with contextlib.suppress(FileNotFoundError):
        return set(os.listdir(place)) if isinstance(place, Path) else place.names()
    return set()


def remove_file(place: Path | Remote) -> None:
    if isinstance(place, Path):
        place.unlink(missing_ok=True)
    else:
        place.remove_file()


def anchored(place: Path | Remote) -> Path | Remote:
    """The same place, even after the working folder has changed, as it may during a save in the background."""
    return place.absolute() if isinstance(place, Path) else place
