"""The blocking client."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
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
from .connection import Handle, router_of
from .protocol.session import Mode
from .protocol.shards import Op, Shards
from .protocol.tables import open_table, table_names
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
        return self._connection.step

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
        storage_dtype: Literal["float16", "bfloat16"] | None = _UNSET,
        tier: Literal["memory", "disk"] = _UNSET,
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
            "storage_dtype": storage_dtype,
            "tier": tier,
        }
        given = {key: value for key, value in given.items() if value is not _UNSET}
        check_name(name, "the table's name")
        connection = self._connection
        if given.keys() == {"tag"}:
            stored = connection.read_newest(lambda shards: open_table(shards, name, None, may_create=False))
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

        def attach(shards: Shards) -> Op[Router]:
            spec = yield from open_table(shards, name, wanted, may_create=self.mode != "read")
            number = HALVES[wire_dtype] if wire_dtype else number_of(spec.precision)
            return Router(spec, shards.count, number, shards.resizes)

        router = connection.read_newest(attach)
        connection.attached.add(name)
        return Table(connection, router)

    def tables(self) -> list[str]:
        """The names of the cluster's tables, sorted."""
        return table_names(self._connection.describe())

    def drop_table(self, name: str) -> None:
        """Remove a table, if there is one of this name. While a job runs, only its ranks may."""
        check_name(name, "the table's name")
        connection = self._connection
        connection.session.check_writable()
        with connection.copies.turn():
            connection.write(lambda _: connection.session.drop_table(name))
        connection.attached.discard(name)

    def pull(self, ids: Mapping[Table, Any]) -> dict[Table, Array]:
        """The rows of several tables, in one message per shard. The arrays are the caller's own."""
        rows = self._connection.pull(ids)
        return dict(zip(ids, rows, strict=True))

    def prefetch(self, ids: Mapping[Table, Any]) -> None:
        """Start to fetch the rows of a coming pull, and return at once. That pull gives what it would have given."""
        self._connection.prefetch(ids)

    def push(
        self,
        gradients: Mapping[Table, Any],
        *,
        lr: float | Mapping[Table, float] | None = None,
        clip_norm: float | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        """One step. A gradient is SelectedRows, an `(ids, values)` or `(Bags, values)` tuple, or a dense array.

        With `clip_norm`, the merged gradients are scaled down together until their norm is at most that.

        With `wait=False` it returns a future at once; leave the arrays alone until that is done. Later calls come
        after it, and the next one raises its error, unless the future has been asked for that.
        """
        if not wait:
            return self._connection.start_push(gradients, lr, clip_norm)
        self._connection.push(gradients, lr, clip_norm)
        return None

    def stats(self) -> dict[str, Any]:
        """The path to each shard, and the totals of this client's pulls, pushes, prefetches and waits for ranks."""
        return self._connection.stats()

    def skip_step(self, reason: str) -> None:
        """Use up a step and change no table. In sync mode, the ranks that push in it raise StepSkipped."""
        self._connection.write(lambda _: self._connection.session.skip_step(reason))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        extra: bytes | None = None,
        tables: Iterable[str | Table] | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        """Write a checkpoint of these tables, or of all, at one step, while others go on writing. Call it on one rank.

        The path is a local folder, or a URL such as "s3://bucket/run". With `wait=False` it returns a future once the
        step is frozen. The next save or `close` waits for that, and raises its error unless the future has been asked.
        """
        from .checkpoint.folders.folder import folder_to_save
        from .checkpoint.saving import saving

        connection, names = self._connection, None if tables is None else names_of(tables)
        opening = saving(
            folder_to_save(path, in_background=not wait), extra, names, connection.shards.step_timeout
        )
        return connection.copies.make(opening) if wait else connection.copies.start(opening)

    def export(self, table: str | Table, path: str | os.PathLike[str]) -> int:
        """Write a table's weights at one step to a .npy or .safetensors file, and return the number of rows."""
        from .checkpoint.weights.exporting import exporting

        return self._connection.copies.make(exporting(check_name(_name_of(table), "the table's name"), path))

    def import_rows(self, table: str | Table, path: str | os.PathLike[str], *, key: str | None = None) -> int:
        """Assign the rows of a .npy, .safetensors or Parquet file, and return their number. Collective in sync mode.

        `key` names the weights in a file that holds several arrays.
        """
        from .checkpoint.weights.importing import import_rows

        return import_rows(self._connection, router_of(self.table(_name_of(table))), path, key)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str | Table] | Mapping[Any, str | Table] | None = None,
        optimizer_state: bool = True,
        allow_non_finite: bool = False,
    ) -> bytes | None:
        """Restore a checkpoint's tables, and return its `extra`. Collective in sync mode.

        Without `tables` it restores them all and rewinds `step`. A dict gives each saved table a new name.
        """
        from .checkpoint.load.loading import load

        names: list[str] | dict[str, str] | None = None
        if isinstance(tables, Mapping):
            names = {_name_of(saved): _name_of(target) for saved, target in tables.items()}
        elif tables is not None:
            names = names_of(tables)
        session = self._connection.session
        options = {"optimizer_state": optimizer_state, "allow_non_finite": allow_non_finite}
        with self._connection.copies.turn():
            return self._connection.write(lambda lend: load(session, path, names, lend=lend, **options))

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
            self._connection.break_off(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be pickled; pass its addresses and connect in the other process")


def names_of(tables: Iterable[str | Table] | Table) -> list[str]:
    return [_name_of(table) for table in ([tables] if isinstance(tables, str | Table) else tables)]


def _name_of(table: str | Table) -> str:
    return table.name if isinstance(table, Table) else table
