"""The greetings by which two copies show that they are alive, and find out which of them is behind."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError

from ..core.pair import JOINING, PRIMARY
from ..core.shard import ShardCore
from .contact import Contact
from .host import Host, Line, Settings
from .standings import Standings
from .succession import Succession

GREET_SECONDS = 0.1
_SECONDS_WITHOUT_PARTNER = 0.25


class Greeter:
    """It goes on greeting a copy that has been lost, so that one which comes back learns of it at once."""

    def __init__(
        self,
        core: ShardCore,
        host: Host,
        settings: Settings,
        contact: Contact,
        succession: Succession,
        standings: Standings,
    ) -> None:
        self._core, self._pair, self._host, self._settings = core, core.pair, host, settings
        self._contact, self._succession, self._standings = contact, succession, standings

    async def run(self) -> None:
        while True:
            if not self._contact.address:
                await self._succession.changed.wait()
                continue
            other = await self.greet("greetings", self._settings.failover_after)
            self._contact.was_answered(other)
            await self._host.sleep(GREET_SECONDS if self._contact.partner else _SECONDS_WITHOUT_PARTNER)

    async def greet(self, line: Line, patience: float) -> pb.Standing | None:
        request = pb.Request(greet=pb.Greet(standing=self._standings.own()))
        try:
            reply, _ = await self._host.ask(line, self._contact.address, request, patience)
            await self._compare(reply.standing)
        except PServerError as error:
            reply = pb.Reply(failure=pb.Failure(message=str(error)))
        self._contact.why_unanswered = reply.failure.message
        if self._pair.has_rival != self._is_rival(reply.standing):
            self._pair.note_rival(not self._pair.has_rival)
            self._succession.changed.notify()
        return reply.standing if reply.HasField("standing") else None

    async def hear(self, other: pb.Standing) -> None:
        self._contact.was_greeted(other)
        await self._compare(other)

    def _is_rival(self, other: pb.Standing) -> bool:
        """Only an operator who promotes both copies can bring this about."""
        mine, theirs = self._pair.pairing, other.pairing
        is_same_epoch = (theirs.lineage, theirs.epoch) == (mine.lineage, mine.epoch)
        return is_same_epoch and other.role == self._pair.role == PRIMARY and other.copy != self._pair.copy

    async def _compare(self, other: pb.Standing) -> None:
        pair, catalog = self._pair, self._core.catalog
        if (other.index, other.shards) != (catalog.shard, catalog.shards):
            return
        if other.has_data and pair.is_new:
            await self._succession.change(lambda: self._make_way_for(other))
        if (
            other.role == PRIMARY
            and other.has_data
            and pair.role == JOINING
            and self._contact.hint != other.address
        ):
            self._contact.hint = other.address
            self._succession.changed.notify()
        is_newer = other.pairing.lineage == self._core.lineage and other.pairing.epoch > pair.pairing.epoch
        if is_newer and other.has_data and pair.role != JOINING:
            self._contact.hint = other.address
            await self._succession.give_way()

    def _make_way_for(self, other: pb.Standing) -> None:
        """A copy that has come back empty must not pass for a new shard."""
        if self._pair.is_new and not self._succession.is_founding:
            self._succession.may_claim = False
            self._contact.hint = other.address
            self._pair.stand_down()
