"""What a copy says of itself: to the other copy, to an operator, and to a client that it turns away."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import NotPrimary

from ..core.pair import JOINING, PRIMARY, STANDBY
from ..core.shard import ShardCore
from .contact import Contact
from .entries import ids_of
from .follower import Follower
from .host import Settings
from .leader import Leader
from .succession import Succession

_WHY_NOT = {PRIMARY: "it cannot serve", STANDBY: "it is a standby", JOINING: "it is joining as a standby"}


class Standings:
    """A view of a copy's parts. It changes nothing."""

    def __init__(
        self,
        core: ShardCore,
        settings: Settings,
        contact: Contact,
        succession: Succession,
        leader: Leader,
        follower: Follower,
    ) -> None:
        self._core, self._pair, self._settings = core, core.pair, settings
        self._contact, self._succession, self._leader, self._follower = contact, succession, leader, follower

    def own(self) -> pb.Standing:
        pair, leader, other = self._pair, self._leader, self._contact.standing
        standing = pb.Standing(
            role=pair.role,
            copy=pair.copy,
            address=self._settings.address,
            index=self._core.catalog.shard,
            shards=self._core.catalog.shards,
            has_data=pair.has_data,
            pairing=pair.pairing,
            number=pair.number,
            arbiter=self._settings.arbiter,
            problem=self._problem(),
        )
        is_paired = ids_of(other.pairing) == ids_of(pair.pairing) and not self._contact.is_lost
        if pair.role == PRIMARY:
            standing.serves = pair.is_alone or (pair.serves and not leader.is_stuck)
            is_ready = standing.serves and self._succession.is_registered
            standing.in_step = is_paired and is_ready and other.role == STANDBY
            standing.lag, standing.lag_seconds = leader.lag, leader.lag_seconds
        else:
            standing.in_step = is_paired and pair.role == STANDBY and other.in_step
            standing.lag, standing.lag_seconds = other.lag, other.lag_seconds
        return standing

    def refusal(self) -> NotPrimary:
        return NotPrimary(": ".join(filter(None, [_WHY_NOT[self._pair.role], self._problem()])))

    def _problem(self) -> str:
        if self._pair.has_rival:
            return (
                f"the copy at {self._contact.address} has been promoted too; "
                "stop the one that clients have not written to, and start it with no data"
            )
        is_following = self._pair.role == PRIMARY or (
            self._pair.role == STANDBY and self._contact.standing.in_step
        )
        following = "" if is_following else self._follower.problem
        return self._wait() or self._stranger() or following or self._succession.problem

    def _wait(self) -> str:
        pair, promote = self._pair, f"`pserver promote {self._settings.address}`"
        if pair.role == JOINING or not pair.pairing.standby:
            return ""
        other = f"its {'standby' if pair.role == PRIMARY else 'primary'} at {pair.other_address}"
        if self._contact.is_lost and self._settings.arbiter:
            why = self._succession.problem or "the arbiter has not let this copy go on"
            return f"{other} does not answer, and {why}"
        if self._contact.is_lost:
            return f"{other} does not answer; if that copy is dead, run {promote}"
        if pair.is_unmet or self._leader.lag_seconds > self._settings.failover_after:
            return f"it is waiting for {other}; to go on without that copy, run {promote}"
        return ""

    def _stranger(self) -> str:
        entry = self._succession.entry
        if not entry or entry.lineage == self._core.lineage:
            return ""
        if self._pair.role == PRIMARY:
            return "the arbiter's key belongs to another cluster; give this one a key of its own"
        is_trying = self._contact.address and not self._follower.problem
        if self._pair.has_data or self._contact.has_found_data or is_trying:
            return ""
        return (
            f"{self._follower.problem or 'it is empty, and the arbiter knows an earlier primary'}; "
            f"if both copies' data is lost, run `pserver promote --empty {self._settings.address}`"
        )
