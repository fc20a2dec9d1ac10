"""What streams and sockets hold on a shard: payloads on their way in or out, and shared memory. Both are bounded."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.limits import size_text
from pserver_proto.wire.framing import CHUNK_BYTES
from pserver_proto.wire.in_place import outgoing
from pserver_proto.wire.payload import Payload
from pserver_proto.wire.shared_memory import HALF_BYTES, SharedMemory, create_shared_memory

from .access import Role
from .stats import Stats

STALL_SECONDS = 20.0
"""Well within a client's default timeout, so that a transfer that a stalled one holds up still goes through."""
_LEAST_BYTES = 64 << 10
_SLOW_SHARE = 8
"""In STALL_SECONDS a transfer must move _LEAST_BYTES, and this fraction of what it holds if others wait for that.

Over gRPC only whole messages count, so the floor for a transfer in chunks is one chunk of CHUNK_BYTES.
"""
_SHARED_FRACTION = 4
"""No more shared memory is offered once the pages in use come to this fraction of the limit on pending bytes."""


class Overloaded(Exception):
    """The operation would fit, were it not for others. The client is to send it again."""


class Connection:
    """One client's stream or socket, with its shared memory and the bytes that it has under way."""

    def __init__(self, owner: "Connections", role: Role, beside: "Connection | None") -> None:
        """A socket is `beside` the stream that got its ticket, and has that one's role and shared memory."""
        self._owner = owner
        self._stream = beside or self
        self.is_socket = beside is not None
        self.role: Role = beside.role if beside else role
        self.task = asyncio.current_task()
        self._shared: SharedMemory | None = None
        self._descriptor = -1
        self._accounted = 0
        self._used = [0, 0]
        self.greeted = self.large_messages = False
        self.carries_records = False
        """Whether the reply is a standby's batch. Writes stay pending until it has gone, so no limit may stop it."""
        self._waiting_since: float | None = None
        """When the transfer began to wait for its client, or last showed that it moves fast enough."""
        self._moved = 0
        """The bytes that have moved since then."""

    def account(self, size: int, *, moved: int | None = None) -> None:
        """Record that `size` bytes are under way. In a transfer that waits for its client, `moved` more have moved."""
        self._owner.stats.pending_bytes += size - self._accounted
        self._accounted = size
        if moved is None:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = time.monotonic()
            self._moved = 0
        else:
            self._moved += moved

    def receiving(self, size: int, moved: int) -> None:
        """Record that `size` bytes of a request have arrived, and that more are to come."""
        self.account(size, moved=moved)
        if size > _LEAST_BYTES:
            self._owner.check_pending()

    def admit(self, size: int) -> None:
        self._owner.admit(size)

    def has_stalled(self, now: float, last_overload: float) -> bool:
        """Whether a transfer has all but stopped, or is too slow for its size while others are turned away."""
        if self._waiting_since is None or now - self._waiting_since < STALL_SECONDS:
            return False
        in_the_way = last_overload > self._waiting_since
        if self._moved < max(_LEAST_BYTES, self._accounted // _SLOW_SHARE if in_the_way else 0):
            return True
        self._waiting_since = now
        self._moved = 0
        return False

    @property
    def has_shared_memory(self) -> bool:
        return self._shared is not None

    def offer_shared_memory(self, reply: pb.Reply) -> None:
        if (
            self._shared is None
            and self._owner.shared_bytes < self._owner.limit // _SHARED_FRACTION
            and (made := create_shared_memory())
        ):
            self._shared, offer = made
            self._descriptor = offer.descriptor
            reply.lane.CopyFrom(offer)

    def take_from_shared_memory(self, size: int) -> Payload:
        """A private copy: what the shard has checked must not change under it."""
        if (shared := self._stream._shared) is None or size > HALF_BYTES:
            raise BadValue(
                f"a payload of {size} bytes is said to be in shared memory, but this stream has none so large"
            )
        self._owner.admit(size)
        self._stream._note(0, size)
        payload = aligned_bytes(size)
        payload[:] = shared.requests[:size]
        return payload

    def allocate(self, size: int) -> Payload:
        """For a reply, which takes the request's place in the count of pending bytes."""
        if not self.carries_records:
            self._owner.admit(size, self._accounted)
        is_one_message = not self.is_socket and (self.large_messages or size <= CHUNK_BYTES)
        return outgoing(size) if is_one_message else aligned_bytes(size)

    def allocate_shared(self, size: int) -> Payload:
        if (shared := self._stream._shared) is None or size > HALF_BYTES:
            return self.allocate(size)
        self._stream._note(1, size)
        return shared.replies[:size]

    def is_shared(self, payload: Payload) -> bool:
        shared = self._stream._shared
        return shared is not None and payload.base is shared.replies

    def _note(self, half: int, size: int) -> None:
        if size > self._used[half]:
            self._owner.shared_bytes += size - self._used[half]
            self._used[half] = size

    def close(self) -> None:
        self.account(0)
        self._owner.shared_bytes -= sum(self._used)
        self._shared = None
        if self._descriptor >= 0:
            os.close(self._descriptor)


class Connections:
    """All open streams and sockets, and the limit on the bytes that they may have under way together."""

    def __init__(self, limit: int, stats: Stats) -> None:
        self.limit, self.stats = limit, stats
        self.shared_bytes = 0
        self._last_overload = -math.inf
        self._open: set[Connection] = set()

    @contextlib.contextmanager
    def open(self, role: Role = Role.NONE, *, beside: Connection | None = None) -> Iterator[Connection]:
        connection = Connection(self, role, beside)
        self._open.add(connection)
        self.stats.streams += not beside
        self.stats.sockets += bool(beside)
        try:
            yield connection
        finally:
            self.stats.streams -= not beside
            self.stats.sockets -= bool(beside)
            self._open.discard(connection)
            connection.close()

    def admit(self, size: int, replaces: int = 0) -> None:
        """Only bytes that have arrived count against others, so announcing a large payload blocks nobody."""
        if size > self.limit:
            raise OutOfSpace(f"an operation of {size_text(size)} is over the limit, {size_text(self.limit)}")
        if size > CHUNK_BYTES:
            self.check_pending(size - replaces)

    def check_pending(self, more: int = 0) -> None:
        if self.stats.pending_bytes + more > self.limit:
            self._last_overload = time.monotonic()
            raise Overloaded(f"the shard has {size_text(self.stats.pending_bytes)} of transfers under way")

    async def drop_stalled(self) -> None:
        """End connections whose client has stopped or crawls in the middle of a transfer, until cancelled."""
        while True:
            await asyncio.sleep(STALL_SECONDS / 8)
            now = time.monotonic()
            for connection in self._open:
                if connection.task and connection.has_stalled(now, self._last_overload):
                    connection.task.cancel()
