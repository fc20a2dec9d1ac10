"""Taking up a shard's offer of a faster path than gRPC, and trying again later if it is out of reach."""

import logging
import socket
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import split_address
from pserver_proto.wire.socket_frames import tune

from ..background import in_background

logger = logging.getLogger("pserver")

REACH_SECONDS = 1.0
FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 1.0, 60.0


@dataclass
class Wishes:
    """Which paths a client would take. All its links share this."""

    shared_memory: bool = True
    direct: bool = True
    has_warned: bool = False
    tries_again: bool = True
    chosen: dict[str, str] = field(default_factory=dict)
    """For each shard that has two copies, the one to try next."""


class Offers:
    """One link's tries at a socket. They run on a thread, so that a port behind a firewall delays only the first."""

    def __init__(self, name: str, wishes: Wishes) -> None:
        self._name = name
        self._wishes = wishes
        self.dialling: Future[socket.socket] | None = None
        self._dialled_at: float | None = None
        self._wait_until = 0.0
        self._pause = 0.0
        """How long after one try the next may come."""
        self._is_useless = False
        """Whether this stream's shard has nothing to offer to this client."""
        self._loss: str | None = None
        """Why the socket was lost, until the next answer shows whether that has left the link on gRPC."""

    def are_wanted(self) -> bool:
        if self._is_useless or self.dialling:
            return False
        return self._dialled_at is None or time.monotonic() >= self._dialled_at + self._pause

    def take(self, ticket: pb.Ticket, address: str, *, shares_memory: bool) -> None:
        """Start to connect, if the ticket is for a path that this client would take."""
        place: str | tuple[str, int]
        self._loss = None
        if shares_memory and ticket.local_name:
            place = f"\0{ticket.local_name}"
        elif ticket.port and self._wishes.direct:
            place = split_address(address, "the address")[0].strip("[]"), ticket.port
        else:
            self._is_useless = True
            return
        self._dialled_at = time.monotonic()
        self._wait_until = 0.0 if self._pause else self._dialled_at + REACH_SECONDS
        self.dialling = in_background(lambda: _dial(place, ticket), "pserver-dial")

    def collect(self) -> socket.socket | None:
        """The socket, if the try that is `dialling` has ended well."""
        dialling = self.dialling
        assert dialling is not None
        if not wait([dialling], max(0.0, self._wait_until - time.monotonic())).done:
            return None
        self.dialling = None
        if (error := dialling.exception()) is None:
            return dialling.result()
        self._back_off()
        self._warn(str(error))
        return None

    def note_pause(self) -> None:
        """For an answer over gRPC that was asked for no ticket."""
        if self._loss is not None:
            self._warn(f"its socket was lost: {self._loss}")

    def _warn(self, cause: str) -> None:
        if not self._wishes.has_warned:
            self._wishes.has_warned = True
            logger.warning("%s is reached over gRPC, which is slower, since %s", self._name, cause)

    def note_loss(self, cause: str | None) -> None:
        """A path that breaks soon after it is opened is tried less and less often. A cancelled one has no cause."""
        self._loss = cause
        if self._dialled_at is not None and time.monotonic() - self._dialled_at > LAST_PAUSE_SECONDS:
            self._pause = 0.0
        else:
            self._back_off()

    def _back_off(self) -> None:
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LAST_PAUSE_SECONDS)

    def forget(self) -> None:
        """For when the stream ends, and its ticket with it."""
        dialling, self.dialling = self.dialling, None
        self._is_useless = False
        if dialling:
            dialling.add_done_callback(_hang_up)


def _hang_up(dialled: Future[socket.socket]) -> None:
    if dialled.exception() is None:
        dialled.result().close()


def _dial(place: str | tuple[str, int], ticket: pb.Ticket) -> socket.socket:
    connected = None
    try:
        if isinstance(place, str):
            connected = socket.socket(socket.AF_UNIX)
            connected.settimeout(REACH_SECONDS)
            connected.connect(place)
        else:
            connected = socket.create_connection(place, REACH_SECONDS)
        tune(connected)
        connected.sendall(ticket.knock, socket.MSG_NOSIGNAL)
        with connected.makefile("rb") as answers:
            if answers.read(len(ticket.answer)) != ticket.answer:
                raise ConnectionError("something else answers there")
        return connected
    except OSError as error:
        if connected:
            connected.close()
        subject = "its Unix socket" if isinstance(place, str) else f"its direct port, {place[1]},"
        advice = "" if isinstance(place, str) else "; open that port, or connect with direct=False"
        raise ConnectionError(f"{subject} cannot be reached: {error.strerror or error}{advice}") from None
