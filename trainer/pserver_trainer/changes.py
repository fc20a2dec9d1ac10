"""What has changed in a table since a cursor."""

from collections.abc import Generator
from typing import Self, TypeAlias

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_proto.errors import CursorExpired, PServerError, TableConflict, ViewLost

from .batches.routing import Router
from .connection import Connection
from .copies import close_reader
from .protocol.views import Reader, View, Wanted

Chunk: TypeAlias = tuple[Indices, HostArray, Indices]


class Changes:
    """An iterator of `(ids, values, removed_ids)`, all at one `step`, with each id at most once.

    Made by `Table.changes`.
    """

    def __init__(self, connection: Connection, router: Router, since: str | None) -> None:
        self.step = 0
        """The synchronous job's step."""
        self._cursor: str | None = None
        self._steps = _read(connection, router, since)
        view = next(self._steps)
        assert isinstance(view, View)
        self.step, self._table = view.step, view.tables[router.spec.name]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        chunk = next(self._steps)
        if isinstance(chunk, View):
            self._cursor = self._table.cursor
            self._steps.close()
            raise StopIteration
        return chunk

    @property
    def cursor(self) -> str:
        """The `since` of the next call. It exists only once all the changes have been taken."""
        if self._cursor is None:
            raise ValueError(f"{self._table.spec}: iterate over all the changes before taking their cursor")
        return self._cursor

    def close(self) -> None:
        """Stop early, and let the shards free their views. Dropping the last reference does the same."""
        self._steps.close()


def _read(connection: Connection, router: Router, since: str | None) -> Generator[View | Chunk, None, None]:
    """Gives the view, then its chunks, and then the view again."""
    spec, reader = router.spec, Reader(connection.shards)
    wanted = Wanted(
        [spec.name], values_only=True, track=True, since={} if since is None else {spec.name: since}
    )
    no_ids, no_values = np.empty(0, np.int64), np.empty((0, spec.dim), spec.dtype)
    try:
        if not (view := connection.read_newest(lambda shards: reader.freeze_on(shards, wanted))):
            raise PServerError(f"{spec}: some shard is too old for changes(); upgrade it")
        table = view.tables[spec.name]
        if table.spec.spec_hash(view.shards.count) != router.on(view.shards).spec_hash:
            raise TableConflict(f"{spec} has been made again with another spec; attach to it again")
        if since is not None and not table.changes_only:
            raise CursorExpired(
                f"{spec}: the shards do not know all its changes since this cursor, as after a restart, a load, "
                "a move or very many removals, or for another table's cursor; read it whole, with since=None"
            )
        yield view
        while not view.is_read:
            for piece in connection.transport.run(view.read):
                ids = piece.records["ids"]
                if piece.removed:
                    yield no_ids, no_values, ids
                else:
                    yield ids, piece.records["values"].view(spec.dtype), no_ids
    except ViewLost as error:
        raise CursorExpired(f"{spec}: its changes could not be read to the end: {error}") from None
    finally:
        close_reader(connection.transport, reader)
    yield view
