"""Runs the protocol's operations, by handing their messages to a link for each shard."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from pserver_proto.errors import PServerError
from pserver_proto.wire.allocator import keep_freed_memory

from ..protocol.shards import Answers, Lend, Messages, Op
from .credentials import Credentials
from .link import Link
from .offers import Wishes

T = TypeVar("T")

_TICK_SECONDS = 0.05
_LONGEST_TICK = 1.0
"""Time in which this process did not run itself, as under SIGSTOP, is not held against a shard."""


class Transport:
    """The driver of the protocol's operations. Each one that is running has its own link to each shard."""

    def __init__(
        self,
        names: Sequence[str],
        addresses: Sequence[str],
        timeout: float,
        credentials: Credentials,
        wishes: Wishes,
    ) -> None:
        keep_freed_memory()
        self._shards = list(zip(names, addresses, strict=True))
        self._timeout = timeout
        self._pid = os.getpid()
        self._credentials, self._wishes = credentials, wishes
        self._links: list[Link] = []
        self._idle: list[list[Link]] = []
        self._last_used: list[Link] = []
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="pserver-watchdog", daemon=True)
        self._watchdog.start()
        # This also keeps the channels from being collected in a forked child, where that would hang.
        atexit.register(self.close)

    @property
    def usable(self) -> bool:
        return os.getpid() == self._pid and not self._closed.is_set()

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise PServerError(
                "this client belongs to the process that this one was forked from; "
                "connect again here, with mode='read' unless it is a trainer of its own"
            )
        if self._closed.is_set():
            raise PServerError("the client has been closed")

    def run(self, start: Callable[[Lend], Op[T]], timeout: float | None = None) -> T:
        """Drive an operation to its end. Payloads that it is given are its own only until then."""
        self.check_usable()
        try:
            links = self._idle.pop()
        except IndexError:
            links = [Link(*shard, self._credentials, self._wishes) for shard in self._shards]
            self._links += links
        try:
            operation = start(lambda shard, size: links[shard].allocate(size))
            return self._drive(operation, links, timeout or self._timeout)
        finally:
            self._idle.append(links)
            self._last_used = links
            if self._closed.is_set():
                self._close_idle()

    def paths(self) -> list[str]:
        """The path to each shard, as the last operation left it."""
        return [link.path for link in self._last_used]

    def _drive(self, operation: Op[T], links: list[Link], timeout: float) -> T:
        try:
            messages = next(operation)
            while True:
                try:
                    answers = self._exchange(links, messages, timeout)
                except PServerError as error:
                    messages = operation.throw(error)
                else:
                    messages = operation.send(answers)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            operation.close()

    def _exchange(self, links: list[Link], messages: Messages, timeout: float) -> Answers:
        try:
            waiting, answers = [], {}
            for shard, message in messages.items():
                if message.awaited:
                    links[shard].start(message, timeout)
                    waiting.append(shard)
                else:
                    links[shard].post(message.request)
            # Shards take turns a chunk at a time, and no answer is awaited while there is more to send.
            while waiting:
                for shard in [shard for shard in waiting if links[shard].is_sending] or tuple(waiting):
                    if answer := links[shard].advance():
                        answers[shard] = answer
                        waiting.remove(shard)
            return answers
        except BaseException:
            for shard, message in messages.items():
                message.in_doubt = True
                links[shard].abandon()
            raise

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            for link in self._links:
                link.tick(min(now - last, _LONGEST_TICK))
            last = now

    def close(self) -> None:
        if not self.usable:
            return
        self._closed.set()
        atexit.unregister(self.close)
        for link in self._links:
            link.cancel()
        self._close_idle()
        self._watchdog.join()

    def _close_idle(self) -> None:
        """Links that are in use are closed by their own threads, as their operations end."""
        with contextlib.suppress(IndexError):
            while True:
                for link in self._idle.pop():
                    link.close()
