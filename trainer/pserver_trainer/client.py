"""The blocking client."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NoReturn, Self

import numpy.typing as npt

from pserver_kernels.arrays import Array
from pserver_proto.checks import check_name
from pserver_proto.tables.initializers import Initializer, Zeros
from pserver_proto.tables.optimizers import SGD, Optimizer
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import HALVES, number_of

from .batches.routing import Router
from .connection import Handle
from .protocol.session import Mode
from .protocol.tables import drop_table, open_table, table_names
from .table import Table

_UNSET: Any = type("Unset", (), {"__repr__": lambda _: "..."})()
_SPEC_FIELDS = [field.name for field in dataclasses.fields(TableSpec) if field.name != "name"]


class Client(Handle):
    """A connection to a cluster's shards. Made by `connect`.

    It is safe to share between threads: pulls run side by side, and writes take turns.
    """

    @property
    def mode(self) -> Mode:
        return self._connection.session.mode

    @property
    def rank(self) -> int:
        """0 outside a synchronous job."""
        seat = self._connection.session.seat
        return seat.rank if seat else 0

    @property
    def world_size(self) -> int:
        seat = self._connection.session.seat
        return seat.world_size if seat else 1

    @property
    def step(self) -> int:
        """The job's decided steps, which is where a restarted trainer resumes. In async mode, this client's pushes."""
        return self._connection.session.step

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
        tag: str | None = _UNSET,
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
            "tag": tag,
        }
        given = {key: value for key, value in given.items() if value is not _UNSET}
        check_name(name, "the table's name")
        connection, shards = self._connection, self._connection.shards
        if given.keys() == {"tag"}:
            stored = connection.read(open_table(shards, name, None, may_create=False))
            given = {key: getattr(stored, key) for key in _SPEC_FIELDS} | given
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
        spec = connection.read(open_table(shards, name, wanted, may_create=self.mode != "read"))
        connection.attached.add(name)
        number = HALVES[wire_dtype] if wire_dtype else number_of(spec.precision)
        return Table(connection, Router(spec, shards.count, number))

    def tables(self) -> list[str]:
        """The names of the cluster's tables, sorted."""
        return table_names(self._connection.describe())

    def drop_table(self, name: str) -> None:
        """Remove a table, if there is one of this name."""
        check_name(name, "the table's name")
        connection = self._connection
        connection.session.check_writable()
        connection.write(lambda _: drop_table(connection.shards, name))
        connection.attached.discard(name)

    def pull(self, ids: Mapping[Table, Any]) -> dict[Table, Array]:
        """The rows of several tables, in one message per shard. The arrays are the caller's own."""
        rows = self._connection.pull(ids)
        return dict(zip(ids, rows, strict=True))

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
        self._connection.push(gradients, lr, clip_norm)

    def skip_step(self, reason: str) -> None:
        """Use up a step and change no table. In sync mode, the ranks that push in it raise StepSkipped."""
        self._connection.write(lambda _: self._connection.session.skip_step(reason))

    def save(self, path: str | os.PathLike[str], *, extra: bytes | None = None) -> None:
        """Write a checkpoint of every table at one step. Call it on one rank; writes wait until it ends."""
        from .checkpoint.saving import save

        self._connection.write(lambda lend: save(self._connection.session, path, extra, lend))

    def export(self, table: str | Table, path: str | os.PathLike[str]) -> int:
        """Write a table's weights at one step to a .npy or .safetensors file, and return the number of rows."""
        from .checkpoint.exporting import export_live
        from .checkpoint.folders import as_path

        name = check_name(_name_of(table), "the table's name")
        return self._connection.write(
            lambda lend: export_live(self._connection.session, name, as_path(path), lend)
        )

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str | Table] | None = None,
        optimizer_state: bool = True,
        allow_non_finite: bool = False,
    ) -> bytes | None:
        """Restore a checkpoint's tables, and return its `extra`. Collective in sync mode.

        Without `tables` it restores them all and rewinds `step`.
        """
        from .checkpoint.loading import load

        chosen = [tables] if isinstance(tables, str | Table) else tables
        names = None if chosen is None else [_name_of(table) for table in chosen]
        session = self._connection.session
        return self._connection.write(
            lambda lend: load(
                session,
                path,
                names,
                optimizer_state=optimizer_state,
                allow_non_finite=allow_non_finite,
                lend=lend,
            )
        )

    def close(self) -> None:
        """Leave the job and disconnect, without waiting for other ranks. Closing twice does nothing.

        If an open asynchronous write cannot be finished, this raises and the client stays open for another try.
        """
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """After an exception the rank stays in its job, and the others wait for its return."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._connection.transport.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be pickled; pass its addresses and connect in the other process")


def _name_of(table: str | Table) -> str:
    return table.name if isinstance(table, Table) else table
