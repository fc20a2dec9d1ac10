"""The work that a client does while its caller goes on: prefetches, and pushes and saves that are not waited for."""

import atexit
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from pserver_proto.errors import OutcomeUnknown, ShardUnavailable

from .background import fulfil, running

T = TypeVar("T")
logger = logging.getLogger("pserver")

LAST_WAIT_SECONDS = 60.0


class _Outcome(Future[T]):
    """A future that knows whether anybody has asked for its outcome."""

    is_collected = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_collected = True
        return error


class Backlog:
    """One thread, which runs what it is given in order. At exit, each write gets `last_wait` seconds to end."""

    def __init__(self, noun: str = "push", last_wait: float | None = LAST_WAIT_SECONDS) -> None:
        self._subject = f"{noun} with wait=False"
        self._last_wait = last_wait
        self._jobs = queue.SimpleQueue[tuple[Callable[[], object], Future[Any]] | None]()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_closed = False
        self.writes: list[tuple[_Outcome[Any], Future[None]]] = []
        """Those that no later call has waited for. The second future ends once the first's callbacks have run."""

    def add(self, job: Callable[[], None]) -> Future[None]:
        done = running(Future[None]())
        self._add(job, done, [])
        return done

    def add_write(self, write: Callable[[], T]) -> Future[T]:
        outcome, done = running(_Outcome[T]()), running(Future[None]())
        self._add(lambda: fulfil(outcome, write), done, [(outcome, done)])
        return outcome

    def _add(
        self, job: Callable[[], None], done: Future[None], writes: list[tuple[_Outcome[Any], Future[None]]]
    ) -> None:
        with self._lock:
            if self._is_closed:
                fulfil(done, job)  # No thread would get to it, and on a closed transport it fails at once.
                return
            if self._thread is None:
                atexit.register(self.finish, self._last_wait)
                self._thread = threading.Thread(target=self._work, name="pserver-backlog", daemon=True)
                self._thread.start()
            # No call comes between these two lines, so no Ctrl-C can start a write that nothing waits for.
            self.writes = [*self.writes, *writes]
            self._jobs.put((job, done))

    def _work(self) -> None:
        while job := self._jobs.get():
            fulfil(job[1], job[0])
            del job  # It may hold a caller's arrays.

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def would_wait(self) -> bool:
        return bool(writes := self.writes) and not (self.is_this_thread or writes[-1][1].done())

    def wait(self) -> None:
        """Return once the writes so far have ended, well or not."""
        if (writes := self.writes) and not self.is_this_thread:
            writes[-1][1].exception()

    def collect(self, *, before_write: bool = False, closing: bool = False) -> None:
        """Wait for the writes so far, and raise the first error that nobody has asked for."""
        earlier = f"all that is about an earlier {self._subject}"
        note = f"({earlier})" if closing else f"({earlier}; the present call has done nothing)"
        for entry in () if self.is_this_thread else self.writes:
            outcome, done = entry
            done.exception()  # It has one only if a callback has raised SystemExit or the like.
            with self._lock:
                self.writes = [other for other in self.writes if other is not entry]
                error = None if outcome.is_collected else outcome.exception()
            if isinstance(error, OutcomeUnknown) and before_write:
                # That class would tell the caller that the present write counts, and must not be repeated.
                raise ShardUnavailable(f"{error} {note}") from error
            if error:
                error.add_note(note)
                raise error

    def finish(self, seconds: float | None = LAST_WAIT_SECONDS) -> None:
        """Wait for the writes where no error can be raised: at exit, or while another error is on its way."""
        if (
            self._thread and self._thread.is_alive() and not self.is_this_thread
        ):  # A forked child has no such thread.
            for outcome, done in self.writes:
                if not wait([done], seconds).done:
                    logger.error("the client is ending in the middle of a %s", self._subject)
                elif not outcome.is_collected and (error := outcome.exception()):
                    logger.error("the last %s has failed: %s", self._subject, error)

    def close(self) -> None:
        """End the thread once it has been through its jobs."""
        with self._lock:
            atexit.unregister(self.finish)
            self._is_closed = True
            self._jobs.put(None)
