"""How much more memory a shard's tables may take: under its own limit, and under those of the system."""

import contextlib
from collections.abc import Callable, Iterator

from pserver_kernels.pages import map_memory
from pserver_proto.limits import size_text

UNLIMITED = 2**62
SPARE_BYTES = 128 << 20
"""Tables leave this much memory and address space free, so that reads and stored rows can go on."""
_LOOK_EVERY_BYTES = 8 << 20
_SMALL_BYTES = 1 << 20


class Budget:
    """The count of the tables' memory. `available` says what the machine or the container could hand out now.

    `pools` says the same of each of those, by a key that other shards in it share.
    """

    def __init__(
        self, limit: int, available: Callable[[], int], pools: Callable[[], dict[int, int]], cache: int = 0
    ) -> None:
        """`cache` is set aside from `limit` for the disk tier."""
        self._pools = pools
        self.limit, self._set_aside = limit - cache, cache
        self.used = 0
        self._available = available
        self._enforced = True
        self.look()

    def look(self) -> None:
        """Ask the system again. That takes too long to do for every write."""
        self._ceiling = self.used + self._available() - SPARE_BYTES
        self._used_at_look = self.used

    def room(self, wanted: int = 0) -> int:
        """The bytes that are left. It may be negative, after a restart with a lower limit."""
        if not self._enforced:
            return UNLIMITED
        if abs(self.used - self._used_at_look) > _LOOK_EVERY_BYTES or (wanted and self._system_lacks(wanted)):
            self.look()
        return min(self.limit, self._ceiling) - self.used

    def room_by_pool(self) -> dict[int, int]:
        return {key: max(free - SPARE_BYTES, 0) for key, free in self._pools().items()}

    def _system_lacks(self, wanted: int) -> bool:
        return self._ceiling < min(self.used + wanted, self.limit)

    @property
    def is_bound_by_system(self) -> bool:
        return self._ceiling < self.limit

    def describe(self) -> str:
        if self.is_bound_by_system:
            return f"the shard holds {size_text(self.used)}, and its machine, container or ulimit has no more"
        besides = f", besides {size_text(self._set_aside)} of --cache-memory" if self._set_aside else ""
        return f"the shard holds {size_text(self.used)} of its {size_text(self.limit)}{besides}"

    def remedy(self) -> str:
        more = "raise --max-memory"
        if self.is_bound_by_system:
            more = f"give it more memory (it leaves {size_text(SPARE_BYTES)} free)"
        return f"{more}, add shards or drop a table"

    def check_system(self) -> None:
        if self._available() < SPARE_BYTES // 2:
            raise MemoryError("the machine has run out")

    def keeping_spare(self) -> contextlib.AbstractContextManager[object]:
        """A block in which no allocation can take the last of the address space, since that is mapped meanwhile."""
        return map_memory(SPARE_BYTES) if self._enforced else contextlib.nullcontext()

    def check_working_space(self, size: int) -> None:
        """Raise MemoryError unless a write could allocate this much for a moment. The spare covers small ones."""
        if self._enforced and size > _SMALL_BYTES:
            map_memory(size + SPARE_BYTES // 8).close()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For a recovery, which must take back whatever was accepted under any earlier limit."""
        enforced = self._enforced
        self._enforced = False
        try:
            yield
        finally:
            self._enforced = enforced
