"""Everything that one shard knows, and the checks that its operations share."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from google.protobuf.message import Message

from pserver_kernels.arrays import Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, ClusterMismatch, InvalidValue
from pserver_proto.tables.footprint import most_growth
from pserver_proto.wire.payload import EMPTY, Payload

from ..tables.budget import UNLIMITED
from ..tables.catalog import Catalog
from ..tables.table import Table, Use
from .frozen_view import FrozenView
from .leases import Leases
from .misses import fetch_rows_of
from .move_stage import MoveStage
from .pair import Pair
from .reservations import Reservations
from .rounds import AcceptedPart, Rounds
from .updates import Update, prepare_update
from .views import Views
from .writers import Writers

_MAX_BACKLOG = 128 << 20


class Change(NamedTuple):
    """What an operation's `check` has accepted: a record for the log, and all that `apply` needs."""

    message: Message
    prepared: Any = None
    """Whatever `check` worked out, such as parsed rows or a new table. It is not logged."""
    payload: Payload = EMPTY
    essential: bool = False
    """Whether it must be logged even on a full disk, so that rounds can end and space can be freed."""
    growth: int = 0
    """The most memory that applying it can take. Only a change that is answered early needs to say."""


class FrozenShard(NamedTuple):
    """All that a snapshot will hold: the state, the open round's parts, and the tables as they were."""

    state: pb.Snapshot
    parts: list[AcceptedPart]
    view: FrozenView
    changes_only: set[str]


Apply: TypeAlias = Callable[["ShardCore", Any, Any], None]
"""Takes the shard, and a Change's `message` and `prepared`."""


class Journal(Protocol):
    """Where a shard makes its changes durable: the log, or in the simulator a list."""

    def append(self, record: pb.Request, payload: Payload, *, essential: bool) -> None:
        """Store a record, or raise OutOfSpace. An essential one may use space that is kept for it."""

    def room(self) -> int: ...

    def is_full(self) -> bool:
        """Whether it can take nothing but essential records."""

    def disk(self) -> int:
        """A number that is the same for journals that share their room."""


class ShardBroken(Exception):
    """The shard's state may differ from its log's, so the process must end and read the log again."""


def new_lineage() -> int:
    return secrets.randbits(63) + 1


class ShardCore:
    """One shard's state. `dispatch.handle` runs requests against it, one at a time."""

    def __init__(self, catalog: Catalog, lineage: int) -> None:
        self.catalog = catalog
        self.lineage = lineage
        self.cluster: list[int] = []
        """The lineage of every shard, once a client has bound them together."""
        self.slot_order = 0
        """A snapshot puts rows in other slots, and changes this. A scan's cursor carries its 32 bits."""
        self.pair = Pair(lineage)
        self.move = MoveStage()
        self.rounds = Rounds()
        self.writers = Writers()
        self.reservations = Reservations()
        self.leases = Leases()
        self.load = 0
        """The number of the newest load that has begun."""
        self.needs_load = False
        self.journal: Journal | None = None
        self.newest_probe = self.newest_full_probe = (0, 0, 0)
        """The run, round and number of the last ProbeDisk, and of the last that found the disk full."""
        self.frozen_view: FrozenView | None = None
        """That of a snapshot in progress. Unlike a client's, it makes writers wait when it falls behind."""
        self.views = Views(catalog.budget)
        self.pull_limit = UNLIMITED
        self.now = 0.0
        """The time of the request that is being handled."""
        self.newest_logged: tuple[Apply, Change] | None = None
        """The one change by which the log may be ahead of the tables."""

    def catch_up(self) -> None:
        """Bring the tables level with the log. Whatever reads the state calls this first."""
        if self.newest_logged is None:
            return
        apply, change = self.newest_logged
        self.newest_logged = None
        try:
            apply(self, change.message, change.prepared)
        except Exception as error:
            raise ShardBroken(f"a logged change could not be applied: {error!r}") from error

    def check_loaded(self, table: Table | None = None) -> None:
        if self.needs_load or (table and table.load):
            if self.leases.loader_is_alive(self.now):
                raise Busy("a checkpoint is being loaded")
            subject = table.spec if table else "the shard"
            raise ClusterMismatch(
                f"{subject} was left by a load that did not finish; load the checkpoint again"
            )

    def usable(self, name: str) -> Table:
        """The table of this name, if its rows may be read and written."""
        table = self.catalog.find(name)
        self.check_loaded(table)
        return table or self.catalog.get(name)

    def check_writable(self) -> None:
        if self.leases.hold_up_a_change(self.now, self._bytes_to_save):
            raise Busy("a checkpoint is being saved")
        self.check_backlog()

    def _bytes_to_save(self) -> int:
        """About the size of the whole cluster's tables."""
        here = sum(table.rows.end * table.form.row_bytes for table in self.catalog)
        return here * self.catalog.shards

    def check_backlog(self) -> None:
        if self.frozen_view and self.frozen_view.backlog > _MAX_BACKLOG:
            raise Busy("a snapshot is waiting for the disk")
        if (feed := self.pair.feed) and feed.holds_writers and feed.is_full:
            raise Busy("its standby is catching up")

    def prepare_updates(
        self, rows: Sequence[pb.Rows], payload: Payload, operation: str, *, assign: bool
    ) -> list[Update]:
        """Check the rows of a "write" or a "part". An assign may name a table once to delete and once to set rows."""
        if len(rows) > 1 and len({(item.table, assign and item.delete) for item in rows}) < len(rows):
            raise InvalidValue("a write names a table twice")
        updates = [
            prepare_update(self.usable(item.table), item, payload, operation, assign=assign) for item in rows
        ]
        if self.catalog.on_disk:
            fetch_rows_of(updates)
        return updates

    def make_room(self, updates: Sequence[Update], spoken_for: int | None = 0) -> int:
        """Reserve the memory for updates that will be applied together. See `Catalog.make_room`."""
        ids: dict[Table, list[Indices]] = {}
        deleted_bytes = 0
        for update in updates:
            if update.deletes:
                deleted_bytes += min(len(update.ids), update.table.rows.stored) * update.table.form.row_bytes
            else:
                ids.setdefault(update.table, []).append(update.ids)
        if deleted_bytes and self.frozen_view:
            self._check_room_for_copies(deleted_bytes)
        use = Use.STEP if updates and updates[0].gradient else Use.ROWS
        return self.catalog.make_room(ids, use, spoken_for)

    def _check_room_for_copies(self, size: int) -> None:
        """A delete needs memory only for a snapshot's copies of its rows, so it waits rather than being refused."""
        try:
            self.catalog.budget.check_working_space(size)
        except MemoryError:
            raise Busy("a snapshot must end before so many rows can be deleted") from None

    def prepare_part(self, part: pb.Part, payload: Payload) -> AcceptedPart:
        updates = self.prepare_updates(part.rows, payload, "part", assign=part.kind == pb.Part.ASSIGN)
        self.make_room_for_round(part, updates)
        return AcceptedPart(part, payload, updates)

    def make_room_for_round(self, part: pb.Part, updates: Sequence[Update] = ()) -> None:
        """Only a round with all its parts can be applied, so the last to come reserves the memory for all."""
        if not self.rounds.is_last_missing(part.rank) or _stops_updates(part):
            return
        if together := [*updates, *self.rounds.updates()]:
            self.make_room(together)

    def spoken_for(self) -> int:
        """The memory that writers have been promised, and that the open round may still take."""
        growing = [update for update in self.rounds.updates() if not update.deletes]
        in_round = sum(most_growth(update.table.spec, len(update.ids)) for update in growing)
        return in_round + self.reservations.total(self.now)

    def report(self, request: pb.Request, reply: pb.Reply) -> None:
        """Add what every reply carries: where the shard stands in its job, and how much more it can take."""
        state = reply.round
        state.load = self.load
        if self.rounds.job.run:
            brief = request.brief
            self.rounds.report(state, brief=brief, all_missing=not brief or request.HasField("poll"))
        room = UNLIMITED
        if self.catalog.growing:
            logged = self.newest_logged
            room = max(self.catalog.budget.room() - (logged[1].growth if logged else 0), 0)
        if self.catalog.on_disk and self.catalog.disk:
            room = min(room, self.catalog.disk.room())
        reply.room = min(room, self.journal.room()) if self.journal else room

    def describe(self, info: pb.ShardInfo, count: str = "", only: str = "") -> None:
        """Fill in `info`, with every table or `only` one. The rows of the table `count` are counted exactly."""
        catalog = self.catalog
        info.index, info.shards = catalog.shard, catalog.shards
        info.lineage = self.lineage
        info.cluster[:] = self.cluster
        info.device = catalog.backend.name
        info.durable = self.journal is not None
        info.load, info.needs_load = self.load, self.needs_load
        info.generation = catalog.generation
        self.rounds.describe(info.job)
        for table in filter(None, [catalog.find(only)]) if only else catalog:
            info.tables.append(table.info())
            if table.spec.name == count:
                info.tables[-1].rows = self.usable(count).count(exactly=True)

    def state(self) -> pb.Snapshot:
        """All that `thaw` takes: everything but the rows, and the parts of the open round."""
        state = pb.Snapshot(writers=self.writers.numbers(), parts=len(self.rounds.parts))
        self.describe(state.info)
        state.info.job.CopyFrom(self.rounds.job)
        self.pair.freeze(state)
        if self.move.record.number:
            state.move.CopyFrom(self.move.record)
        return state

    def freeze(self, since: Mapping[str, pb.Moment] | None = None) -> FrozenShard:
        """The present state, for a snapshot. Of a table in `since`, it has only the changes, if they are known."""
        self.catch_up()
        parts = [AcceptedPart(each.part, each.payload) for each in self.rounds.parts.values()]
        state = self.state()
        self.frozen_view = view = FrozenView()
        changes_only = set()
        for table in self.catalog:
            moment = (since or {}).get(table.spec.name, pb.Moment())
            if known := table.knows_changes(moment):
                changes_only.add(table.spec.name)
            view.add(table, pb.Scan.ROWS, moment.rows if known else None, with_expired=True)
            if table.waiting:
                view.add(table, pb.Scan.WAITING, moment.waiting if known else None, with_expired=True)
        return FrozenShard(state, parts, view, changes_only)

    def end_views_of(self, names: Iterable[str]) -> None:
        """Call this before tables are dropped or loaded, or a view would keep them in memory."""
        self.abandon_frozen_view()
        for table in filter(None, map(self.catalog.find, names)):
            self.views.end_those_of(table)

    def abandon_frozen_view(self) -> None:
        """Call this when a snapshot ends."""
        if self.frozen_view:
            self.frozen_view.close()
        self.frozen_view = None

    def thaw(self, state: pb.Snapshot, now: float, kept: Collection[str] = ()) -> None:
        """Take a snapshot's state. The caller then fills the tables, and calls `thaw_part` for each part.

        Of the tables that the shard has had, only those that are `kept` remain, with their rows.
        """
        info = state.info
        self.end_views_of(table.spec.name for table in self.catalog)
        self.lineage, self.cluster = info.lineage, list(info.cluster)
        self.slot_order = 1 + secrets.randbelow(2**32 - 1)
        self.pair.thaw(state)
        self.move.take(state.move, now)
        self.load, self.needs_load = info.load, info.needs_load
        self.rounds = Rounds(info.job)
        self.leases, self.reservations, self.writers = Leases(), Reservations(), Writers()
        self.leases.loader_seen(now)
        for writer, last in state.writers.items():
            self.writers.register(writer, last, now)
        self.catalog.thaw(info, kept)

    def thaw_part(self, part: pb.Part, payload: Payload) -> None:
        """Take back a part of the open round. Its sender is not checked, as it may have been fenced since."""
        with self.catalog.unlimited():
            self.rounds.accept(self.prepare_part(part, payload))


def _stops_updates(part: pb.Part) -> bool:
    """Whether a round with this part applies nothing, whatever the other parts are."""
    if part.kind == pb.Part.LEAVE:
        return bool(part.veto) and part.out_of_space
    return bool(part.veto) or part.kind not in (pb.Part.PUSH, pb.Part.ASSIGN)
