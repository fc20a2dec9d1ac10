"""How far a shard's start has come."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pserver_proto.limits import size_text


class Position(NamedTuple):
    """A stage of a start, with the bytes that it has read and has to read, if it reads files."""

    stage: str
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        return (
            f"{self.stage}, {size_text(self.done)} of {size_text(self.total)}" if self.total else self.stage
        )


class Progress:
    """The position of a start. One thread moves it, and any other may read it."""

    def __init__(self) -> None:
        self.position = Position("starting")

    def begin(self, stage: str, files: Iterable[Path] = ()) -> None:
        self.position = Position(stage, 0, sum(map(size_of, files)))

    def reach(self, done: int) -> None:
        self.position = Position(self.position.stage, done, self.position.total)


def size_of(file: Path) -> int:
    """A file that cannot be read counts as empty here, since its reader will report it."""
    with contextlib.suppress(OSError):
        return file.stat().st_size
    return 0
