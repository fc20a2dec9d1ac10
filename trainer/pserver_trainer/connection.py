"""One process's connection to a cluster, which the client, its tables, `aio` and the torch adapter share."""

# Otherwise each pull would evaluate the annotations of its inner function.
from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from pserver_kernels.arrays import Array, HostArray, Indices
from pserver_kernels.cpu.plans import Plan
from pserver_kernels.errors import BadInput, BadType, BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import as_number, unboxed
from pserver_proto.errors import (
    AccessDenied,
    JobConflict,
    Moved,
    OutOfSpace,
    PServerError,
    ShardUnavailable,
    StepTimeout,
)
from pserver_proto.tables.optimizers import check_rate

from .backlog import LAST_WAIT_SECONDS, Backlog
from .batches import bare_ids
from .batches.early_rows import EarlyRows
from .batches.pulls import early_rows, fetch, pull
from .batches.pushes import cut_assign, cut_gradients, hand_over
from .batches.routing import Router
from .copies import Copies
from .look_ahead import LookAhead
from .protocol.resizing import unique_fingerprint
from .protocol.session import Session
from .protocol.shards import Lend, Op, Shards, following, on_newest
from .tally import Tally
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
        self.transport = transport
        self.attached: set[str] = set()
        """The names of the tables that this process has opened."""
        self._writes = 0
        self._write_lock = threading.RLock()
        self._writing_threads: set[int] = set()
        """The one that has the write lock, and those that are waiting for it."""
        self._backlog = Backlog()
        self.copies = Copies(session, transport, self.write, self._backlog, self._check_may_wait)
        self._look_ahead = LookAhead(self._backlog, self._fetch)
        self._pulls, self._pushes, self._prefetches = Tally(), Tally(), Tally()

    @property
    def shards(self) -> Shards:
        """Those that reads go to. The session's own catch up with a move at its next write."""
        return self.session.shards.newest

    @property
    def writes(self) -> int:
        """How many writes have ended, well or not. Rows that were read before the last may be out of date."""
        self.wait_for_pushes()
        return self._writes

    @property
    def step(self) -> int:
        self.wait_for_pushes()
        return self.session.step

    def wait_for_pushes(self) -> None:
        """Those that were made with `wait=False`. Their errors stay for the next call."""
        if self._backlog.writes and not self._backlog.is_this_thread and self.transport.usable:
            self._check_may_wait()
            self._backlog.wait()

    def _check_may_wait(self) -> None:
        """Raise if a wait for this client's pushes or saves might never end."""
        self.transport.check_usable()  # A forked child has none of the threads, and may have their locks held.
        if threading.get_ident() in self._writing_threads:
            raise PServerError(
                "this thread is in the middle of a write; in a signal handler, set a flag, "
                "and save or close between steps"
            )

    def _collect_pushes(self, *, before_write: bool = False) -> None:
        if self._backlog.writes and not self._backlog.is_this_thread:
            self._check_may_wait()
            self._backlog.collect(before_write=before_write)

    def read(self, operation: Op[T]) -> T:
        """Run an operation that may go on beside others, on the shards that it was made for."""
        self._collect_pushes()
        return self.transport.run(lambda _: operation)

    def read_newest(self, start: Callable[[Shards], Op[T]]) -> T:
        """As `read`, wherever the cluster is. If it moves meanwhile, `start` is called again."""
        return self.read(on_newest(self.session.shards, start))

    def read_with_buffers(self, start: Callable[[Shards, Lend], Op[T]]) -> T:
        """As `read_newest`, for an operation that sends payloads."""
        self._collect_pushes()
        return self._run_on_newest(start)

    def _run_on_newest(self, start: Callable[[Shards, Lend], Op[T]]) -> T:
        while True:
            shards = self.session.shards.newest
            try:
                return self.transport.run(functools.partial(start, shards))
            except Moved:
                if not shards.successor:
                    raise

    def write(self, start: Callable[[Lend], Op[T]]) -> T:
        """Run an operation once this process's earlier writes have ended. `start` gets buffers for payloads.

        If the cluster moves before the operation has done anything, `start` is called again.
        """
        self._check_may_wait()
        self._collect_pushes(before_write=True)
        thread = threading.get_ident()
        try:
            self._writing_threads.add(thread)
            with self._write_lock:
                return self._write_in_turn(start)
        finally:
            self._writing_threads.discard(thread)

    def _write_in_turn(self, start: Callable[[Lend], Op[T]]) -> T:
        try:
            return self.transport.run(lambda lend: following(self.session, functools.partial(start, lend)))
        except (KeyboardInterrupt, SystemExit):
            # The lease of a save that was cut off would hold up every writer until it ran out.
            with contextlib.suppress(PServerError):
                self.transport.run(lambda _: self.shards.release_leases(), _FAREWELL_SECONDS)
            raise
        finally:
            self._writes += 1
            if self._look_ahead.entries and not self._backlog.is_this_thread:
                self._look_ahead.note_write()

    @property
    def has_background_pushes(self) -> bool:
        """Whether the next call may have to raise the error of one."""
        return bool(self._backlog.writes)

    def push_later(self, push: Callable[[], None]) -> Future[None]:
        """Make a push in the background, after any earlier one, whose error stays. Later calls wait for it."""
        self._check_may_wait()
        self._backlog.wait()
        outcome = self._backlog.add_write(push)
        self._look_ahead.note_write()
        return outcome

    def describe(self) -> list[pb.ShardInfo]:
        return self.read_newest(Shards.describe)

    def pull(self, ids: Mapping[Any, Any]) -> list[Array]:
        """The rows of each table, in the order of `ids`."""
        started, tally = time.perf_counter(), self._pulls
        self._collect_pushes()
        find_early = self._look_ahead.find if self._look_ahead.entries else None

        def start(shards: Shards, lend: Lend) -> Op[list[Array]]:
            wanted = list(zip(self._routers(ids, shards), ids.values(), strict=True))
            return pull(shards, wanted, lend, tally, find_early)

        rows = self._run_on_newest(start)
        tally.calls += 1
        tally.seconds += time.perf_counter() - started
        return rows

    def contains(self, router: Router, ids: Any) -> HostArray:
        return self.read_with_buffers(
            lambda shards, lend: bare_ids.contains(shards, router.on(shards), ids, lend)
        )

    def state(self, router: Router, ids: Any) -> dict[str, HostArray]:
        return self.read_with_buffers(
            lambda shards, lend: bare_ids.state(shards, router.on(shards), ids, lend)
        )

    def prefetch(self, ids: Mapping[Any, Any]) -> None:
        self.transport.check_usable()
        if wanted := list(
            map(early_rows, self._routers(ids, self.shards), ids.values() if isinstance(ids, Mapping) else ())
        ):
            self._look_ahead.start(wanted)
            self._prefetches.calls += 1

    def _fetch(self, wanted: Sequence[EarlyRows]) -> None:
        def start(shards: Shards, lend: Lend) -> Op[None]:
            # No pull will take rows that were laid out for another number of shards.
            fitting = [rows for rows in wanted if rows.router.on(shards) is rows.router]
            return fetch(shards, fitting, lend, self._prefetches)

        started = time.perf_counter()
        self._run_on_newest(start)
        self._prefetches.seconds += time.perf_counter() - started

    def plan(self, router: Router, ids: Indices, *, is_pooled: bool) -> Plan:
        """The plan for a pull of these ids, which a prefetch may have made already."""
        may_be_early = self._look_ahead.entries and self.transport.usable
        early = may_be_early and self._look_ahead.find(router, ids.ravel(), is_pooled, take=False)
        return router.keep(early.plan) if early else router.plan(ids)

    def refuse_push(self, error: BadInput) -> None:
        """Raise `error` in place of a push, and have the other ranks raise too."""
        self.write(lambda _: self.session.refuse(error))

    def push(self, gradients: Mapping[Any, Any], lr: Rates, clip_norm: float | None) -> None:
        started = time.perf_counter()
        self.write(lambda lend: self._push(gradients, lr, clip_norm, lend))
        self._pushes.calls += 1
        self._pushes.seconds += time.perf_counter() - started

    def start_push(self, gradients: Mapping[Any, Any], lr: Rates, clip_norm: float | None) -> Future[None]:
        """The caller may reuse its dicts and its rates at once, but not the arrays of its gradients."""
        gradients = dict(gradients) if isinstance(gradients, Mapping) else gradients
        rates = (
            {table: unboxed(rate) for table, rate in lr.items()} if isinstance(lr, Mapping) else unboxed(lr)
        )
        limit = unboxed(clip_norm)
        take_overs = hand_over(gradients.values() if isinstance(gradients, Mapping) else ())

        def push() -> None:
            for take_over in take_overs:
                take_over()
            self.push(gradients, rates, limit)

        self._collect_pushes(before_write=True)
        return self.push_later(push)

    def _push(self, gradients: Mapping[Any, Any], lr: Rates, clip_norm: float | None, lend: Lend) -> Op[None]:
        try:
            listed = self._with_rates(gradients, lr)
            limit = None if clip_norm is None else as_number(clip_norm, "clip_norm")
            write = cut_gradients(listed, limit, self.session.shards.count, lend)
        except BadInput as error:
            yield from self.session.refuse(error)
        else:
            yield from self.session.write(write)
            self._pushes.rows += write.row_count
            self._pushes.bytes += sum(map(len, write.payloads))

    def assign(self, router: Router, ids: Any, values: Any, *, once: bool = True) -> None:
        """With `once`, a restarted rank skips the assign if its job has made one of the same ids."""
        self.write(lambda lend: self._assign(router, ids, values, once, lend))

    def _assign(self, router: Router, ids: Any, values: Any, once: bool, lend: Lend) -> Op[None]:
        shards = self.session.shards
        try:
            write = cut_assign(router.on(shards), ids, values, shards.count, lend)
        except BadInput as error:
            yield from self.session.refuse(error, assign=True)
        else:
            write = write if once else write._replace(fingerprint=unique_fingerprint())
            yield from self.session.write(write, assign=True)

    def delete(self, router: Router, ids: Any) -> None:
        self.write(lambda lend: self._delete(router, ids, lend))

    def _delete(self, router: Router, ids: Any, lend: Lend) -> Op[None]:
        self.session.check_writable()
        shards = self.session.shards
        try:
            # Otherwise the newer shards would apply an asynchronous delete that the older ones refuse.
            if old := (yield from shards.too_old_to_delete(router.spec.name)):
                raise BadValue(f"{router.spec}: {shards.name(old[0])} is too old for delete(); upgrade it")
            write = bare_ids.cut_delete(router.on(shards), ids, lend)
        except BadInput as error:
            yield from self.session.refuse(error, assign=True)
        else:
            yield from self.session.write(write, assign=True)

    def _routers(self, tables: Mapping[Any, Any], shards: Shards) -> list[Router]:
        if not isinstance(tables, Mapping):
            raise BadType(f"expected a dict with tables as its keys, not a {type(tables).__name__}")
        for table in tables:
            if not isinstance(table, TableHandle) or table._connection is not self:
                raise BadType(f"{table!r} is not a table of this client; use what client.table returns")
        return [table._router.on(shards) for table in tables]

    def _with_rates(self, gradients: Mapping[Any, Any], lr: Rates) -> list[tuple[Router, Any, float]]:
        routers = self._routers(gradients, self.session.shards)
        if len(routers) > 1 and len({router.spec.name for router in routers}) < len(routers):
            raise BadValue("two handles on one table are in one push; add their gradients with add_n")
        if isinstance(lr, Mapping):
            self._routers(lr, self.session.shards)
        listed = []
        for router, (table, gradient) in zip(routers, gradients.items(), strict=True):
            optimizer = router.spec.optimizer
            given = lr.get(table) if isinstance(lr, Mapping) else lr
            rate = optimizer.lr if given is None else check_rate(optimizer, given, str(router.spec))
            listed.append((router, gradient, rate))
        return listed

    def stats(self) -> dict[str, Any]:
        self.wait_for_pushes()
        return {
            "transports": self.transport.paths(),
            "pulls": dataclasses.asdict(self._pulls),
            "pushes": dataclasses.asdict(self._pushes),
            "prefetches": dataclasses.asdict(self._prefetches),
            "waiting": {"calls": self.shards.waits, "seconds": self.shards.waited_seconds},
        }

    def close(self) -> None:
        """Leave the job and disconnect, even if an earlier push or save has an error to raise."""
        if not self.transport.usable:
            return
        with self.copies.turn():
            pass  # A save that is under way needs the connection.
        try:
            self._backlog.collect(closing=True)
            self.copies.backlog.collect(closing=True)
        except Exception:
            self.close()
            raise
        self._look_ahead.entries = []
        may_retry = False
        try:
            self.write(lambda _: self.session.leave())
            if (writer := self.session.writer).registered:
                # Shards forget an idle writer by themselves, so this is not worth a long wait.
                with contextlib.suppress(PServerError):
                    self.transport.run(lambda _: following(writer, writer.leave), _FAREWELL_SECONDS)
        except (ShardUnavailable, OutOfSpace, StepTimeout, AccessDenied, JobConflict):
            may_retry = bool(self.session.writer.pending)
            raise
        finally:
            if not may_retry:
                self.disconnect()

    def break_off(self, cause: BaseException) -> None:
        """Disconnect because of an error in the caller's code. What it began with wait=False still counts."""
        try:
            if self.transport.usable:
                is_hurried = isinstance(cause, KeyboardInterrupt)
                self._backlog.finish(_FAREWELL_SECONDS if is_hurried else LAST_WAIT_SECONDS)
                self.copies.backlog.finish(_FAREWELL_SECONDS if is_hurried else None)
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        """End whatever is under way, and stay in the job."""
        if not self.transport.usable:
            return  # A forked child may have inherited the backlog's lock while it was held.
        self.transport.close()
        self._backlog.close()
        self.copies.backlog.close()
        self._look_ahead.entries = []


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
    return table._router.on(table._connection.shards)
