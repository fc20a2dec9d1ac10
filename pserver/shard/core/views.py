"""The frozen views that clients read. A reader that is slow or dead loses its view, so no writer waits for one."""

import secrets
from collections import deque
from collections.abc import Callable

from pserver_kernels.arrays import Indices
from pserver_proto.errors import Busy, DiskError, ViewLost

from ..tables.budget import Budget
from ..tables.table import Table
from .frozen_view import FrozenView, Piece

MAX_VIEWS = 32
KEPT_FROM_FEEDS = 8
"""Feeds of changes leave this many, since a trainer stands still while its save waits for a view."""
SILENT_SECONDS = 120.0
"""A reader that has asked for nothing for this long is taken for dead."""
FREE_BYTES = 64 << 20
"""Views may hold this much whatever room is left, since tables leave twice as much free."""
_LOOK_EVERY_BYTES = 16 << 20
_NO_MEMORY = "the shard had no memory to keep the rows that changed while it was being read"


class ClientView(FrozenView):
    """A view whose pieces are numbered, so that the last one can be asked for again."""

    def __init__(self, views: "Views", reader: int, now: float) -> None:
        super().__init__()
        self._views = views
        self.reader = reader
        self.key = secrets.randbits(63) + 1
        self.last_heard = now
        self.pieces_taken = 0
        self._last_piece: Piece | None = None

    def guard(self, copy: Callable[[Indices], None], slots: Indices) -> None:
        try:
            copy(slots)
        except MemoryError:
            self._views.end(self, _NO_MEMORY)
        except DiskError as error:
            self._views.end(self, str(error))
        self._views.keep_within_memory()

    def piece(self, number: int) -> Piece | None:
        """Numbers start at 1. An earlier one comes only from a late copy of a request, whose answer nobody reads."""
        if number == self.pieces_taken + 1:
            try:
                self._last_piece = self.take()
            except MemoryError:
                self._views.end(self, _NO_MEMORY)
                raise ViewLost(_NO_MEMORY) from None
            except DiskError as error:
                self._views.end(self, str(error))  # Going on would leave out the rows that could not be read.
                raise
            self.pieces_taken = number
        if number != self.pieces_taken:
            raise ViewLost(f"piece {number} was asked for after piece {self.pieces_taken}")
        return self._last_piece


class Views:
    """The views that clients have open on one shard, by their readers."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._open: dict[int, ClientView] = {}
        self._lost: deque[tuple[int, str]] = deque(maxlen=4 * MAX_VIEWS)
        """The keys of the views that the shard has ended, and why."""
        self._held_at_look = 0
        self.are_crowded = False
        """Whether the views hold over a quarter of what they may, so that their readers should hurry."""

    def __len__(self) -> int:
        return len(self._open)

    def open(self, reader: int, now: float, *, is_feed: bool = False) -> ClientView:
        """An empty view, in place of the reader's earlier one."""
        if (earlier := self._open.get(reader)) and earlier.pieces_taken:
            raise ViewLost("this reader has begun to read its view already")
        if earlier:
            self.end(earlier, "a late copy of the request that froze the view has replaced it")
        self.end_silent(now)
        if len(self._open) >= MAX_VIEWS - (KEPT_FROM_FEEDS if is_feed else 0):
            raise Busy(f"the shard has {len(self._open)} views open already")
        self._open[reader] = ClientView(self, reader, now)
        return self._open[reader]

    def find(self, key: int, now: float) -> ClientView:
        for view in self._open.values():
            if view.key == key:
                view.last_heard = now
                return view
        raise ViewLost(dict(self._lost).get(key, "the shard has restarted while it was being read"))

    def pieces_taken(self, reader: int) -> int:
        view = self._open.get(reader)
        return view.pieces_taken if view else 0

    def close(self, reader: int) -> None:
        if view := self._open.pop(reader, None):
            view.close()

    def end(self, view: ClientView, reason: str) -> None:
        self._lost.append((view.key, reason))
        self.close(view.reader)

    def end_silent(self, now: float) -> None:
        for view in [view for view in self._open.values() if now - view.last_heard > SILENT_SECONDS]:
            self.end(view, f"the reader asked for nothing for {SILENT_SECONDS:g} s")

    def end_those_of(self, table: Table) -> None:
        for view in [view for view in self._open.values() if view.needs(table)]:
            self.end(view, f"{table.spec} was dropped or loaded while it was being read")

    @property
    def held(self) -> int:
        """The bytes that the views take, beyond the one per row that the tables are charged for."""
        slots = [view.slots for view in self._open.values()]
        return sum(view.backlog for view in self._open.values()) + sum(slots) - max(slots, default=0)

    def keep_within_memory(self) -> None:
        """Together the views may take half of the room that the tables leave."""
        self.are_crowded = self.held > max(FREE_BYTES // 4, self._budget.room() // 8)
        while (held := self.held) > FREE_BYTES:
            if abs(held - self._held_at_look) > _LOOK_EVERY_BYTES:
                self._budget.look()
                self._held_at_look = held
            if held <= self._budget.room() // 2:
                return
            self._end_largest()

    def give_way(self) -> bool:
        """Free what a change that found no memory might use. Returns whether there was any."""
        if not (self.held > FREE_BYTES and self._budget.is_bound_by_system):
            return False
        self._end_largest()
        self._budget.look()
        return True

    def _end_largest(self) -> None:
        self.end(max(self._open.values(), key=lambda view: view.backlog + view.slots), _NO_MEMORY)
