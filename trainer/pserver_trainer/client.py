"""The blocking client."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy.typing as npt

from pserver_kernels.arrays import Array
from pserver_proto.checks import as_number
from pserver_proto.errors import PServerError
from pserver_proto.limits import check_name
from pserver_proto.shard_pb2 import ShardInfo
from pserver_proto.tables.initializers import Initializer, Zeros
from pserver_proto.tables.optimizers import SGD, Optimizer, check_rate
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import HALVES, number_of

from .batches.pulls import pull
from .batches.pushes import cut_gradients
from .batches.routing import Router
from .protocol.session import Mode, Session, ShardedWrite
from .protocol.shards import Op
from .protocol.tables import drop_table, open_table
from .table import Table
from .transport.driver import Allocator, Transport

T = TypeVar("T")
_UNSET: Any = type("Unset", (), {"__repr__": lambda _: "..."})()
_FAREWELL_SECONDS = 1.0


class Client:
    """Made by `connect`. Safe to share between threads: pulls run side by side, and writes take turns."""

    def __init__(self, session: Session, transport: Transport) -> None:
        self._session, self._shards, self._transport = session, session.shards, transport
        self._tables: dict[str, Table] = {}
        self._writing, self._in_write = threading.RLock(), False

    @property
    def mode(self) -> Mode:
        return self._session.mode

    @property
    def rank(self) -> int:
        """0 outside a synchronous job."""
        return self._session.seat.rank if self._session.seat else 0

    @property
    def world_size(self) -> int:
        return self._session.seat.world_size if self._session.seat else 1

    @property
    def step(self) -> int:
        """The job's decided steps, which is where a restarted trainer resumes. In async mode, this client's pushes."""
        return self._session.step

    def table(
        self,
        name: str,
        *,
        height: int | None = _UNSET,
        dim: int = _UNSET,
        dtype: npt.DTypeLike = _UNSET,
        optimizer: Optimizer = _UNSET,
        init: Initializer = _UNSET,
        sections: Sequence[int] | None = _UNSET,
        reduce: Literal["mean", "sum"] = _UNSET,
        placement: Literal["range", "hash"] = _UNSET,
        admit_after: int = _UNSET,
        expire_after: int | None = _UNSET,
        wire_dtype: Literal["float16", "bfloat16"] | None = None,
    ) -> Table:
        """Create a table, or attach to the one with this name and spec. Given no spec, attach to it as it is."""
        given = {
            "height": height,
            "dim": dim,
            "dtype": dtype,
            "optimizer": optimizer,
            "init": init,
            "sections": sections,
            "reduce": reduce,
            "placement": placement,
            "admit_after": admit_after,
            "expire_after": expire_after,
        }
        given = {key: value for key, value in given.items() if value is not _UNSET}
        check_name(name, "the table's name")
        if given and (missing := {"height", "dim"} - given.keys()):
            raise TypeError(
                f"table {name!r}: a spec needs {' and '.join(sorted(missing))}; give the name alone to attach"
            )
        if wire_dtype is not None and wire_dtype not in tuple(HALVES):
            raise ValueError(
                f"table {name!r}: wire_dtype is {wire_dtype!r}, expected None or one of {tuple(HALVES)}"
            )
        fields: dict[str, Any] = {"dtype": "float32", "optimizer": SGD(), "init": Zeros()} | given
        wanted = TableSpec(name, **fields) if given else None
        spec = self._transport.run(
            lambda _: open_table(self._shards, name, wanted, may_create=self.mode != "read")
        )
        number = HALVES[wire_dtype] if wire_dtype else number_of(spec.precision)
        self._tables[name] = Table(self, Router(spec, self._shards.count, number))
        return self._tables[name]

    def drop_table(self, name: str) -> None:
        """Remove a table, if there is one of this name."""
        check_name(name, "the table's name")
        self._session.check_writable()
        self._alone(lambda _: drop_table(self._shards, name))
        self._tables.pop(name, None)

    def _describe(self) -> list[ShardInfo]:
        return self._transport.run(lambda _: self._shards.describe())

    def _routers(self, tables: Mapping[Table, Any]) -> list[Router]:
        if not isinstance(tables, Mapping):
            raise TypeError(f"expected a dict with tables as its keys, not a {type(tables).__name__}")
        for table in tables:
            if not isinstance(table, Table) or table._client is not self:
                raise TypeError(f"{table!r} is not a table of this client; use what client.table returns")
        return [table._router for table in tables]

    def pull(self, ids: Mapping[Table, Any]) -> dict[Table, Array]:
        """The rows of several tables, in one message a shard. The arrays are the caller's own."""
        wanted = list(zip(self._routers(ids), ids.values(), strict=True))
        return dict(
            zip(ids, self._transport.run(lambda allocate: pull(self._shards, wanted, allocate)), strict=True)
        )

    def push(
        self,
        gradients: Mapping[Table, Any],
        *,
        lr: float | Mapping[Table, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        """One step. A gradient is SelectedRows, an `(ids, values)` or `(Bags, values)` tuple, or a dense array.

        With `clip_norm`, the merged gradients are scaled down together until their norm is at most that.
        """

        def build(allocate: Allocator) -> ShardedWrite:
            routers = self._routers(gradients)
            if len({router.spec.name for router in routers}) < len(routers):
                raise ValueError("two handles on one table are in one push; add their gradients with add_n")
            if isinstance(lr, Mapping):
                self._routers(lr)
            items = []
            for router, (table, gradient) in zip(routers, gradients.items(), strict=True):
                spec, rate = router.spec, lr.get(table) if isinstance(lr, Mapping) else lr
                rate = spec.optimizer.lr if rate is None else check_rate(spec.optimizer, rate, str(spec))
                items.append((router, gradient, rate))
            limit = None if clip_norm is None else as_number(clip_norm, "clip_norm")
            return cut_gradients(items, limit, self._shards.count, allocate)

        self._write(build)

    def _write(self, build: Callable[[Allocator], ShardedWrite], *, assign: bool = False) -> None:
        self._alone(lambda allocate: self._session.write(lambda: build(allocate), assign=assign))

    def _alone(self, start: Callable[[Allocator], Op[T]]) -> T:
        self._transport.check_usable()  # A forked child may have inherited the lock while it was held.
        with self._writing:
            if self._in_write:
                raise PServerError(
                    "this thread is in the middle of a write; in a signal handler, set a flag, "
                    "and save or close between steps"
                )
            try:
                self._in_write = True
                return self._transport.run(start)
            finally:
                self._in_write = False

    def save(self, path: str | os.PathLike[str], *, extra: bytes | None = None) -> None:
        """Write a checkpoint of every table at one step. Call it on one rank; writes wait until it ends."""
        from .checkpoint.saving import save

        self._alone(lambda lend: save(self._session, Path(path), extra, lend))

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str | Table] | None = None,
        optimizer_state: bool = True,
    ) -> bytes | None:
        """Restore a checkpoint's tables, and return its `extra`. Collective in sync mode.

        Without `tables` it restores them all and rewinds `step`.
        """
        from .checkpoint.loading import load

        chosen = [tables] if isinstance(tables, str | Table) else tables
        names = (
            None
            if chosen is None
            else [table.name if isinstance(table, Table) else table for table in chosen]
        )
        return self._alone(
            lambda lend: load(self._session, Path(path), names, optimizer_state=optimizer_state, lend=lend)
        )

    def close(self) -> None:
        """Leave the job and disconnect, without waiting for other ranks. Closing twice does nothing."""
        if not self._transport.usable:
            return
        try:
            self._alone(lambda _: self._session.leave())
            if self._session.writer.registered:
                # Shards forget an idle writer by themselves, so this is not worth a long wait.
                with contextlib.suppress(PServerError):
                    self._transport.run(lambda _: self._session.writer.leave(), _FAREWELL_SECONDS)
        finally:
            self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """After an exception the rank stays in its job, and the others wait for its return."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._transport.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be pickled; pass its addresses and connect in the other process")
