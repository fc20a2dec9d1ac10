"""Which of its shard's two copies this process is. docs/protocol.md defines the terms."""

from pserver_proto import shard_pb2 as pb

from .feed import Feed

PRIMARY, STANDBY, JOINING = pb.Standing.PRIMARY, pb.Standing.STANDBY, pb.Standing.JOINING


class Pair:
    """A copy's place in its shard. A shard that has never had a standby is a primary, whose id is its lineage."""

    def __init__(self, lineage: int) -> None:
        self.copy = lineage
        self.pairing = pb.Pairing(primary=lineage, lineage=lineage)
        """The last one in this copy's log."""
        self.number = 0
        """That of the last record."""
        self.feed: Feed | None = None
        self.stands_down = False
        """It is not to be a primary, whatever its log says: it is new, or holds only part of a copy."""
        self.has_rival = False
        """The other copy calls itself the primary of the same epoch."""
        self.is_unmet = False
        """It is a primary that has restarted, and has not yet compared its log with its standby's."""
        self._work_out_role()

    def _work_out_role(self) -> None:
        pairing = self.pairing
        roles = {pairing.standby: STANDBY, pairing.primary: PRIMARY}
        self.role = JOINING if self.stands_down or pairing.gave_way else roles.get(self.copy, JOINING)
        self.serves = self.role == PRIMARY and not (self.is_unmet or self.has_rival)
        self.is_alone = self.serves and not pairing.standby
        """Whether it may answer without waiting for another copy."""

    @property
    def is_named(self) -> bool:
        return self.copy in (self.pairing.primary, self.pairing.standby)

    @property
    def has_data(self) -> bool:
        return self.is_named and self.number > 0

    @property
    def is_new(self) -> bool:
        return self.is_named and not self.number

    @property
    def is_held_back(self) -> bool:
        """Whether it has a shard's data and no partner, and would be serving but for --standby-of."""
        return self.stands_down and self.has_data and not self.pairing.primary_address

    @property
    def other_address(self) -> str:
        pairing = self.pairing
        return pairing.other_address if self.copy == pairing.primary else pairing.primary_address

    def take(self, pairing: pb.Pairing) -> None:
        self.pairing = pairing
        self.is_unmet = False
        if pairing.gave_way or pairing.primary != self.copy or not pairing.standby:
            self.feed = None
        elif not self.feed:
            # This is a recovery. The standby may lack the last records, or have some that a power cut has taken.
            self.feed = Feed(pairing, self.number, holds_writers=True)
            self.is_unmet = True
        self._work_out_role()

    def stand_down(self, stands_down: bool = True) -> None:
        self.stands_down = stands_down
        self._work_out_role()

    def note_rival(self, has_rival: bool) -> None:
        self.has_rival = has_rival
        self._work_out_role()

    def meet_standby(self) -> None:
        self.is_unmet = False
        self._work_out_role()

    def freeze(self, state: pb.Snapshot) -> None:
        state.number = self.number
        if self.pairing.primary_address:
            state.copy = self.copy
            state.pairing.CopyFrom(self.pairing)

    def thaw(self, state: pb.Snapshot) -> None:
        lineage, pairing = state.info.lineage, pb.Pairing()
        # A part of `state` would keep all of it in memory.
        pairing.CopyFrom(state.pairing if state.copy else pb.Pairing(primary=lineage, lineage=lineage))
        self.copy = state.copy or lineage
        # A snapshot of release 1 has no number, and must not pass for a new copy's, which may be erased.
        self.number = state.number or int(bool(state.info.cluster or state.info.tables))
        self.take(pairing)
