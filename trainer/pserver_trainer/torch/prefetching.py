"""Pulls that start before the forward pass that needs them."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

from pserver_kernels.arrays import HostArray

from ..background import in_background
from .lookups import Batch

_CALLS = 2
"""A prefetch serves one of this many forward passes: the current batch's comes between it and its own."""


class _Started(NamedTuple):
    """A prefetch under way, with the step and the forward pass at which it began."""

    batch: Batch
    rows: Future[list[HostArray]]
    step: int
    call: int


class Prefetcher:
    """The prefetches of one module that no forward pass has used yet."""

    def __init__(self) -> None:
        self._started: list[_Started] = []
        self._calls = 0
        self._lock = threading.Lock()

    def start(self, batch: Batch) -> None:
        session = batch.connection.session
        batch.connection.transport.check_usable()
        if session.mode == "sync":
            raise ValueError(
                "prefetch reads rows before the current step has changed them, but the client's mode is "
                "'sync'; connect with mode='async', or do not prefetch"
            )
        step = session.step
        rows = in_background(batch.fetch, "pserver-prefetch")
        with self._lock:
            self._started = [*self._started, _Started(batch, rows, step, self._calls)][-_CALLS:]

    def rows(self, batch: Batch) -> list[HostArray]:
        """Prefetched rows that lack at most one of this client's steps, or else fresh ones."""
        if not self._started:
            return batch.fetch()
        session = batch.connection.session
        batch.connection.transport.check_usable()  # A forked child would wait for a thread that it does not have.
        with self._lock:
            fresh = [each for each in self._started if 0 <= session.step - each.step <= 1]
            found = next((each for each in fresh if each.batch.reads_as(batch)), None)
            self._calls += 1
            self._started = [each for each in fresh if each is not found and self._calls - each.call < _CALLS]
        return found.rows.result() if found else batch.fetch()
