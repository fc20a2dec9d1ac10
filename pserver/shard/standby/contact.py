"""Where the other copy is, and whether it is still there."""

from pserver_proto import shard_pb2 as pb

from ..core.pair import JOINING, PRIMARY, Pair
from .host import Host, Settings

REFUSED_SECONDS = 0.2
"""The silence after which a copy counts as lost if it also refuses connections, as one that has died does."""


class Contact:
    """What a copy has lately heard of its partner: its standby, the copy that is joining it, or its primary."""

    def __init__(self, pair: Pair, host: Host, settings: Settings) -> None:
        self._pair, self._host, self._settings = pair, host, settings
        self.hint = ""
        """The address that a copy of this shard, or the arbiter, has last given."""
        self.has_found_data = False
        """Whether the last greeting was answered by a copy that holds data."""
        self.stranger: pb.Standing | None = None
        """What has answered the last greeting in the partner's place."""
        self.why_unanswered = ""
        self._address = ""
        self._partner = -1
        self._notice_new_partner()

    @property
    def partner(self) -> int:
        pair = self._pair
        if pair.role == PRIMARY:
            return pair.feed.copy if pair.feed else 0
        return 0 if pair.pairing.primary == pair.copy else pair.pairing.primary

    def _notice_new_partner(self) -> None:
        if self._partner != self.partner:
            self._partner = self.partner
            self._standing = pb.Standing()
            self._heard_at = self._answered_at = self._host.now()
            self._has_answered = self._has_refused = False

    @property
    def standing(self) -> pb.Standing:
        """What the partner has last said of itself."""
        self._notice_new_partner()
        return self._standing

    @property
    def is_lost(self) -> bool:
        self._notice_new_partner()
        is_dead = self._has_answered and self._has_refused
        limit = REFUSED_SECONDS if is_dead else self._settings.failover_after
        return bool(self._partner) and self._host.now() - self._heard_at > limit

    @property
    def is_out_of_reach(self) -> bool:
        """Whether this copy's own greetings have long been failing. A primary may still be greeted by its standby."""
        is_long = self._host.now() - self._answered_at > self._settings.longest_wait / 2
        return bool(self.partner and self.why_unanswered) and is_long

    def excuse(self, seconds: float) -> None:
        """Time in which this process did not run is not held against the partner."""
        self._heard_at = min(self._heard_at + seconds, self._host.now())

    def _is_partner(self, standing: pb.Standing) -> bool:
        feed = self._pair.feed
        if feed and not self._pair.pairing.standby:
            return standing.address == feed.pairing.other_address  # A copy changes its id as it joins.
        return standing.copy == self.partner

    def was_greeted(self, standing: pb.Standing) -> None:
        """Records go over connections that a standby opens. So a primary counts these, and a standby the answers."""
        self._notice_new_partner()
        if self._is_partner(standing):
            self._keep_if_newer(standing)
            self.hint = standing.address
            if self._pair.role == PRIMARY:
                self._heard_at = self._host.now()

    def _keep_if_newer(self, standing: pb.Standing) -> None:
        """A clock that has gone far back is that of a restarted machine."""
        if not 0 < self._standing.said_at - standing.said_at < self._settings.failover_after:
            self._standing = standing

    def was_answered(self, standing: pb.Standing | None) -> None:
        """Take the answer to a greeting, or None if there was none."""
        self._notice_new_partner()
        self.has_found_data = standing is not None and standing.has_data
        if standing and self._is_partner(standing):
            self._keep_if_newer(standing)
            self._has_answered, self._has_refused = True, False
            self._answered_at, self.stranger = self._host.now(), None
            if self._pair.role != PRIMARY:
                self._heard_at = self._host.now()
        else:
            self._has_refused, self.stranger = True, standing
        if self._pair.role == JOINING:
            is_right_place = standing is not None and standing.role == PRIMARY
        else:
            is_right_place = not self._has_refused
        if not is_right_place and (addresses := self._addresses()):
            self._address = addresses[(addresses.index(self.address) + 1) % len(addresses)]

    @property
    def address(self) -> str:
        """Of the addresses that the other copy may have, the one to try now."""
        addresses = self._addresses() or [""]
        return self._address if self._address in addresses else addresses[0]

    def _addresses(self) -> list[str]:
        known = dict.fromkeys([self._settings.standby_of, self._pair.other_address, self.hint])
        return [address for address in known if address not in ("", self._settings.address)]
