"""Runs the protocol's operations, by handing their messages to a link for each shard."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from pserver_kernels.arrays import aligned_bytes
from pserver_proto.errors import PServerError
from pserver_proto.wire.allocator import keep_freed_memory
from pserver_proto.wire.payload import Payload

from ..protocol.shards import Answers, Lend, Messages, Op, says_moved, shard_name
from .credentials import Credentials
from .link import Link
from .offers import Wishes

T = TypeVar("T")

_TICK_SECONDS = 0.05
_LONGEST_TICK = 1.0
"""Time in which this process did not run itself, as under SIGSTOP, is not held against a shard."""


class _Lines:
    """The links of one operation at a time. It has those of several routes only while it talks to several clusters."""

    def __init__(self, route: Sequence[str], links: list[Link]) -> None:
        self.route, self.links = route, links
        """Those of the last exchange."""
        self.others: dict[tuple[str, ...], list[Link]] = {}

    def lend(self, shard: int, size: int) -> Payload:
        """Any link can send a buffer that another has lent, as it must just after a move."""
        try:
            return self.links[shard].allocate(size)
        except IndexError:
            return aligned_bytes(size)


class Transport:
    """The driver of the protocol's operations. Each one that is running has its own link to each shard."""

    def __init__(
        self,
        addresses: Sequence[str],
        timeout: float,
        credentials: Credentials,
        wishes: Wishes,
    ) -> None:
        keep_freed_memory()
        self._route = addresses
        self._timeout = timeout
        self._pid = os.getpid()
        self._credentials, self._wishes = credentials, wishes
        self._links: list[Link] = []
        self._idle: list[_Lines] = []
        self._last_used: list[Link] = []
        self._listing = threading.RLock()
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
            lines = self._idle.pop()
        except IndexError:
            lines = _Lines(self._route, self._new_links(self._route))
        try:
            return self._drive(start(lines.lend), lines, timeout or self._timeout)
        finally:
            while lines.others:
                self._drop_links(lines.others.popitem()[1])
            self._idle.append(lines)
            self._last_used = lines.links
            if self._closed.is_set():
                self._close_idle()

    def _new_links(self, route: Sequence[str]) -> list[Link]:
        links = [
            Link(shard_name(shard, address), address, self._credentials, self._wishes)
            for shard, address in enumerate(route)
        ]
        with self._listing:
            self._links = self._links + links
        return links

    def _drop_links(self, links: list[Link]) -> None:
        with self._listing:
            self._links = [link for link in self._links if link not in links]
        for link in links:
            link.close()

    def _switch(self, lines: _Lines, route: Sequence[str]) -> None:
        links = lines.links
        if tuple(route) != tuple(lines.route):
            lines.others[tuple(lines.route)] = links
            links = lines.others.pop(tuple(route), []) or self._new_links(route)
            self.check_usable()  # Otherwise a `close` in another thread might have missed the new links.
        lines.route, lines.links = route, links

    def paths(self) -> list[str]:
        """The path to each shard, as the last operation left it."""
        return [link.path for link in self._last_used]

    def _drive(self, operation: Op[T], lines: _Lines, timeout: float) -> T:
        try:
            messages = next(operation)
            while True:
                try:
                    answers = self._exchange(lines, messages, timeout)
                except PServerError as error:
                    messages = operation.throw(error)
                else:
                    messages = operation.send(answers)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            operation.close()

    def _exchange(self, lines: _Lines, messages: Messages, timeout: float) -> Answers:
        for message in messages.values():
            if message.route is not lines.route and message.route:
                self._switch(lines, message.route)
            break
        links = lines.links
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
                        if waiting and says_moved(answer.reply):
                            # The other old shards may have been stopped for good.
                            for other in waiting:
                                links[other].abandon()
                            return answers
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
                for link in self._idle.pop().links:
                    link.close()
