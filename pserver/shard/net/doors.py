"""The sockets that a shard listens on beside gRPC, and the tickets that let a client through them."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import split_address
from pserver_proto.errors import PServerError
from pserver_proto.wire.socket_frames import TICKET_BYTES, tune

from .connections import Connection
from .stats import Stats

logger = logging.getLogger("pserver.shard")

KNOCK_SECONDS = 2.0
MAX_STRANGERS = 256
"""Connections that have yet to show a ticket. One more turns away the oldest."""
_BACKLOG = 4096
_ACCEPT_RETRY_SECONDS = 0.1


@dataclass
class _Ticket:
    """What one gRPC stream has been offered."""

    stream: Connection
    knock: bytes
    answer: bytes
    guest: asyncio.Task[Any] | None = None
    """The task that serves the socket, once the ticket has been used."""


class Doors:
    """A Unix socket, and the direct port if there is one.

    A stream has at most one ticket or socket, which ends with it. So gRPC's checks of tokens, its limit on streams
    and its pings for a frozen client all hold for the sockets too.
    """

    def __init__(
        self, serve: Callable[[socket.socket, Connection], Coroutine[Any, Any, None]], stats: Stats
    ) -> None:
        self._serve = serve
        self._stats = stats
        self._local_name = ""
        self._port = 0
        self._listeners: list[asyncio.Task[None]] = []
        self._by_stream: dict[Connection, _Ticket] = {}
        self._unused: dict[bytes, _Ticket] = {}
        self._strangers: dict[asyncio.Task[None], None] = {}
        """Oldest first."""

    def open(self, listen: str, direct_port: int | None) -> None:
        name = f"pserver-{secrets.token_hex(16)}"
        try:
            self._listen(socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=_BACKLOG))
            self._local_name = name
        except OSError as error:
            logger.warning("clients on this host will be slower, for lack of a Unix socket: %s", error)
        if direct_port is not None:
            listener = _tcp_listener(split_address(listen, "--listen")[0].strip("[]"), direct_port)
            self._port = listener.getsockname()[1]
            self._listen(listener)
            logger.info("the direct port is %d", self._port)

    def close(self) -> None:
        for task in (*self._listeners, *self._strangers):
            task.cancel()

    def offer(self, stream: Connection, reply: pb.Reply) -> None:
        if not (self._port or (self._local_name and stream.has_shared_memory)):
            return
        self.forget(stream)
        ticket = _Ticket(stream, secrets.token_bytes(TICKET_BYTES), secrets.token_bytes(TICKET_BYTES))
        self._by_stream[stream] = self._unused[ticket.knock] = ticket
        reply.ticket.CopyFrom(
            pb.Ticket(knock=ticket.knock, answer=ticket.answer, local_name=self._local_name, port=self._port)
        )

    def forget(self, stream: Connection) -> None:
        """Void a stream's ticket, and end its socket."""
        if ticket := self._by_stream.pop(stream, None):
            self._unused.pop(ticket.knock, None)
            if ticket.guest:
                ticket.guest.cancel()

    def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(_closing(listener, self._accept(listener)))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # As when the process is out of descriptors.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._strangers) >= MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.cancel()
                self._stats.refusals["unauthenticated"] += 1
            self._strangers[_closing(accepted, self._let_in(accepted))] = None
            await asyncio.sleep(0)  # A flood must leave time for those who have a ticket.

    async def _let_in(self, accepted: socket.socket) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            ticket = self._unused.pop(await _knock(accepted))
            ticket.guest = task
            tune(accepted)
            accepted.send(ticket.answer)
        except (KeyError, OSError):
            self._stats.refusals["unauthenticated"] += 1
            return
        finally:
            self._strangers.pop(task, None)
        await self._serve(accepted, ticket.stream)


async def _knock(accepted: socket.socket) -> bytes:
    """All that is ever read from a stranger."""
    knock, loop = b"", asyncio.get_running_loop()
    async with asyncio.timeout(KNOCK_SECONDS):
        while len(knock) < TICKET_BYTES and (
            more := await loop.sock_recv(accepted, TICKET_BYTES - len(knock))
        ):
            knock += more
    return knock


def _closing(owned: socket.socket, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that closes a socket at its end, even if it is cancelled before it starts."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: owned.close())
    return task


def _tcp_listener(host: str, port: int) -> socket.socket:
    try:
        # gRPC takes either wildcard for every address of both families.
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(places, key=lambda place: place[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise PServerError(f"cannot listen on --direct-port {port}: {error.strerror}") from None
