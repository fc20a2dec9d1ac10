"""Who is keeping a shard still: savers, through leases, and a loader. Each must keep showing that it is alive."""

from typing import NamedTuple

from pserver_proto.errors import InvalidValue

MAX_LEASE_SECONDS = 600
MAX_LEASES = 1024
LOADER_SECONDS = 30.0
"""A loader that has sent nothing for this long is taken for dead."""


class _Term(NamedTuple):
    """How long a lease lasts after each renewal, and when it ends as things stand."""

    seconds: float
    end: float


class Leases:
    """The leases on one shard. A lease ends if its holder does not renew it in time, and at a restart."""

    def __init__(self) -> None:
        self._terms: dict[int, _Term] = {}
        self._loader_until = float("-inf")

    def check_pin(self, lease: int, seconds: float, now: float) -> None:
        if not lease or seconds > MAX_LEASE_SECONDS or (self.pinned(now) and len(self._terms) >= MAX_LEASES):
            raise InvalidValue(
                f"expected one of at most {MAX_LEASES} leases, of at most {MAX_LEASE_SECONDS} s"
            )

    def pin(self, lease: int, seconds: float, now: float) -> None:
        self._terms[lease] = _Term(seconds, now + seconds)

    def pinned(self, now: float) -> bool:
        """Whether any lease is in force. Those that have run out are ended here."""
        if self._terms:
            self._terms = {lease: term for lease, term in self._terms.items() if term.end > now}
        return bool(self._terms)

    def renew(self, lease: int, now: float) -> bool:
        """A late renewal succeeds as long as no change has found the lease expired and gone ahead."""
        term = self._terms.get(lease)
        if term is None or not term.seconds:
            return False
        self.pin(lease, term.seconds, now)
        return True

    def loader_seen(self, now: float) -> None:
        self._loader_until = now + LOADER_SECONDS

    def loader_is_alive(self, now: float) -> bool:
        return now < self._loader_until
