"""What holds a shard still for a while: leases of savers, and a loader. Neither outlives its silence."""

MAX_LEASE_SECONDS = 600
MAX_LEASES = 1024
LOADER_SECONDS = 30.0


class Holds:
    def __init__(self) -> None:
        self._leases: dict[int, tuple[float, float]] = {}
        """Each lease's length and end."""
        self._loader_until = float("-inf")

    def pin(self, lease: int, seconds: float, now: float) -> None:
        if not lease or seconds > MAX_LEASE_SECONDS or (self.pinned(now) and len(self._leases) >= MAX_LEASES):
            raise ValueError(f"expected one of at most {MAX_LEASES} leases, of at most {MAX_LEASE_SECONDS} s")
        self._leases[lease] = seconds, now + seconds

    def pinned(self, now: float) -> bool:
        if self._leases:
            self._leases = {lease: term for lease, term in self._leases.items() if term[1] > now}
        return bool(self._leases)

    def renew(self, lease: int, now: float) -> bool:
        """A lease is good until a change has found it expired, however late it is renewed."""
        if lease in self._leases and self._leases[lease][0]:
            seconds = self._leases[lease][0]
            self._leases[lease] = seconds, now + seconds
            return True
        return False

    def loader_seen(self, now: float) -> None:
        self._loader_until = now + LOADER_SECONDS

    def loading(self, now: float) -> bool:
        return now < self._loader_until
