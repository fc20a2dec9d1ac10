"""A series of checkpoints, most of which hold only what has changed since the one before."""

import logging
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from pserver_kernels.arrays import as_integer
from pserver_proto.errors import CheckpointError

from .checkpoint.folders.series import NextInSeries, Series, SeriesFolder
from .checkpoint.manifest import Manifest
from .checkpoint.places import place_of
from .checkpoint.saving import saving
from .client import Client, names_of
from .connection import Connection, connection_of
from .copies import Copy
from .table import Table

T = TypeVar("T")
logger = logging.getLogger("pserver")


class Checkpoints:
    """The last `keep` checkpoints below `root`, which is a folder or a URL. All that it knows is stored there."""

    def __init__(self, root: str | os.PathLike[str], *, keep: int = 3) -> None:
        self._folder = SeriesFolder(place_of(root))
        self._keep = as_integer(keep, "keep", 1)

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder.place)!r}, keep={self._keep})"

    def save(
        self,
        client: Client,
        *,
        extra: bytes | None = None,
        tables: Iterable[str | Table] | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        """As `Client.save`, but it writes only what has changed if it can, and then prunes the series."""
        copies = _connection_of(client).copies
        opening = next_save(self, client, extra, tables)
        return copies.make(opening) if wait else copies.start(opening)

    def steps(self) -> list[int]:
        """The steps that are kept, in ascending order. One that is being saved is not yet among them."""
        series = self._folder.look()
        if not (kept := series.kept()):
            series.check_empty()
        return sorted(kept)

    def path(self, step: int) -> str:
        """Where this step's checkpoint is, for `Client.load`, `open_checkpoint` or an export."""
        return str(self._folder.look().of_step(as_integer(step, "step")).place)

    def load(self, client: Client, step: int | None = None) -> bytes | None:
        """Restore this step, or the last whole one that was saved, and return its `extra`.

        Collective in sync mode.
        """
        with _connection_of(client).copies.turn():
            series = self._folder.look()
        return read_from(series, step, client.load)


def _connection_of(client: Client) -> Connection:
    if not isinstance(client, Client):
        raise TypeError(
            f"client is {client!r}, expected what pserver.connect returns; "
            "an asyncio client takes pserver.aio.Checkpoints"
        )
    return connection_of(client)


def next_save(
    series: Checkpoints, client: Client, extra: bytes | None, tables: Iterable[str | Table] | None
) -> AbstractContextManager[Copy[Manifest, None]]:
    names = None if tables is None else names_of(tables)
    seconds = connection_of(client).shards.step_timeout
    return saving(NextInSeries(series._folder, series._keep), extra, names, seconds)


def read_from(series: Series, step: int | None, read: Callable[[str], T]) -> T:
    """Call `read` with the path of this step's checkpoint, or else with each from the newest until one is whole."""
    if step is not None:
        return read(str(series.of_step(as_integer(step, "step")).place))
    first_error = None
    for name in filter(series.is_finished, series.folders):
        folder = series.folders[name]
        try:
            return read(str(folder.place))
        except CheckpointError as error:
            # Only the rank that sends the rows has read them, and all must come to the same choice.
            if not series.is_damaged(name):
                raise
            logger.warning("passing over %r: %s", str(folder.place), error)
            first_error = first_error or error
    if not first_error:
        series.check_empty()
    reason = f"; of the last, {first_error}" if first_error else ""
    raise CheckpointError(f"there is no whole checkpoint in {str(series.place)!r}{reason}")
