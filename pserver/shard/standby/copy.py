"""One copy of a shard, as its server sees it: a few tasks to run, and a few requests to answer."""

from collections.abc import Coroutine
from typing import Any

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, ClusterMismatch, to_failure
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..core.pair import PRIMARY
from ..core.shard import ShardCore
from .contact import Contact
from .follower import Follower
from .greeter import Greeter
from .host import Host, Settings
from .leader import Leader
from .promotion import Promotion
from .standings import Standings
from .succession import Succession
from .watch import Watch

_LOOK_SECONDS = 1.0


class Copy:
    """Puts the parts together. Make it once the core has been recovered, and before it answers anything."""

    def __init__(self, core: ShardCore, host: Host, settings: Settings) -> None:
        self._core, self.pair, self._settings = core, core.pair, settings
        self._contact = contact = Contact(core.pair, host, settings)
        self._succession = succession = Succession(core, host, settings, contact)
        self.leader = leader = Leader(core, host, settings, contact, succession)
        self._follower = follower = Follower(core, host, settings, contact, succession)
        self.standings = standings = Standings(core, host, settings, contact, succession, leader, follower)
        self.greeter = Greeter(core, host, settings, contact, succession, standings)
        self._watch = Watch(core.pair, host, settings, contact, succession, leader, standings)
        self._promotion = Promotion(core, host, settings, succession, leader, follower)
        self._take_first_role()

    def _take_first_role(self) -> None:
        pair, standby_of = self.pair, self._settings.standby_of
        # A copy that has taken over from the one at `standby_of` stays the primary, though it keeps the flag.
        if standby_of and pair.role == PRIMARY and pair.pairing.primary_address in ("", standby_of):
            pair.stand_down()
        elif self._settings.arbiter and pair.is_new:
            pair.stand_down()
            self._succession.may_claim = True

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        """They last as long as the process. They sleep for good if the shard has one copy and no arbiter."""
        return [
            self.greeter.run(),
            self._follower.run(self.standings.own),
            self._succession.flusher.run(self._succession.changed),
            self._watch.keep_judging(),
            self._watch.keep_time(),
        ]

    def admit(self) -> None:
        """Raise NotPrimary if no reply could go out. Otherwise retries might fill the log faster than it is copied."""
        if not self.leader.can_answer:
            raise self.standings.refusal()

    async def confirm(self, copy: int, reply: pb.Reply) -> None:
        """Wait until a reply to a client may go out, or raise NotPrimary. `copy` is the id that the request found."""
        was_served = self.pair.serves and reply.failure.code != pb.Failure.NOT_PRIMARY
        if not (was_served and await self.leader.confirm(copy)):
            raise self.standings.refusal()

    async def answer(self, request: pb.Request, allocate: Allocate) -> tuple[pb.Reply, Payload]:
        """Answer an operation that is `between_copies`."""
        reply = pb.Reply()
        try:
            if request.lineage not in (0, self._core.lineage):
                raise ClusterMismatch("it does not hold this shard's data")
            if request.HasField("follow"):
                return reply, await self.leader.follow(request.follow, reply, allocate)
            if request.HasField("enlist"):
                return reply, await self.leader.enlist(request.enlist, reply, allocate)
            if request.HasField("promote"):
                await self._promote(request.promote)
            elif request.greet.HasField("standing"):
                await self.greeter.hear(request.greet.standing)
        except REFUSALS as refusal:
            return pb.Reply(failure=to_failure(refusal)), EMPTY
        return pb.Reply(standing=self.standings.own()), EMPTY

    async def _promote(self, wanted: pb.Promote) -> None:
        other = await self.greeter.greet("promotion", _LOOK_SECONDS) if self._contact.address else None
        await (self._promotion.promote_empty(other) if wanted.empty else self._promotion.promote(other))
        self.leader.wake()
