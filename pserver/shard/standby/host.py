"""What a copy needs from the process that it runs in. The server is one such host, and the simulator another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeVar

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Payload

T = TypeVar("T")
Line: TypeAlias = Literal["greetings", "records", "promotion"]
"""A copy has several connections to the other, so that a large transfer does not look like silence."""


@dataclass(frozen=True)
class Settings:
    """What the operator has said about a copy."""

    address: str
    """Where the other copy can reach this one."""
    standby_of: str = ""
    arbiter: str = ""
    """The name of the arbiter's key, or nothing if there is no arbiter."""
    failover_after: float = 3.0
    """The seconds of silence after which the other copy counts as lost."""

    @property
    def longest_wait(self) -> float:
        """How long the other copy may take over a large piece of work, while it shows that it is alive."""
        return 10 * self.failover_after


class Signal(Protocol):
    """Wakes the tasks that are waiting. It does not remember having done so."""

    def notify(self) -> None: ...

    async def wait(self) -> None: ...


class Host(Protocol):
    """A clock, a network, an arbiter and a disk, and turns at the core."""

    def now(self) -> float: ...

    def new_id(self) -> int: ...

    def new_signal(self) -> Signal: ...

    async def sleep(self, seconds: float) -> None: ...

    async def alone(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """Do `work` while nothing else uses the core. Other tasks go on meanwhile if it is `slow`."""

    def is_slow(self, record: pb.Request, payload: Payload) -> bool: ...

    async def ask(
        self, line: Line, address: str, request: pb.Request, patience: float
    ) -> tuple[pb.Reply, Payload]:
        """Make one try. Raises ShardUnavailable if the connection fails, or stays silent for `patience` seconds."""

    async def read_arbiter(self) -> tuple[str, str]:
        """See `Arbiter.read`."""

    async def swap_arbiter(self, version: str, text: str) -> bool:
        """See `Arbiter.swap`."""

    async def sync(self) -> None:
        """Under --fsync, sync the records that have been logged so far."""

    async def flush(self) -> None:
        """Sync them even without --fsync."""

    async def discard_data(self, primary: str) -> None:
        """Empty the data directory and stop logging, to take a copy of the shard at that address."""

    async def keep_data(self) -> None:
        """Log again, and start to store the core's present state."""

    @property
    def is_durable(self) -> bool:
        """Whether that state has been stored, or there is no data directory."""

    async def report(self, standing: pb.Standing) -> None:
        """Show the operator how this copy stands. It may be the same as the last time."""
