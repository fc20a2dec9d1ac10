"""A primary's side of a pair: it hands out its records, and holds its replies until the standby has them."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, ClusterMismatch, NotPrimary
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..core import pairings
from ..core.feed import Feed, pack
from ..core.pair import PRIMARY
from ..core.shard import ShardCore
from .contact import Contact
from .host import Host, Settings
from .succession import Succession

HOLD_SECONDS = 1.0
"""A Follow is answered after this long even if there is nothing to send."""
_SECONDS_FOR_ARBITER = 1.0


class Leader:
    """Answers Enlist and Follow.

    A batch that holds all the records so far carries a number, its beat. When the standby sends a beat back, it has
    every record that an earlier reply could depend on, and it had not taken over when that reply was made.
    """

    def __init__(
        self, core: ShardCore, host: Host, settings: Settings, contact: Contact, succession: Succession
    ) -> None:
        self._core, self._pair, self._host = core, core.pair, host
        self._settings, self._contact, self._succession = settings, contact, succession
        # The start is random, so that a beat from before a restart counts for nothing.
        self._sent = self._returned = self._wanted = host.new_id() >> 1
        self._waiting_since = 0.0
        self._joiner_progress: tuple[int, int, int] | None = None
        self._joiner_moved_at = 0.0
        self.has_work = host.new_signal()
        """Notified when a Follow may have something to take."""
        self._has_news = host.new_signal()

    def wake(self) -> None:
        """Have all that waits look at the clock and the roles again."""
        self.has_work.notify()
        self._has_news.notify()

    @property
    def lag(self) -> int:
        feed = self._pair.feed
        return self._pair.number - feed.acknowledged if feed else 0

    @property
    def lag_seconds(self) -> float:
        is_waiting = (
            self._wanted > self._returned and self._pair.role == PRIMARY and self._pair.pairing.standby
        )
        return self._host.now() - self._waiting_since if is_waiting else 0.0

    @property
    def is_stuck(self) -> bool:
        """Whether clients should try the other copy, since this one may have been cut off and replaced."""
        if not self._settings.arbiter and self._contact.is_lost:
            return True
        return self.lag_seconds > self._settings.failover_after + _SECONDS_FOR_ARBITER

    @property
    def can_answer(self) -> bool:
        return self._pair.is_alone or (self._pair.serves and not self.is_stuck)

    async def confirm(self, copy: int) -> bool:
        """Wait until a reply that has just been made may go out, or say that it never may."""
        pair = self._pair
        if pair.is_alone:
            return pair.copy == copy
        if self._wanted <= self._returned:
            self._waiting_since = self._host.now()
        self._wanted = beat = self._sent + 1
        self.has_work.notify()
        await self._host.sync()
        while pair.serves and pair.copy == copy:
            if pair.is_alone or self._returned >= beat:
                return True
            if self.is_stuck:
                break
            await self._has_news.wait()
        return False

    async def enlist(self, wanted: pb.Enlist, reply: pb.Reply, allocate: Allocate) -> Payload:
        def work() -> Payload:
            self._check_joiner(wanted.standing)
            self._core.now = self._host.now()
            return pairings.enlist(self._core, wanted, reply, allocate)

        self._check_joiner(wanted.standing)
        payload = await self._host.alone(work, slow=True)
        self._succession.changed.notify()
        return payload

    def _check_joiner(self, joiner: pb.Standing) -> None:
        pair, catalog = self._pair, self._core.catalog
        if (joiner.index, joiner.shards) != (catalog.shard, catalog.shards):
            raise ClusterMismatch(
                f"it is shard {catalog.shard} of {catalog.shards}, not {joiner.index} of {joiner.shards}; "
                "give both copies the same --shard and --shards"
            )
        if joiner.arbiter != self._settings.arbiter:
            raise ClusterMismatch(
                f"its arbiter is {self._settings.arbiter or 'not set'}, and this copy's is "
                f"{joiner.arbiter or 'not set'}; give both copies the same --arbiter"
            )
        if pair.role != PRIMARY and self._settings.standby_of and pair.is_new and not joiner.has_data:
            raise NotPrimary(
                f"it is not a primary; if the shard is new, run `pserver promote --empty {self._settings.address}`"
            )
        if pair.role != PRIMARY:
            raise NotPrimary("it is not a primary")
        if joiner.has_data and joiner.pairing.lineage != self._core.lineage:
            raise ClusterMismatch(
                "this copy holds the data of another shard, which joining would erase; "
                "start it with an empty --data-dir"
            )
        if joiner.has_data and joiner.pairing.epoch > pair.pairing.epoch:
            raise ClusterMismatch("it is of an earlier epoch than this copy")
        if pair.pairing.standby and joiner.arbiter and joiner.address != pair.pairing.other_address:
            raise Busy(
                f"it has a standby at {pair.pairing.other_address}; "
                "if this copy belongs to another cluster, give that cluster an arbiter key of its own"
            )
        if pair.pairing.standby:
            raise Busy(
                f"a shard has one standby, and it still counts on the one at {pair.pairing.other_address}"
            )
        if pair.feed and pair.feed.pairing.other_address != joiner.address:
            raise Busy(f"the copy at {pair.feed.pairing.other_address} is joining it")
        if not self._succession.is_registered:
            raise Busy("the arbiter has not yet accepted it as the primary")

    async def follow(self, follow: pb.Follow, reply: pb.Reply, allocate: Allocate) -> Payload:
        pair, feed = self._pair, self._pair.feed
        is_its_feed = feed is not None and feed.copy == follow.copy
        if is_its_feed and pair.is_unmet and follow.number > pair.number:
            await self._succession.give_way()  # A power cut has taken records that the standby has.
        if pair.role != PRIMARY:
            raise NotPrimary("it is not a primary")
        if not (feed and is_its_feed and feed.acknowledge(follow.number)):
            reply.batch.gap = True
            return EMPTY
        self._take_acknowledgement(feed, follow)
        if follow.durable and not pair.pairing.standby:
            await self._add_standby(feed)
        until = self._host.now() + HOLD_SECONDS
        while (
            pair.feed is feed
            and feed.is_empty
            and self._wanted <= self._returned
            and self._host.now() < until
        ):
            await self.has_work.wait()
        # Another copy of this request may have moved the feed on.
        if pair.feed is not feed or feed.acknowledged != follow.number:
            return EMPTY
        records, others = feed.next_records()
        if not others:
            self._sent += 1
            reply.batch.beat = self._sent
        return pack(records, reply.batch, allocate)

    def _take_acknowledgement(self, feed: Feed, follow: pb.Follow) -> None:
        feed.holds_writers = True  # The copy takes records now, so writers need only keep to its pace.
        if self._pair.is_unmet:
            self._pair.meet_standby()
        if self._returned < follow.beat <= self._sent:
            self._returned, self._waiting_since = follow.beat, self._host.now()
            self._has_news.notify()

    async def _add_standby(self, feed: Feed) -> None:
        def decide() -> pb.Pairing | None:
            if self._pair.feed is not feed or self._pair.pairing.standby or feed.has_overflowed:
                return None
            self._waiting_since = self._host.now()
            return feed.pairing

        await self._succession.change(decide)

    def joiner_has_stalled(self, feed: Feed) -> bool:
        """Whether writers have long been waiting for a joining copy that takes neither rows nor records.

        It times that wait from one call to the next, so call it regularly.
        """
        progress = feed.copy, feed.acknowledged, self._core.views.pieces_taken(feed.copy)
        if progress != self._joiner_progress or not (feed.holds_writers and feed.is_full):
            self._joiner_progress, self._joiner_moved_at = progress, self._host.now()
        return self._host.now() - self._joiner_moved_at > self._settings.longest_wait

    async def end_feed(self) -> None:
        """Give up on a copy that is joining."""
        feed = self._pair.feed
        await self._host.alone(lambda: pairings.end_feed(self._core) if self._pair.feed is feed else None)
