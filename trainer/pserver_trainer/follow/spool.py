"""A temporary checkpoint, through which whole tables reach the serving shards."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pserver_proto.tables.spec import TableSpec

from ..checkpoint.folders.folder import folder_at
from ..checkpoint.saving import saving
from ..protocol.shards import Lend, Op
from ..protocol.views import Piece, View, Wanted
from .clusters import Cluster

_PREFIX = "pserver-follow-spool-"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Its lock tells other followers that it is in use."""
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(Path(folder)):
        yield Path(folder, "checkpoint")


def remove_abandoned_folders() -> None:
    """Those of followers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder):
            if folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder)


class _ServingView(View):
    """Some tables of a view, under their serving specs. Every piece of the view is first shown to `see`."""

    def __init__(self, view: View, specs: Mapping[str, TableSpec], see: Callable[[Piece], None]) -> None:
        super().__init__(view.shards, view.infos, Wanted([]))
        self.tables = {name: view.tables[name]._replace(spec=spec, steps=0) for name, spec in specs.items()}
        self._view, self._see = view, see

    @property
    def is_read(self) -> bool:
        return self._view.is_read

    def read(self, lend: Lend) -> Op[list[Piece]]:
        pieces = yield from self._view.read(lend)
        for piece in pieces:
            self._see(piece)
        return [piece for piece in pieces if piece.table in self.tables]


def spool(
    source: Cluster, view: View, specs: Mapping[str, TableSpec], see: Callable[[Piece], None], folder: Path
) -> None:
    """Read the whole view, and save the tables of `specs`."""
    with saving(folder_at(folder), None, None, source.shards.step_timeout) as copy:
        copy.finish(source.run(lambda lend: copy.read(_ServingView(view, specs, see), lend)))
