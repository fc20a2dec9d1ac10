"""Remembers each asynchronous writer's last write, so that a repeat is answered and not applied."""

from collections.abc import Iterable
from dataclasses import dataclass

from pserver_proto.errors import OutOfSpace, WriterExpired
from pserver_proto.limits import MAX_WRITERS

IDLE_SECONDS = 24 * 3600.0


@dataclass
class Writer:
    """What a shard remembers of one asynchronous client."""

    last: int
    """The number of the last write that was applied."""
    seen: float
    refused: int = 0
    refusal: Exception | None = None
    """Why write `refused` was not applied. Not stored: a restart also ends the streams that could repeat it."""


class Writers:
    """The writers that have registered with a shard, by their random ids."""

    def __init__(self) -> None:
        self._writers: dict[int, Writer] = {}

    def numbers(self) -> dict[int, int]:
        return {key: writer.last for key, writer in self._writers.items()}

    def check_room(self) -> None:
        if len(self._writers) >= MAX_WRITERS:
            raise OutOfSpace(f"the shard already knows {MAX_WRITERS} writers; close clients that are done")

    def register(self, key: int, after: int, now: float) -> None:
        self._writers.setdefault(key, Writer(after, now)).seen = now

    def get(self, key: int, now: float) -> Writer:
        if key not in self._writers:
            raise WriterExpired(
                "the shard does not know this writer: it was idle too long, or never registered"
            )
        writer = self._writers[key]
        writer.seen = now
        return writer

    def idle(self, now: float) -> list[int]:
        return [key for key, writer in self._writers.items() if now - writer.seen > IDLE_SECONDS]

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._writers.pop(key, None)
