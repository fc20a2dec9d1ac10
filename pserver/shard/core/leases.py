"""Who is keeping a shard still: savers, through leases, and a loader. Each must keep showing that it is alive."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, InvalidValue

MAX_LEASE_SECONDS = 600
MAX_LEASES = 1024
LOADER_SECONDS = 30.0
"""A loader that has sent nothing for this long is taken for dead."""
READER_SECONDS = 30.0
READER_BYTES_PER_SECOND = 20e6
"""Readers may keep a change waiting for READER_SECONDS, plus the time to save the tables at this rate."""
_GIVEN_UP_SECONDS = 5.0
"""A change that has not been sent again for this long is no longer waiting."""


class _Term(NamedTuple):
    """How long a lease lasts after each renewal, and when it ends as things stand."""

    seconds: float
    end: float
    by_reader: bool


class Leases:
    """The leases on one shard. A lease ends if its holder does not renew it in time, and at a restart.

    Holders of a read-only token are not trusted to finish. Their leases end once they have kept a change waiting
    too long, and writers then get the shard for as long as they had to wait.
    """

    def __init__(self) -> None:
        self._terms: dict[int, _Term] = {}
        self._ended: deque[int] = deque(maxlen=MAX_LEASES)
        """Leases that their holders have ended, which a late copy of a Pin must not bring back."""
        self._wait_began = self._wait_seen = self._writers_until = self._loader_until = -math.inf

    def check_pin(self, pin: pb.Pin, now: float) -> None:
        if not pin.lease or pin.seconds > MAX_LEASE_SECONDS:
            raise InvalidValue(f"expected a lease that is not 0, of at most {MAX_LEASE_SECONDS} s")
        if pin.seconds and pin.lease not in self._terms:
            if self.in_force(now) >= MAX_LEASES:
                raise Busy(f"the shard has {MAX_LEASES} leases already")
            if pin.by_reader and now < self._writers_until:
                raise Busy("writers are catching up after the last save")

    def pin(self, pin: pb.Pin, now: float) -> None:
        if not pin.seconds:
            self._ended.append(pin.lease)
            self._terms.pop(pin.lease, None)
        elif pin.lease not in self._ended:
            if len(self._terms) >= MAX_LEASES:
                self._end_expired(now)
            seconds = min(pin.seconds, READER_SECONDS) if pin.by_reader else pin.seconds
            self._terms[pin.lease] = _Term(seconds, now + seconds, pin.by_reader)

    def renew(self, lease: int, now: float) -> bool:
        """A late renewal succeeds as long as no change has found the lease expired and gone ahead."""
        if term := self._terms.get(lease):
            self._terms[lease] = term._replace(end=now + term.seconds)
        return term is not None

    def in_force(self, now: float) -> int:
        return sum(term.end > now for term in self._terms.values())

    def hold_up_a_change(self, now: float, bytes_to_save: Callable[[], int]) -> bool:
        """Whether a change that arrives now must wait. Leases that have had their time are ended here."""
        if self._terms:
            self._end_expired(now)
        was_waiting = now - self._wait_seen <= _GIVEN_UP_SECONDS
        readers_hold = any(term.by_reader for term in self._terms.values()) if self._terms else False
        if readers_hold and not was_waiting:
            self._wait_began = now
        if readers_hold or was_waiting:
            waited = now - self._wait_began
            self._writers_until = now + waited
            if (
                waited > READER_SECONDS
                and waited > READER_SECONDS + bytes_to_save() / READER_BYTES_PER_SECOND
            ):
                self._terms = {lease: term for lease, term in self._terms.items() if not term.by_reader}
                readers_hold = False
            self._wait_seen = now if readers_hold else -math.inf
        return bool(self._terms)

    def _end_expired(self, now: float) -> None:
        self._terms = {lease: term for lease, term in self._terms.items() if term.end > now}

    def loader_seen(self, now: float) -> None:
        self._loader_until = now + LOADER_SECONDS

    def loader_is_alive(self, now: float) -> bool:
        return now < self._loader_until
