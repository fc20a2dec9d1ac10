"""A handle on a table."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

import numpy as np

from pserver_kernels.arrays import Array, HostArray, Indices
from pserver_kernels.errors import BadValue

from .attributes import TableAttributes
from .batches.routing import Router
from .changes import Changes
from .connection import Connection, TableHandle
from .protocol.shards import Op, Shards
from .protocol.tables import read_sections, scan
from .top_k import top_k

_DENSE_CHUNK_BYTES = 64 << 20


class Table(TableHandle, TableAttributes):
    """A table on the shards. Made by `Client.table`.

    Its methods may be called from any thread.
    """

    def __init__(self, connection: Connection, router: Router) -> None:
        super().__init__(connection, router)
        self._spec = router.spec

    def __repr__(self) -> str:
        return f"Table({self.name!r}, height={self.height}, dim={self.dim}, dtype={self.dtype.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled; connect in the other process and call client.table(name)"
        )

    def pull(self, ids: Any) -> Array:
        """The rows of `ids`, shaped `ids.shape + (dim,)`; or for Bags, one pooled row per bag."""
        return self._connection.pull({self: ids})[0]

    def prefetch(self, ids: Any) -> None:
        """As `Client.prefetch`, for this table alone."""
        self._connection.prefetch({self: ids})

    def push(
        self, ids: Any, values: Any, *, lr: float | None = None, wait: bool = True
    ) -> Future[None] | None:
        """A step of this table alone. Repeated ids are summed. `wait` is as for `Client.push`."""
        connection = self._connection
        if connection.session.mode == "sync" and len(connection.attached) > 1:
            problem = BadValue(
                f"table {self.name!r}: with several tables, each table.push would be a step of its own; "
                "use client.push({table: gradient, ...})"
            )
            connection.refuse_push(problem)
        if not wait:
            return connection.start_push({self: (ids, values)}, lr, None)
        connection.push({self: (ids, values)}, lr, None)
        return None

    def assign(self, ids: Any, values: Any) -> None:
        """Set rows, keeping their optimizer state. Of a repeated id the last wins. Collective in sync mode."""
        self._connection.assign(self._router, ids, values)

    def delete(self, ids: Any) -> None:
        """The id reads as new again: values, optimizer state and counts. Collective in sync mode."""
        self._connection.delete(self._router, ids)

    def contains(self, ids: Any) -> HostArray:
        """Whether each id has a stored row, as bools in the shape of `ids`."""
        return self._connection.contains(self._router, ids)

    def state(self, ids: Any) -> dict[str, HostArray]:
        """The optimizer's state by name, each part shaped like a pull, or like `ids` if it is row-wise."""
        return self._connection.state(self._router, ids)

    def scan(self) -> Iterator[tuple[Indices, HostArray]]:
        """The stored rows, as `(ids, values)` chunks in no set order. Chunks may come from different steps."""

        def settled(shards: Shards) -> Op[Shards]:
            yield from shards.settle()
            return shards

        # If the cluster moves later than this, the shards that it has left still serve the rest of the scan.
        shards = self._connection.read_newest(settled)
        for records in scan(shards, self._connection.read, self.name, self._router.on(shards).spec_hash):
            if len(records["ids"]):
                yield records["ids"], records["values"].view(self.dtype)

    def changes(self, since: str | None = None) -> Changes:
        """Iterates `(ids, values, removed_ids)` at one step: what has changed since a cursor, or else every stored row.

        Afterwards its `cursor` is the `since` of the next call. One that cannot be served in full raises CursorExpired.
        """
        return Changes(self._connection, self._router, since)

    def top_k(self, queries: Any, k: int) -> tuple[Indices, HostArray]:
        """`(ids, scores)` of the stored rows with the largest inner products, best first, all at one step.

        For queries of shape `(..., dim)`, both have shape `(..., min(k, rows))`. Scores are float64, and ties go to
        the lower id. A complex table's score is `Re(sum(query * conj(row)))`.
        """
        return top_k(self._connection, self._router, queries, k)

    def to_dense(self) -> HostArray:
        """The whole of a table that has a height."""
        if self.height is None:
            raise ValueError(f"table {self.name!r} has no height, so it has no dense form; use scan()")
        exact = Table(self._connection, self._router.exact())
        dense = np.empty((self.height, self.dim), self.dtype)
        step = max(1, _DENSE_CHUNK_BYTES // (self.dim * self.dtype.itemsize + 64))
        for start in range(0, self.height, step):
            dense[start : start + step] = exact.pull(np.arange(start, min(start + step, self.height)))
        return dense

    def count(self) -> int:
        """How many rows are stored."""
        sections = self._connection.read_newest(lambda shards: read_sections(shards, self.name, count=True))
        return sum(section.rows for section in sections)

    def steps(self) -> int:
        """How many steps have named the table, in any job and from any client."""
        sections = self._connection.read_newest(lambda shards: read_sections(shards, self.name))
        return max(section.steps for section in sections)
