"""Spaces out the reads of frozen views while trainers are at work, so that most steps meet none."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from ..core.views import Views

_REST_PER_SECOND = 5.0
"""How much longer than a piece took the shard is then left to its trainers."""
_LONGEST_REST = 0.05
_ACTIVE_SECONDS = 0.05
"""Trainers that write less often than this lose too little to a piece to be worth a slower save."""


class Pacing:
    """The turns of all of a shard's readers. They get no rest once their copies take much memory."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._lock = asyncio.Lock()
        self._rest_until = -math.inf
        self.last_write = -math.inf

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._lock:
            if (rest := self._rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            started = time.monotonic()
            yield
            if started - self.last_write < _ACTIVE_SECONDS and not self._views.are_crowded:
                now = time.monotonic()
                self._rest_until = now + min(_REST_PER_SECOND * (now - started), _LONGEST_REST)
