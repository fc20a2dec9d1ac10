"""What the follower's two clusters have in common."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pserver_proto.errors import AccessDenied, ClusterMismatch, PServerError

from ..protocol.shards import Lend, Op, Shards, on_newest
from ..transport.credentials import Credentials
from ..transport.driver import Transport
from ..transport.offers import Wishes

T = TypeVar("T")


class CannotFollow(PServerError):
    """Trying again would not help, so the follower ends."""


@dataclass
class Cluster:
    """Some shards, and the way to them. After a move, everything but `open` raises Moved."""

    shards: Shards
    transport: Transport
    flag: str
    """The option that lists them."""
    token_advice: str

    def run(self, start: Callable[[Lend], Op[T]]) -> T:
        try:
            return self.transport.run(start)
        except AccessDenied as error:
            raise CannotFollow(f"{self.flag}: {error} ({self.token_advice})") from None

    def do(self, operation: Op[T]) -> T:
        return self.run(lambda _: operation)

    def open(self) -> None:
        """Learn where and who the shards are now. This changes none of their tables."""
        try:
            self.do(on_newest(self.shards, lambda shards: shards.open(bind=False)))
            self.shards = self.shards.newest
        except ClusterMismatch as error:
            raise CannotFollow(f"{self.flag}: {error}") from None


def dial(
    addresses: Sequence[str], credentials: Credentials, timeout: float, busy_timeout: float
) -> tuple[Shards, Transport]:
    """Nothing is sent yet, so the shards need not be up."""
    shards = Shards(addresses, time.monotonic, timeout, busy_timeout)
    return shards, Transport(shards.addresses, timeout, credentials, Wishes(True, True))
