"""One process's connection to a cluster, which the client, its tables, `aio` and the torch adapter share."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from pserver_kernels.arrays import Array
from pserver_kernels.errors import BadInput, BadType, BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import as_number
from pserver_proto.errors import AccessDenied, OutOfSpace, PServerError, ShardUnavailable, StepTimeout
from pserver_proto.tables.optimizers import check_rate

from .batches.pulls import pull
from .batches.pushes import cut_assign, cut_gradients
from .batches.routing import Router
from .protocol.session import Session
from .protocol.shards import Lend, Op
from .transport.driver import Transport

T = TypeVar("T")
Rates: TypeAlias = float | Mapping[Any, float] | None
"""One learning rate for all the tables of a push, or one for each, or None for their own."""

_FAREWELL_SECONDS = 1.0


class Connection:
    """A session, which decides what to say to the shards, joined to a transport, which carries it.

    Any thread may use it. Reads run side by side, and writes take turns.
    """

    def __init__(self, session: Session, transport: Transport) -> None:
        self.session = session
        self.shards = session.shards
        self.transport = transport
        self.attached: set[str] = set()
        """The names of the tables that this process has opened."""
        self._write_lock = threading.RLock()
        self._in_write = False

    def read(self, operation: Op[T]) -> T:
        """Run an operation that may go on beside others."""
        return self.transport.run(lambda _: operation)

    def write(self, start: Callable[[Lend], Op[T]]) -> T:
        """Run an operation once this process's earlier writes have ended. `start` gets buffers for payloads."""
        self.transport.check_usable()  # A forked child may have inherited the lock while it was held.
        with self._write_lock:
            if self._in_write:
                raise PServerError(
                    "this thread is in the middle of a write; in a signal handler, set a flag, "
                    "and save or close between steps"
                )
            try:
                self._in_write = True
                return self.transport.run(start)
            except (KeyboardInterrupt, SystemExit):
                # The lease of a save that was cut off would hold up every writer until it ran out.
                with contextlib.suppress(PServerError):
                    self.transport.run(lambda _: self.shards.release_leases(), _FAREWELL_SECONDS)
                raise
            finally:
                self._in_write = False

    def describe(self) -> list[pb.ShardInfo]:
        return self.read(self.shards.describe())

    def pull(self, ids: Mapping[Any, Any]) -> list[Array]:
        """The rows of each table, in the order of `ids`."""
        wanted = list(zip(self._routers(ids), ids.values(), strict=True))
        return self.transport.run(lambda lend: pull(self.shards, wanted, lend))

    def refuse_push(self, error: BadInput) -> None:
        """Raise `error` in place of a push, and have the other ranks raise too."""
        self.write(lambda _: self.session.refuse(error))

    def push(self, gradients: Mapping[Any, Any], lr: Rates, clip_norm: float | None) -> None:
        self.write(lambda lend: self._push(gradients, lr, clip_norm, lend))

    def _push(self, gradients: Mapping[Any, Any], lr: Rates, clip_norm: float | None, lend: Lend) -> Op[None]:
        try:
            listed = self._with_rates(gradients, lr)
            limit = None if clip_norm is None else as_number(clip_norm, "clip_norm")
            write = cut_gradients(listed, limit, self.shards.count, lend)
        except BadInput as error:
            yield from self.session.refuse(error)
        else:
            yield from self.session.write(write)

    def assign(self, router: Router, ids: Any, values: Any) -> None:
        self.write(lambda lend: self._assign(router, ids, values, lend))

    def _assign(self, router: Router, ids: Any, values: Any, lend: Lend) -> Op[None]:
        try:
            write = cut_assign(router, ids, values, self.shards.count, lend)
        except BadInput as error:
            yield from self.session.refuse(error, assign=True)
        else:
            yield from self.session.write(write, assign=True)

    def _routers(self, tables: Mapping[Any, Any]) -> list[Router]:
        if not isinstance(tables, Mapping):
            raise BadType(f"expected a dict with tables as its keys, not a {type(tables).__name__}")
        for table in tables:
            if not isinstance(table, TableHandle) or table._connection is not self:
                raise BadType(f"{table!r} is not a table of this client; use what client.table returns")
        return [table._router for table in tables]

    def _with_rates(self, gradients: Mapping[Any, Any], lr: Rates) -> list[tuple[Router, Any, float]]:
        routers = self._routers(gradients)
        if len({router.spec.name for router in routers}) < len(routers):
            raise BadValue("two handles on one table are in one push; add their gradients with add_n")
        if isinstance(lr, Mapping):
            self._routers(lr)
        listed = []
        for router, (table, gradient) in zip(routers, gradients.items(), strict=True):
            optimizer = router.spec.optimizer
            given = lr.get(table) if isinstance(lr, Mapping) else lr
            rate = optimizer.lr if given is None else check_rate(optimizer, given, str(router.spec))
            listed.append((router, gradient, rate))
        return listed

    def close(self) -> None:
        """Leave the job and disconnect. To disconnect and stay in the job, close the transport alone."""
        if not self.transport.usable:
            return
        may_retry = False
        try:
            self.write(lambda _: self.session.leave())
            if self.session.writer.registered:
                # Shards forget an idle writer by themselves, so this is not worth a long wait.
                with contextlib.suppress(PServerError):
                    self.transport.run(lambda _: self.session.writer.leave(), _FAREWELL_SECONDS)
        except (ShardUnavailable, OutOfSpace, StepTimeout, AccessDenied):
            may_retry = bool(self.session.writer.pending)
            raise
        finally:
            if not may_retry:
                self.transport.close()


class Handle:
    """The base of the public objects that work through a connection, and keep it out of their users' sight."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection


class TableHandle(Handle):
    """A handle that stands for one table in a pull or a push."""

    def __init__(self, connection: Connection, router: Router) -> None:
        super().__init__(connection)
        self._router = router


def connection_of(handle: Handle) -> Connection:
    return handle._connection


def router_of(table: TableHandle) -> Router:
    return table._router
