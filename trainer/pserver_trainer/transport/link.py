"""One thread's line to one shard: reconnecting, sending again, and giving up when the shard stays silent."""

import math
import time

import grpc

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import AccessDenied, PServerError, ShardUnavailable
from pserver_proto.limits import size_text
from pserver_proto.wire.payload import Payload
from pserver_proto.wire.shared_memory import HALF_BYTES, SharedMemory, find_shared_memory

from ..protocol.shards import Answer, Message
from .carriers import Carrier, GrpcCarrier, SocketCarrier
from .copies import CopyChoice
from .credentials import Credentials
from .diagnosis import diagnose
from .offers import Offers, Wishes
from .streams import StreamBroken, open_stream

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.01, 0.25
_LAST_RETRY_SECONDS_OF_PAIR = 0.05
_SHARE_BETWEEN_TRIES = 0.25
"""How much of its patience a link that is down can lose between two tries, while its thread is with other links."""
_SLACK_BYTES = 64
"""Another try's first message may be this much longer, by what it asks of a new stream, without having got further."""
_FINAL = {
    grpc.StatusCode.UNIMPLEMENTED: PServerError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: PServerError,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
}


def _cause(error: StreamBroken) -> str:
    """What has gone wrong, without gRPC's account of its attempts to connect."""
    return str(error).rpartition("Failed to connect to remote host: ")[2]


class Link:
    """A path to one shard, with the message that is on its way.

    It starts as a gRPC stream, and moves to a socket if the shard offers one. Whatever breaks, it starts over with a
    new stream. A transfer of any length may go on while bytes keep moving. `tick` and `cancel` are for other threads.
    """

    def __init__(self, name: str, address: str, credentials: Credentials, wishes: Wishes) -> None:
        self._name = name
        self._copies = CopyChoice(address, wishes)
        self._has_tried_other_copy = False
        self._credentials = credentials
        self._wishes = wishes
        self._offers = Offers(name, wishes)
        self._carrier: Carrier | None = None
        self._shared: SharedMemory | None = None
        self._last_path = "grpc"
        self._message: Message | None = None
        self._patience = self._silence = self._pause = 0.0
        self._most_moved = 0
        self._waiting = self._cancelled = False
        self._last_error = ""
        self._next_try = 0.0
        self._countable = 0.0
        """How much more time may count as silence although nobody is waiting for this link."""
        self._limit = math.inf
        self._unwanted = 0
        """How many answers to posted requests come before the one that is awaited."""
        self.is_sending = False

    @property
    def path(self) -> str:
        """The one in use, or else the last."""
        if self._carrier is None:
            return self._last_path
        if self._shared:
            return "shared-memory"
        return "direct" if isinstance(self._carrier, SocketCarrier) else "grpc"

    def allocate(self, size: int) -> Payload:
        """A buffer for the next message, which will need no copying."""
        if size > self._limit:
            raise BadValue(
                f"{self._name} would be sent {size_text(size)}, over its limit of {size_text(self._limit)}; "
                "send fewer rows at once, or raise --max-pending"
            )
        if self._shared and size <= HALF_BYTES:
            return self._shared.requests[:size]
        return self._carrier.allocate(size) if self._carrier else aligned_bytes(size)

    def start(self, message: Message, patience: float) -> None:
        self._patience = patience
        self._silence = 0.0
        self._countable = 0.0
        self._most_moved = 0
        self._pause = _FIRST_RETRY_SECONDS
        self._last_error = ""
        self._has_tried_other_copy = False
        self._copies.errors.clear()
        self._begin(message)

    def post(self, request: pb.Request) -> None:
        """Send a request with no payload, if a path is open, and pass over its answer later."""
        if self._carrier and not self._unwanted:
            try:
                self._unwanted = 1
                self._carrier.post(request)
            except BaseException as error:
                self.close()  # Whether an answer will come is unknown.
                if not isinstance(error, StreamBroken):
                    raise

    def _begin(self, message: Message) -> None:
        if self._cancelled:
            raise PServerError("the client has been closed")
        request = message.request
        self._message = message
        if self._offers.dialling:
            self._move_to_socket()
        if not isinstance(self._carrier, SocketCarrier):
            request.large_messages = is_first = self._carrier is None
            request.want_lane = self._wishes.shared_memory and is_first
            request.want_ticket = self._offers.are_wanted()
            self._carrier = self._carrier or self._connect()
        request.in_lane = self._shared is not None and message.payload.base is self._shared.requests
        self._carrier.begin(request, message.payload)
        self.is_sending = True
        self.advance()

    def _connect(self) -> Carrier:
        copies = self._copies
        return GrpcCarrier(open_stream(copies.choose(), self._credentials, has_standby=copies.is_pair))

    def _move_to_socket(self) -> None:
        assert isinstance(self._carrier, GrpcCarrier)
        if connected := self._offers.collect():
            self._carrier = SocketCarrier(connected, self._carrier.stream)
            self._unwanted = 0

    def advance(self) -> Answer | None:
        """Send one chunk, or if all are sent, receive one. Returns the answer once it is whole."""
        carrier = self._carrier
        whole = None
        self._waiting = True
        assert carrier is not None
        try:
            if self.is_sending:
                carrier.send_more()
                self.is_sending = carrier.is_sending
            elif (whole := carrier.receive_more()) and self._unwanted:
                self._unwanted -= 1
                whole = None
            elif whole and self._copies.is_pair:
                self._check_right_copy(whole[0].failure)
        except StreamBroken as error:
            self._retry(error)
            return None
        finally:
            self._waiting = False
        # Only getting further than before counts, or a shard that fails each time would be tried for ever.
        if carrier.moved > self._most_moved + _SLACK_BYTES and self._silence < self._patience:
            self._most_moved = carrier.moved
            self._countable = 0.0
            self._silence = 0.0
        return whole and self._finish(*whole)

    def _check_right_copy(self, failure: pb.Failure) -> None:
        if failure.try_other_copy and not self._has_tried_other_copy:
            self._has_tried_other_copy = True
            raise StreamBroken(grpc.StatusCode.UNAVAILABLE, failure.message)

    def _finish(self, reply: pb.Reply, payload: Payload) -> Answer:
        message, self._message = self._message, None
        if reply.in_lane and self._shared:
            payload = self._shared.replies[: reply.payload_size]
        if isinstance(self._carrier, GrpcCarrier):
            self._limit = reply.limit or self._limit
            if reply.HasField("lane"):
                self._shared = find_shared_memory(reply.lane)
            if message and message.request.want_ticket:
                self._offers.take(reply.ticket, self._copies.address, shares_memory=self._shared is not None)
            else:
                self._offers.note_pause()
        return Answer(reply, payload)

    def _retry(self, error: StreamBroken) -> None:
        message = self._message
        assert message is not None
        carrier = self._carrier
        if isinstance(carrier, SocketCarrier):
            self._offers.note_loss(None if error.code == grpc.StatusCode.CANCELLED else str(error))
        # A copy that has only closed its socket can give the reason over gRPC.
        if not (isinstance(carrier, SocketCarrier) and carrier.stream.is_connected()):
            self._copies.pass_over(None if error.code == grpc.StatusCode.CANCELLED else _cause(error))
        self.abandon()
        if error.code in _FINAL:
            raise _FINAL[error.code](f"{self._name} refused the connection: {error}") from None
        if error.code != grpc.StatusCode.CANCELLED:
            self._last_error = f" (last error: {error})"
            if not self._wishes.tries_again:
                raise ShardUnavailable(_cause(error)) from None
        if self._silence >= self._patience:
            raise self._unavailable() from None
        # The links of one thread pause side by side: time spent on the others is part of this one's pause.
        time.sleep(max(0.0, self._next_try - time.monotonic()))
        self._next_try = time.monotonic() + self._pause
        longest = _LAST_RETRY_SECONDS_OF_PAIR if self._copies.is_pair else _LAST_RETRY_SECONDS
        self._pause = min(2 * self._pause, longest)
        self._countable = _SHARE_BETWEEN_TRIES * self._patience
        self._begin(message)

    def _unavailable(self) -> ShardUnavailable:
        if self._copies.is_pair:
            return ShardUnavailable(
                f"{self._name} has not served for {self._patience:g} s: {self._copies.describe()}"
            )
        # With no error of its own the shard is frozen or cut off, and asking it more would only add a wait.
        cause = self._last_error and diagnose(self._copies.address, tls=self._credentials.tls)
        advice = f": {cause}" if cause else f"; is it running?{self._last_error}"
        return ShardUnavailable(f"{self._name} has not answered for {self._patience:g} s{advice}")

    def abandon(self) -> None:
        """Give up on an outstanding answer, and so on the path that it would come by."""
        message, self._message = self._message, None
        if message is not None:
            message.in_doubt = True
            self.close()

    def close(self) -> None:
        carrier = self._carrier
        self._last_path = self.path
        self._carrier = None
        self._shared = None
        self._unwanted = 0
        self._offers.forget()
        if carrier:
            carrier.close()

    def tick(self, seconds: float) -> None:
        """Count time against the shard while it is waited for, or is known to be down."""
        if self._waiting:
            self._silence += seconds
            if self._silence >= self._patience and (carrier := self._carrier):
                carrier.cancel()
        elif self._message and self._countable > 0:
            self._silence += min(seconds, self._countable)
            self._countable -= seconds

    def cancel(self) -> None:
        self._cancelled = True
        if carrier := self._carrier:
            carrier.cancel()
