"""What the follower's two clusters have in common."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pserver_proto.errors import AccessDenied, ClusterMismatch, PServerError

from ..protocol.shards import Lend, Op, Shards
from ..transport.credentials import Credentials
from ..transport.driver import Transport
from ..transport.offers import Wishes

T = TypeVar("T")


class CannotFollow(PServerError):
    """Trying again would not help, so the follower ends."""


class Cluster(NamedTuple):
    """Some shards, and the way to them."""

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
        """Learn who the shards are now. This changes none of their tables."""
        try:
            self.do(self.shards.open(bind=False))
        except ClusterMismatch as error:
            raise CannotFollow(f"{self.flag}: {error}") from None


def dial(
    addresses: Sequence[str], credentials: Credentials, timeout: float, busy_timeout: float
) -> tuple[Shards, Transport]:
    """Nothing is sent yet, so the shards need not be up."""
    shards = Shards(addresses, time.monotonic, timeout, busy_timeout)
    names = [shards.name(shard) for shard in range(shards.count)]
    return shards, Transport(names, addresses, timeout, credentials, Wishes(True, True))
