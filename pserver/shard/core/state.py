"""What a shard knows, and the checks and the journal that every change passes through."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, ClusterMismatch, OutOfSpace, PServerError
from pserver_proto.wire.payload import EMPTY, Payload

from ..tables.catalog import Catalog
from ..tables.table import Table
from . import updates as changes
from .frozen_view import FrozenView
from .leases import Holds
from .rounds import HeldPart, Rounds
from .updates import Change
from .writers import Writers

REFUSALS = (PServerError, ValueError, TypeError, MemoryError)
"""What a check may raise."""
_MAX_BACKLOG = 128 << 20


class Journal(Protocol):
    def append(self, change: pb.Request, payload: Payload, *, essential: bool) -> None:
        """Make a change durable, or raise OutOfSpace. Essential ones may use space that is kept for them."""

    def room(self) -> int: ...


class ShardBroken(Exception):
    """The shard's state may differ from its log's, so the process must end and read the log again."""


class ShardState:
    def __init__(self, catalog: Catalog, lineage: int) -> None:
        self.catalog, self.lineage = catalog, lineage
        self.cluster: list[int] = []
        self.rounds, self.writers, self.holds = Rounds(), Writers(), Holds()
        self.load, self.needs_load = 0, False
        self.journal: Journal | None = None
        self.image: FrozenView | None = None
        self.now, self.replaying = 0.0, False
        self.acting = False
        """Whether a change is in the log but not yet in the tables."""
        self.unapplied: tuple[Change, ...] = ()
        """An accepted write. Nothing may look at the tables until it has been applied."""

    def apply_accepted(self) -> None:
        accepted, self.unapplied = self.unapplied, ()
        changes.apply(accepted, 1)
        self.recount(accepted)

    def free_memory(self) -> int:
        """What growing tables may still take, if every id of an unapplied write is new."""
        promised = sum(change.table.most_growth(len(change.ids)) for change in self.unapplied)
        return max(self.catalog.limit - self.catalog.nbytes - promised, 0)

    def log(self, data: Payload = EMPTY, *, essential: bool = False, **change: Any) -> None:
        """The point of no return: once acknowledged, the client will not send this change again."""
        if self.journal:
            try:
                self.journal.append(pb.Request(**change), data, essential=essential)
            except OutOfSpace as error:
                raise (Busy(str(error)) if essential else error) from None
        self.acting = True

    def check_loaded(self, table: Table | None = None) -> None:
        if self.needs_load or (table and table.load):
            if self.holds.loading(self.now):
                raise Busy("a checkpoint is being loaded")
            subject = table.spec if table else "the shard"
            raise ClusterMismatch(
                f"{subject} was left by a load that did not finish; load the checkpoint again"
            )

    def usable(self, name: str) -> Table:
        self.check_loaded(self.catalog.find(name))
        return self.catalog.get(name)

    def check_writable(self) -> None:
        if self.holds.pinned(self.now):
            raise Busy("a checkpoint is being saved")
        self.check_backlog()

    def check_backlog(self) -> None:
        if self.image and self.image.backlog > _MAX_BACKLOG:
            raise Busy("a snapshot is waiting for the disk")

    def prepare(self, rows: Sequence[pb.Rows], payload: Payload, *, assign: bool) -> tuple[Change, ...]:
        if len({item.table for item in rows}) < len(rows):
            raise ValueError("a write names a table twice")
        prepared = [changes.prepare(self.usable(item.table), item, payload, assign=assign) for item in rows]
        if self.catalog.growing:
            held = [change for part in self.rounds.held.values() for change in part.changes]
            groups = changes.by_table([*prepared, *held])
            self.catalog.make_room(
                {t: [c.ids for c in group] for t, group in groups.items()}, counting=not assign
            )
        return tuple(prepared)

    def prepare_part(self, part: pb.Part, payload: Payload) -> HeldPart:
        return HeldPart(part, payload, self.prepare(part.rows, payload, assign=part.kind == pb.Part.ASSIGN))

    def recount(self, applied: Iterable[Change]) -> None:
        if self.catalog.growing:
            self.catalog.recount({change.table for change in applied})

    def abandon_frozen_view(self) -> None:
        """An image would keep replaced tables in memory."""
        if self.image:
            self.image.close()
