"""Notices that the other copy is lost or has given way, and keeps the arbiter informed."""

import math

from pserver_proto.errors import PServerError

from ..core.pair import JOINING, PRIMARY, Pair
from .contact import Contact
from .host import Host, Settings
from .leader import Leader
from .standings import Standings
from .succession import Succession

TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_REGISTER_SECONDS = 5.0
"""A swap that seemed to fail may yet take effect, so a copy looks at the arbiter now and then."""


class Watch:
    """Two tasks, so that time goes on for waiting replies while the arbiter is slow."""

    def __init__(
        self,
        pair: Pair,
        host: Host,
        settings: Settings,
        contact: Contact,
        succession: Succession,
        leader: Leader,
        standings: Standings,
    ) -> None:
        self._pair, self._host, self._settings = pair, host, settings
        self._contact, self._succession = contact, succession
        self._leader, self._standings = leader, standings
        self._ticked = host.new_signal()
        self._consulted_at = -math.inf

    async def keep_time(self) -> None:
        host = self._host
        while True:
            await host.report(self._standings.own())
            self._leader.wake()
            self._ticked.notify()
            if self._pair.is_alone and not (
                self._contact.address or self._pair.feed or self._settings.arbiter
            ):
                await self._succession.changed.wait()
            else:
                due = host.now() + TICK_SECONDS
                await host.sleep(TICK_SECONDS)
                self._contact.excuse(host.now() - due)

    async def keep_judging(self) -> None:
        succession = self._succession
        while True:
            before = self._pair.pairing, succession.entry
            try:
                has_tried = await self._judge()
            except (PServerError, OSError) as error:
                succession.problem, has_tried = str(error), True
            if has_tried:
                self._consulted_at = self._host.now()
                self._leader.wake()
                if before == (self._pair.pairing, succession.entry) and self._is_urgent:
                    await self._host.sleep(_RETRY_SECONDS)
            await self._ticked.wait()

    @property
    def _is_urgent(self) -> bool:
        return self._has_lost_partner or self._partner_has_given_way or self._owes_arbiter

    async def _judge(self) -> bool:
        if self._has_lost_joiner():
            await self._leader.end_feed()
        if self._partner_has_given_way:
            await self._succession.go_alone(is_sure=True)
        elif not self._settings.arbiter:
            return False
        elif self._has_lost_partner:
            await self._succession.go_alone(is_sure=False)
        elif self._owes_arbiter or self._host.now() > self._consulted_at + _REGISTER_SECONDS:
            await self._succession.register()
        else:
            return False
        return True

    def _has_lost_joiner(self) -> bool:
        feed, other = self._pair.feed, self._contact.standing
        if not feed or self._pair.pairing.standby:
            return False
        has_given_way = other.copy == feed.copy and other.pairing.gave_way
        return self._contact.is_lost or has_given_way or self._leader.joiner_has_stalled(feed)

    @property
    def _is_paired(self) -> bool:
        return self._pair.role != JOINING and bool(self._pair.pairing.standby)

    @property
    def _has_lost_partner(self) -> bool:
        is_slow = self._leader.lag_seconds > self._settings.longest_wait
        return self._is_paired and (self._contact.is_lost or is_slow)

    @property
    def _partner_has_given_way(self) -> bool:
        other = self._contact.standing
        is_partner = other.copy == self._contact.partner and other.pairing.epoch == self._pair.pairing.epoch
        return self._is_paired and is_partner and other.pairing.gave_way

    @property
    def _owes_arbiter(self) -> bool:
        succession = self._succession
        if succession.entry and succession.entry.lineage != self._pair.pairing.lineage:
            return False
        return succession.may_claim or (self._pair.role == PRIMARY and not succession.is_registered)
