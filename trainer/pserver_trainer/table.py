"""A handle on a table."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pserver_kernels.arrays import Array, DType, HostArray, Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue
from pserver_proto.tables.initializers import Initializer
from pserver_proto.tables.optimizers import Optimizer
from pserver_proto.wire.payload import decode_records, number_of

from .batches.pulls import pull
from .batches.pushes import cut_assign
from .batches.routing import Router
from .protocol.tables import count_rows

if TYPE_CHECKING:
    from .client import Client

_DENSE_CHUNK_BYTES = 64 << 20


class Table:
    """Made by `Client.table`. Every method has finished when it returns, and may be called from any thread."""

    def __init__(self, client: "Client", router: Router) -> None:
        self._client, self._router = client, router

    @property
    def name(self) -> str:
        return self._router.spec.name

    @property
    def height(self) -> int | None:
        return self._router.spec.height

    @property
    def dim(self) -> int:
        return self._router.spec.dim

    @property
    def dtype(self) -> DType:
        return self._router.spec.dtype

    @property
    def optimizer(self) -> Optimizer:
        """Its `lr` is the rate of a push through this handle that gives none."""
        return self._router.spec.optimizer

    @property
    def init(self) -> Initializer:
        return self._router.spec.init

    def __repr__(self) -> str:
        return f"Table({self.name!r}, height={self.height}, dim={self.dim}, dtype={self.dtype.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled; connect in the other process and call client.table(name)"
        )

    def pull(self, ids: Any) -> Array:
        """The rows of `ids`, shaped `ids.shape + (dim,)`; or for Bags, one pooled row a bag."""
        return self._client.pull({self: ids})[self]

    def push(self, ids: Any, values: Any, *, lr: float | None = None) -> None:
        """A step of this table alone. Repeated ids are summed."""
        if self._client.mode == "sync" and len(self._client._tables) > 1:
            raise InvalidValue(
                f"table {self.name!r}: with several tables, each table.push would be a step of its own; "
                "use client.push({table: gradient, ...})"
            )
        self._client.push({self: (ids, values)}, lr=lr)

    def assign(self, ids: Any, values: Any) -> None:
        """Set rows, keeping their optimizer state. Of a repeated id the last wins. Collective in sync mode."""
        client = self._client
        count = client._shards.count
        client._write(lambda allocate: cut_assign(self._router, ids, values, count, allocate), assign=True)

    def scan(self) -> Iterator[tuple[Indices, HostArray]]:
        """The stored rows, as `(ids, values)` chunks in no set order. Chunks may come from different steps."""
        shards, run = self._client._shards, self._client._transport.run
        run(lambda _: shards.settle())
        for shard in range(shards.count):
            cursor = 0
            while True:
                messages = shards.each(
                    [shard], scan=pb.Scan(table=self.name, cursor=cursor, layout=self._router.spec_hash)
                )
                reply, payload = run(lambda _: shards.ask(messages))[shard]  # noqa: B023
                records = decode_records(reply.records, payload)
                if len(records["ids"]):
                    yield records["ids"], records["values"].view(self.dtype)
                if not (cursor := reply.cursor):
                    break

    def to_dense(self) -> HostArray:
        """The whole of a table that has a height."""
        if self.height is None:
            raise ValueError(f"table {self.name!r} has no height, so it has no dense form; use scan()")
        spec, shards, run = self._router.spec, self._client._shards, self._client._transport.run
        exact = Router(spec, shards.count, number_of(spec.precision))
        dense = np.empty((self.height, self.dim), self.dtype)
        step = max(1, _DENSE_CHUNK_BYTES // (self.dim * self.dtype.itemsize + 64))
        for start in range(0, self.height, step):
            ids = np.arange(start, min(start + step, self.height))
            dense[start : start + step] = run(lambda allocate: pull(shards, [(exact, ids)], allocate))[0]  # noqa: B023
        return dense

    def count(self) -> int:
        """How many rows are stored."""
        return self._client._transport.run(lambda _: count_rows(self._client._shards, self.name))
