"""A client's plain socket, served on the shard's event loop."""

import asyncio
import os
import socket
import time
from typing import Self

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Payload
from pserver_proto.wire.socket_frames import POLL_SECONDS, Receiver, drop_sent, pieces

from .connections import Connection


class Poller:
    """Keeps the event loop awake while a request is likely, since waking a core takes longer than a small request."""

    def __init__(self) -> None:
        self._until = 0.0
        self._is_running = False

    def expect(self, now: float) -> None:
        self._until = now + POLL_SECONDS
        if not self._is_running:
            self._is_running = True
            loop = asyncio.get_running_loop()
            loop.call_soon(self._turn, loop)

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """With this waiting to run, the loop looks at its sockets without sleeping."""
        self._is_running = time.monotonic() < self._until
        if self._is_running:
            os.sched_yield()
            loop.call_soon(self._turn, loop)


class SocketPath:
    """A socket that does not block, as the service's `Path`."""

    def __init__(self, accepted: socket.socket, connection: Connection, poller: Poller) -> None:
        self._socket = accepted
        self._descriptor = accepted.fileno()
        self._connection = connection
        self._poller = poller
        self._loop = asyncio.get_running_loop()
        self._receiver = Receiver(pb.Request, connection.admit)
        self._readable: asyncio.Future[None] | None = None
        self._is_watched = False
        self._came_soon = False
        """Whether the last request came within POLL_SECONDS of the reply before it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._descriptor)

    async def receive(self) -> tuple[pb.Request, Payload] | None:
        receiver = self._receiver
        operation = receiver.feed(0) if receiver.pending else None
        while operation is None:
            started = time.monotonic()
            if self._came_soon:
                self._poller.expect(started)
            await self._watch()
            self._came_soon = time.monotonic() - started < POLL_SECONDS
            while operation is None:
                try:
                    count = self._socket.recv_into(receiver.space())
                except BlockingIOError:
                    break
                if not count:
                    return None
                was_in_payload = receiver.in_payload
                if (operation := receiver.feed(count)) is None:
                    self._connection.receiving(receiver.pending, count)
                    if was_in_payload:
                        break  # Other clients get a turn between the pieces of a large payload.
        if self._came_soon and operation[0].HasField("follow"):
            self._came_soon = False  # A standby always answers soon, so polling for it would never end.
        return operation

    def _watch(self) -> asyncio.Future[None]:
        """The socket stays registered from one request to the next, which saves two system calls for each."""
        if not self._is_watched:
            self._loop.add_reader(self._descriptor, self._on_readable)
            self._is_watched = True
        self._readable = self._loop.create_future()
        return self._readable

    def _on_readable(self) -> None:
        if self._readable is None or self._readable.done():
            # Nobody is reading, so the loop would call this without end.
            self._loop.remove_reader(self._descriptor)
            self._is_watched = False
        else:
            self._readable.set_result(None)

    async def send(self, reply: pb.Reply, payload: Payload) -> None:
        unsent = pieces(reply, payload)
        while True:
            try:
                count = self._socket.sendmsg(unsent, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                count = 0
            drop_sent(unsent, count)
            if not unsent:
                return
            self._connection.account(len(payload), moved=count)
            await self._writable()

    async def _writable(self) -> None:
        ready = asyncio.Event()
        self._loop.add_writer(self._descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_writer(self._descriptor)
