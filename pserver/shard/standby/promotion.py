"""What `pserver promote` asks of a copy."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch

from ..core.pair import JOINING, PRIMARY
from ..core.shard import ShardCore
from .follower import Follower
from .host import Host, Settings
from .leader import Leader
from .succession import Succession

_POLL_SECONDS = 0.02
_STORE_SECONDS = 10.0
HELD_BACK = (
    "it holds data of its own, but has --standby-of; to serve that data, start it without the flag until the other "
    "copy has joined, and to join that copy instead, start it with an empty --data-dir"
)


class Promotion:
    """Each method takes what the other copy has just said, if it has answered."""

    def __init__(
        self,
        core: ShardCore,
        host: Host,
        settings: Settings,
        succession: Succession,
        leader: Leader,
        follower: Follower,
    ) -> None:
        self._core, self._pair, self._host, self._settings = core, core.pair, host, settings
        self._succession, self._leader, self._follower = succession, leader, follower

    async def promote(self, other: pb.Standing | None) -> None:
        pair = self._pair
        if pair.is_held_back:
            raise ClusterMismatch(HELD_BACK)
        has_standby = pair.role == PRIMARY and other and other.copy == pair.pairing.standby
        if has_standby and self._leader.lag_seconds <= self._settings.failover_after:
            return  # All is well, or this is a repeat.
        await self._succession.go_alone(is_sure=True)
        if pair.role == JOINING:
            raise ClusterMismatch(
                "it is not in step with its primary, so promoting it would lose steps; start the other copy, "
                "or if that one's data is lost too, start this one with no data and pass --empty"
            )
        if pair.has_rival:
            raise ClusterMismatch(
                "the other copy has been promoted too; stop one of the two, and start it with no data"
            )
        if pair.pairing.standby:
            raise ClusterMismatch("the arbiter's key belongs to another cluster, or to a later epoch")

    async def promote_empty(self, other: pb.Standing | None) -> None:
        pair, succession = self._pair, self._succession
        if pair.role != JOINING or pair.has_data:
            raise ClusterMismatch("--empty is for a copy that holds nothing and does not serve; leave it out")
        if other and other.has_data:
            raise ClusterMismatch(f"the copy at {other.address} still has the shard's data; promote that one")
        if self._follower.joiner.is_copying or succession.is_founding:
            raise ClusterMismatch("it is taking a copy of a primary, or is being promoted already")
        succession.is_founding, succession.may_claim = True, False
        try:
            await self._become_blank()
            await succession.found()
        finally:
            succession.is_founding = False
            succession.changed.notify()

    async def _become_blank(self) -> None:
        """It may hold part of a copy, and its data directory may be marked as unfinished."""
        host, blank = self._host, pb.Snapshot(info=pb.ShardInfo(lineage=self._host.new_id()))
        await host.alone(self._pair.stand_down)
        await host.discard_data(self._settings.standby_of)
        await host.alone(lambda: self._core.thaw(blank, host.now()), slow=True)
        self._follower.joiner.start_afresh()
        await host.keep_data()
        until = host.now() + _STORE_SECONDS
        while not host.is_durable:
            if host.now() > until:
                raise ClusterMismatch("its data directory cannot be written")
            await host.sleep(_POLL_SECONDS)
