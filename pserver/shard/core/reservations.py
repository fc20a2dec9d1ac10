"""Memory that a shard keeps for asynchronous writers, so that all shards take a write or none does."""

from collections import OrderedDict

RESERVATION_SECONDS = 60.0


class Reservations:
    """The bytes kept for each writer's next write. They are not stored, and lapse if that write does not come."""

    def __init__(self) -> None:
        self._by_writer: OrderedDict[int, tuple[int, float]] = OrderedDict()
        """Each writer's bytes and when they lapse, oldest first."""
        self._total = 0

    def of(self, writer: int) -> int:
        return self._by_writer[writer][0] if writer in self._by_writer else 0

    def total(self, now: float) -> int:
        while self._by_writer:
            writer, (_, end) = next(iter(self._by_writer.items()))
            if end > now:
                break
            self.set(writer, 0, now)
        return self._total

    def set(self, writer: int, size: int, now: float) -> None:
        self._total += size - self._by_writer.pop(writer, (0, 0.0))[0]
        if size:
            self._by_writer[writer] = size, now + RESERVATION_SECONDS
