"""Single tries at one address, for the copies of a shard and for those who look after them."""

from collections.abc import Callable

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable
from pserver_proto.wire.payload import Payload

from ..protocol.shards import Message
from .credentials import Credentials
from .diagnosis import diagnose
from .link import Link
from .offers import Wishes

_FAILURES_BEFORE_PROBE = 10
"""A probe may take seconds, and the first failures are those that set off a failover."""


class Caller:
    """A link that does not try again. Another thread must `tick` it, and may `cancel` it."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._address = ""
        self._link: Link | None = None
        self._is_cancelled = False
        self._failure, self._failures = "", 0
        self._cause: str | None = None

    def ask(
        self, address: str, request: pb.Request, patience: float, sent: Callable[[], object]
    ) -> tuple[pb.Reply, Payload]:
        """`sent` is called once the request is on its way."""
        if not self._link or address != self._address:
            self.close()
            self._link = Link("it", address, self._credentials, Wishes(has_warned=True, tries_again=False))
            self._address = address
        link = self._link
        if self._is_cancelled:
            raise ShardUnavailable("this copy is stopping")
        try:
            # With a payload from the link, the reply can come through shared memory.
            link.start(Message(request, link.allocate(0)), patience)
            sent()
            while not (answer := link.advance()):
                pass
        except BaseException as error:
            link.abandon()
            if isinstance(error, ShardUnavailable) and (cause := self._explain(str(error))):
                raise ShardUnavailable(cause) from None
            raise
        self._failure = ""
        if not answer.reply.in_lane:
            return answer
        kept = aligned_bytes(len(answer.payload))
        kept[:] = answer.payload
        return answer.reply, kept

    def _explain(self, failure: str) -> str | None:
        """The cause of a failure that keeps coming, such as a certificate that is not trusted."""
        if failure != self._failure:
            self._failure, self._failures, self._cause = failure, 0, None
        self._failures += 1
        if self._failures == _FAILURES_BEFORE_PROBE:
            self._cause = diagnose(self._address, tls=self._credentials.tls)
        return self._cause

    def tick(self, seconds: float) -> None:
        if link := self._link:
            link.tick(seconds)

    def cancel(self) -> None:
        self._is_cancelled = True
        if link := self._link:
            link.cancel()

    def close(self) -> None:
        if self._link:
            self._link.close()
