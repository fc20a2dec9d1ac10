"""Runs a client's saves and exports: each freezes the tables between two writes, and reads them beside later ones."""

import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered before the one below.
import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError, ViewLost

from .backlog import Backlog
from .protocol.session import Session
from .protocol.shards import Lend, Op
from .protocol.views import Reader, View, Wanted, hold
from .transport.driver import Transport

T = TypeVar("T")
R = TypeVar("R")
logger = logging.getLogger("pserver")

FROZEN_TRIES = 3
HELD_TRIES = 2
_CLOSE_SECONDS = 1.0


class Copy(NamedTuple, Generic[T, R]):
    """A save or an export whose destination is open. `read` starts over if it is called again."""

    wanted: Wanted
    read: Callable[[View, Lend], Op[T]]
    finish: Callable[[T], R]
    """Comes once, when the shards are no longer needed."""


class Write(Protocol):
    """Runs an operation in its turn among the client's writes."""

    def __call__(self, start: Callable[[Lend], Op[T]], /) -> T: ...


def freeze(session: Session, reader: Reader, wanted: Wanted) -> Op[View | None]:
    """A view that has all of this client's writes."""
    yield from session.settle_if_there_is_room()
    if view := (yield from reader.freeze_on(session.shards, wanted)):
        view.step = session.writer.applied_step or view.step
    return view


def read_held(session: Session, copy: Copy[T, Any], lend: Lend) -> Op[T]:
    """Read while writers wait."""

    def work(lease: int, _: pb.Round) -> Op[T]:
        view = yield from hold(session.shards, copy.wanted, lease)
        view.step = session.writer.applied_step or view.step
        return (yield from copy.read(view, lend))

    yield from session.settle_if_there_is_room()
    return (yield from session.shards.pinned(work, HELD_TRIES))


def close_reader(transport: Transport, reader: Reader) -> None:
    """Shards end a silent reader's view by themselves, so this is not worth a long wait."""
    with contextlib.suppress(PServerError):
        transport.run(lambda _: reader.close(), _CLOSE_SECONDS)


class Copies:
    """One client's saves and exports, which take turns."""

    def __init__(
        self,
        session: Session,
        transport: Transport,
        write: Write,
        pushes: Backlog,
        check_may_wait: Callable[[], None],
    ) -> None:
        self._session, self._transport, self._write = session, transport, write
        self._pushes, self._check_may_wait = pushes, check_may_wait
        self._lock = threading.RLock()
        self._in_turn = False
        self.backlog = Backlog("save", last_wait=None)
        _of_all_clients.add(self)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A block that begins once all earlier ones have ended, well or not, and in which no other begins."""
        self._check_may_wait()
        while True:
            # The lock is not held during these waits, since a future's callback may want a turn of its own.
            self._pushes.wait()
            self.backlog.wait()
            with self._lock:
                if self._in_turn:
                    raise PServerError(
                        "this thread is in the middle of a save, a load or a close; in a signal handler, set a flag, "
                        "and save or close between steps"
                    )
                if self.backlog.would_wait:
                    continue  # Another thread has started a save meanwhile.
                try:
                    self._in_turn = True
                    yield
                    return
                finally:
                    self._in_turn = False

    def make(self, opening: contextlib.AbstractContextManager[Copy[T, R]]) -> R:
        with self.turn():
            self.backlog.collect()
            with opening as copy:
                return copy.finish(self._read(copy, *self._freeze(copy)))

    def start(
        self, opening: contextlib.AbstractContextManager[Copy[T, R]], *, any_step: bool = False
    ) -> Future[R]:
        """Return once the step is frozen. With `any_step`, a copy whose view is lost starts again at a later one."""
        with self.turn(), contextlib.ExitStack() as stack:
            self.backlog.collect()
            copy = stack.enter_context(opening)
            reader, view = self._freeze(copy)
            # Old shards can stay at this step only by making writers wait.
            held = [] if view else [self._read(copy, reader, view)]
            opened = stack.pop_all()

            def rest() -> R:
                with opened:
                    return copy.finish(held[0] if held else self._read(copy, reader, view, retry=any_step))

            return self.backlog.add_write(rest)

    def _freeze(self, copy: Copy[T, R]) -> tuple[Reader, View | None]:
        reader = Reader(self._session.shards)
        try:
            return reader, self._write(lambda _: freeze(self._session, reader, copy.wanted))
        except BaseException:
            close_reader(self._transport, reader)
            raise

    def _read(self, copy: Copy[T, R], reader: Reader, view: View | None, *, retry: bool = True) -> T:
        for tries_left in reversed(range(FROZEN_TRIES)):
            try:
                if view is None:
                    break
                return self._transport.run(functools.partial(copy.read, view))
            except ViewLost as error:
                if not retry:
                    raise
                logger.warning("%s; starting again%s", error, "" if tries_left else ", while writers wait")
            finally:
                close_reader(self._transport, reader)
            if tries_left:
                reader, view = self._freeze(copy)
        return self._write(lambda lend: read_held(self._session, copy, lend))

    def finish_at_exit(self) -> None:
        try:
            if self._transport.usable:
                self.backlog.finish(None)
        except KeyboardInterrupt:
            self.backlog.close()  # Otherwise `atexit` would wait again.
            raise


_of_all_clients: weakref.WeakSet[Copies] = weakref.WeakSet()


def _finish_all() -> None:
    for copies in list(_of_all_clients):
        copies.finish_at_exit()


# By the time of `atexit`, executors refuse work, and a save and the drivers of stores need them. A child that
# `multiprocessing` has forked never gets to `atexit` at all. These hooks run earlier, the newest first.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
