"""Pulls that start before the forward pass that needs them."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pserver_kernels.arrays import HostArray

from ..background import in_background
from .lookups import Lookup, fetch
from .selections import same

_CALLS = 2
"""A prefetch serves one of this many forward passes: the current batch's comes between it and its own."""


class _Started(NamedTuple):
    lookups: Sequence[Lookup]
    rows: Future[list[HostArray]]
    step: int
    call: int

    def serves(self, lookups: Sequence[Lookup]) -> bool:
        return len(lookups) == len(self.lookups) and all(
            a.table is b.table and same(a.selection, b.selection)
            for a, b in zip(lookups, self.lookups, strict=True)
        )


class Prefetcher:
    def __init__(self) -> None:
        self._started: list[_Started] = []
        self._calls = 0
        self._lock = threading.Lock()

    def start(self, lookups: Sequence[Lookup]) -> None:
        if not lookups:
            return
        client = lookups[0].table._client
        client._transport.check_usable()
        if client.mode == "sync":
            raise ValueError(
                "prefetch reads rows before the current step has changed them, but the client's mode is "
                "'sync'; connect with mode='async', or do not prefetch"
            )
        step = client.step
        rows = in_background(lambda: fetch(lookups), "pserver-prefetch")
        with self._lock:
            self._started = [*self._started, _Started(lookups, rows, step, self._calls)][-_CALLS:]

    def rows(self, lookups: Sequence[Lookup]) -> list[HostArray]:
        """Prefetched rows that lack at most one of this client's steps, or else fresh ones."""
        if not self._started or not lookups:
            return fetch(lookups)
        client = lookups[0].table._client
        client._transport.check_usable()  # A forked child would wait for a thread that it does not have.
        with self._lock:
            fresh = [each for each in self._started if 0 <= client.step - each.step <= 1]
            found = next((each for each in fresh if each.serves(lookups)), None)
            self._calls += 1
            self._started = [each for each in fresh if each is not found and self._calls - each.call < _CALLS]
        return found.rows.result() if found else fetch(lookups)
