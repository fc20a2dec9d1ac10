"""What a copy says of itself: to the other copy, to an operator, and to a client that it turns away."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import NotPrimary

from ..core.pair import JOINING, PRIMARY, STANDBY
from ..core.shard import ShardCore
from .contact import Contact
from .entries import ids_of
from .follower import Follower
from .host import Host, Settings
from .leader import Leader
from .promotion import HELD_BACK
from .succession import Succession

_WHY_NOT = {
    PRIMARY: "it cannot serve",
    STANDBY: "it is a standby",
    JOINING: "it is joining as a standby",
}


class Standings:
    """A view of a copy's parts. It changes nothing."""

    def __init__(
        self,
        core: ShardCore,
        host: Host,
        settings: Settings,
        contact: Contact,
        succession: Succession,
        leader: Leader,
        follower: Follower,
    ) -> None:
        self._core, self._pair, self._host, self._settings = core, core.pair, host, settings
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
            said_at=self._host.now(),
            flushed=self._succession.flusher.is_done,
        )
        is_paired = ids_of(other.pairing) == ids_of(pair.pairing) and not self._contact.is_lost
        is_safe = is_paired and standing.flushed and other.flushed
        if pair.role == PRIMARY:
            standing.serves = leader.can_answer
            is_ready = standing.serves and self._succession.is_registered
            standing.in_step = is_safe and is_ready and other.role == STANDBY
            standing.lag, standing.lag_seconds = leader.lag, leader.lag_seconds
        else:
            standing.in_step = is_safe and pair.role == STANDBY and other.in_step
            standing.lag, standing.lag_seconds = other.lag, other.lag_seconds
        return standing

    def refusal(self) -> NotPrimary:
        if problem := self._problem():
            return NotPrimary(f"{_WHY_NOT[self._pair.role]}: {problem}")
        is_standby = self._pair.role == STANDBY
        return NotPrimary(_WHY_NOT[self._pair.role] + ", to be listed with its primary as A|B" * is_standby)

    def _problem(self) -> str:
        if self._pair.has_rival:
            return (
                f"the copy at {self._contact.address} has been promoted too, and this one has logged "
                f"{self._pair.number:,} records; stop the one whose writes you can spare, and start it with no data"
            )
        if self._pair.is_held_back:
            return f"{HELD_BACK} ({self._follower.problem or 'it has not been able to join'})"
        is_following = self._pair.role == PRIMARY or (
            self._pair.role == STANDBY and self._contact.standing.in_step
        )
        following = "" if is_following else self._follower.problem
        lesser = following or self._succession.problem or self._one_way()
        return self._wait() or self._other_lineage() or self._succession.flusher.problem or lesser

    def _wait(self) -> str:
        pair, promote = self._pair, f"`pserver promote {self._settings.address}`"
        if pair.role == JOINING or not pair.pairing.standby:
            return ""
        other = f"its {'standby' if pair.role == PRIMARY else 'primary'} at {pair.other_address}"
        if self._contact.is_lost and self._settings.arbiter:
            why = self._succession.problem or "this copy is asking the arbiter whether it may go on alone"
            return f"{other} does not answer, and {why}"
        if self._contact.is_lost and (stranger := self._contact.stranger):
            if stranger.has_data and stranger.pairing.lineage != self._core.lineage:
                return (
                    f"{other} has been replaced by a shard with other data; to keep this copy's, "
                    f"run {promote}, and start that one with no data and --standby-of {self._settings.address}"
                )
            if not stranger.has_data:
                return f"{other} has come back without its data; to go on and let it join, run {promote}"
        if self._contact.is_lost:
            return f"{other} does not answer; if that copy is dead, and has not been promoted, run {promote}"
        if pair.is_unmet or self._leader.lag_seconds > self._settings.failover_after:
            return (
                f"it is waiting for {other}; unless that copy has been promoted, {promote} goes on without it"
            )
        return ""

    def _one_way(self) -> str:
        """It does no harm until this copy has to follow the other."""
        if not (self._pair.role == PRIMARY and self._contact.is_out_of_reach):
            return ""
        return f"it cannot reach its standby's --advertise, {self._contact.address}: {self._contact.why_unanswered}"

    def _other_lineage(self) -> str:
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
