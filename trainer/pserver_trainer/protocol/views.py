"""Reading whole tables, or what has changed in them, as they were at one step."""

import base64
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import DecodeError

from pserver_kernels.errors import BadType, BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, ViewLost
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records, decode_records

from .shards import Answer, Answers, Lend, Message, Op, Shards, infos_of, random_id
from .tables import no_table, sections_of

_SHARDS_AT_ONCE = 4
_TRIES_FOR_WHOLE_PUSHES = 8


@dataclass(frozen=True)
class Wanted:
    """What a view is to hold. `Freeze` in shard.proto explains the options."""

    names: Sequence[str] | None = None
    values_only: bool = False
    count: bool = False
    track: bool = False
    since: Mapping[str, str] = field(default_factory=dict)
    """A cursor for each table whose changes are enough."""
    written_only: bool = False
    with_expired: bool = False
    hurried: bool = False
    """As in `ReadView`."""

    @property
    def leaves_out_unwritten(self) -> bool:
        return self.written_only or not self.values_only


class ViewedTable(NamedTuple):
    """A table as a view has it. `rows` may include some that have expired, unless they were counted."""

    spec: TableSpec
    steps: int
    rows: int
    changes_only: bool = False
    cursor: str = ""
    written_only: bool = False
    """Whether the table is dense, and the view leaves out the rows that have never been written."""


class Piece(NamedTuple):
    """Some of one table's rows or waiting counts, or the ids of some that are `removed`. The taker may keep it."""

    table: str
    content: "pb.Scan.Content"
    removed: bool
    records: Records


class View:
    """Tables at one step, to be read once. `infos` is what the shards said of themselves at that step."""

    def __init__(self, shards: Shards, infos: Sequence[pb.ShardInfo], wanted: Wanted) -> None:
        self.shards, self.infos = shards, infos
        self.step = infos[0].job.step
        self.tables = {
            name: _viewed(sections, wanted) for name, sections in _whole_tables(infos, wanted.names).items()
        }

    @property
    def is_read(self) -> bool:
        raise NotImplementedError

    def read(self, lend: Lend) -> Op[list[Piece]]:
        """The next few pieces, in no set order. There may be none even though more follow."""
        raise NotImplementedError


class FrozenView(View):
    """A view that each shard keeps while writes go on. Reading it raises ViewLost if one of them has ended it."""

    def __init__(self, shards: Shards, answers: Answers, wanted: Wanted) -> None:
        super().__init__(shards, infos_of(answers), wanted)
        views = [answers[shard].reply.view for shard in range(shards.count)]
        for name, table in self.tables.items():
            sections = [view.tables[name] for view in views]
            self.tables[name] = table._replace(
                rows=sum(section.rows for section in sections),
                changes_only=all(section.changes_only for section in sections),
                cursor=_cursor_text([section.moment for section in sections]),
            )
        self.keys = [view.key for view in views]
        self._unread = deque(
            (shard, pb.ReadView(key=view.key, piece=1, hurried=wanted.hurried))
            for shard, view in enumerate(views)
        )

    @property
    def is_read(self) -> bool:
        return not self._unread

    def read(self, lend: Lend) -> Op[list[Piece]]:
        # The shards take turns, so that none has to keep its copies for long.
        asked = dict(self._unread.popleft() for _ in range(min(len(self._unread), _SHARDS_AT_ONCE)))
        # An empty buffer that is shared asks for the reply to come the same way.
        answers = yield from self.shards.ask(
            {shard: Message(pb.Request(read_view=wanted), lend(shard, 0)) for shard, wanted in asked.items()}
        )
        pieces = []
        for shard, wanted in asked.items():
            given = answers[shard].reply.piece
            if given.table in self.tables:
                pieces.append(Piece(given.table, given.content, given.removed, records_of(answers[shard])))
            if not given.last:
                wanted.piece += 1
                self._unread.append((shard, wanted))
        return pieces

    def save(self, folders: Sequence[str]) -> Op[list[pb.SavedFile]]:
        """In place of `read`: every shard writes its next few pieces, into its path for one folder below its root."""
        asked = {
            s: pb.SaveView(key=each.key, piece=each.piece, folder=folders[s]) for s, each in self._unread
        }
        answers = yield from self.shards.ask(
            {s: Message(pb.Request(save_view=each)) for s, each in asked.items()}
        )
        replies = {shard: answers[shard].reply for shard in asked}
        for shard, reply in replies.items():
            if not reply.HasField("piece"):  # Its empty answer must not pass for the end of its rows.
                raise ViewLost(f"{self.shards.name(shard)} has been replaced by one that is too old")
        self._unread = deque(
            (shard, pb.ReadView(key=asked[shard].key, piece=reply.cursor))
            for shard, reply in replies.items()
            if not reply.piece.last
        )
        return [saved for reply in replies.values() for saved in reply.saved if saved.table in self.tables]


class HeldView(View):
    """The tables themselves, while a lease makes writers wait. It needs no memory, and release 1's shards serve it."""

    def __init__(self, shards: Shards, infos: Sequence[pb.ShardInfo], wanted: Wanted, lease: int) -> None:
        super().__init__(shards, infos, wanted)
        self._lease = lease
        contents = [pb.Scan.VALUES] if wanted.values_only else [pb.Scan.ROWS, pb.Scan.WAITING]
        self._unread = {
            shard: deque(
                pb.Scan(table=name, content=content, written_only=table.written_only)
                for name, table in self.tables.items()
                for content in contents
            )
            for shard in range(shards.count if self.tables else 0)
        }

    @property
    def is_read(self) -> bool:
        return not self._unread

    def read(self, lend: Lend) -> Op[list[Piece]]:
        # Every shard hears from the lease, also one that has nothing more to send.
        messages, asked = self.shards.each(lease=self._lease), list(self._unread)[:_SHARDS_AT_ONCE]
        for shard in asked:
            messages[shard] = Message(
                pb.Request(lease=self._lease, scan=self._unread[shard][0]), lend(shard, 0)
            )
        answers = yield from self.shards.ask(messages)
        pieces = []
        for shard in asked:
            scans, records = self._unread[shard], records_of(answers[shard])
            if len(records.get("ids", ())):
                pieces.append(Piece(scans[0].table, scans[0].content, False, records))
            scans[0].cursor = answers[shard].reply.cursor
            if not scans[0].cursor:
                scans.popleft()
            if not scans:
                del self._unread[shard]
        return pieces


def _viewed(sections: Sequence[pb.TableInfo], wanted: Wanted) -> ViewedTable:
    spec = TableSpec.from_message(sections[0].spec)
    written_only = spec.is_dense and spec.on_disk and wanted.leaves_out_unwritten
    rows = sum(section.disk.rows if written_only else section.rows for section in sections)
    return ViewedTable(spec, max(section.steps for section in sections), rows, written_only=written_only)


def records_of(answer: Answer) -> Records:
    reply, payload = answer
    return decode_records(reply.records, payload.copy() if reply.in_lane else payload)


class Reader:
    """One use of the shards' frozen views. It has one at a time, and must be closed however that ends."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._id = random_id()

    def freeze(self, wanted: Wanted) -> Op[FrozenView | None]:
        """None means that some shard is too old for views."""
        freeze = pb.Freeze(
            reader=self._id,
            tables=wanted.names,
            values_only=wanted.values_only,
            track=wanted.track,
            count=wanted.count,
            written_only=wanted.written_only,
            with_expired=wanted.with_expired,
        )
        for name, cursor in wanted.since.items():
            check_cursor(cursor, f"table {name!r}")
        since = {name: _moments(cursor) for name, cursor in wanted.since.items()}
        since = {name: moments for name, moments in since.items() if len(moments) == self._shards.count}
        tries = _TRIES_FOR_WHOLE_PUSHES
        while True:
            messages = self._shards.each(freeze=freeze)
            for shard, message in messages.items():
                for name, moments in since.items():
                    message.request.freeze.since[name].CopyFrom(moments[shard])
            answers = yield from self._shards.read(messages)
            views = [answer.reply.view for answer in answers.values()]
            if not all(view.key for view in views):
                return None
            tries -= 1
            # A table's changes are of no use unless every shard knows its own.
            if partly := [n for n in since if len({view.tables[n].changes_only for view in views}) > 1]:
                since = {name: moments for name, moments in since.items() if name not in partly}
            elif tries <= 0 or _have_whole_pushes(infos_of(answers), wanted.names):
                return FrozenView(self._shards, answers, wanted)

    def freeze_on(self, shards: Shards, wanted: Wanted) -> Op[FrozenView | None]:
        """As `freeze`, on shards that the cluster may have moved to since this reader was made."""
        self._shards = shards
        return (yield from self.freeze(wanted))

    def close(self) -> Op[None]:
        yield from self._shards.ask(self._shards.each(close_view=pb.CloseView(reader=self._id)), check=False)


def hold(shards: Shards, wanted: Wanted, lease: int) -> Op[HeldView]:
    """Call it within `Shards.pinned`. Rows are counted exactly only for a single table."""
    counted = wanted.names[0] if wanted.count and wanted.names else ""
    return HeldView(shards, (yield from shards.describe(count=counted)), wanted, lease)


def _have_whole_pushes(infos: Sequence[pb.ShardInfo], names: Sequence[str] | None) -> bool:
    """Asynchronous pushes have no rounds. One that has reached only some shards shows in the counts of steps."""
    steps: dict[str, int] = {}
    return all(
        steps.setdefault(table.spec.name, table.steps) == table.steps
        for info in infos
        for table in info.tables
        if names is None or table.spec.name in names
    )


def _whole_tables(
    infos: Sequence[pb.ShardInfo], names: Sequence[str] | None
) -> dict[str, list[pb.TableInfo]]:
    """The sections of these tables, or of all. A table that is still being created is left out."""
    if any(info.needs_load for info in infos):
        raise CheckpointError(
            "the shards have lost their tables, so there is nothing to read; load a checkpoint"
        )
    tables = {}
    for name in sorted(
        {table.spec.name for info in infos for table in info.tables} if names is None else names
    ):
        found = list(sections_of(infos, name).values())
        if len(found) == len(infos):
            tables[name] = found
        elif any(table.written for table in found):
            raise CheckpointError(f"table {name!r} is on only some shards; drop it, or load a checkpoint")
        elif names is not None:
            raise no_table(infos, name)
    return tables


def _cursor_text(moments: Sequence[pb.Moment]) -> str:
    return base64.urlsafe_b64encode(pb.Cursor(shards=moments).SerializeToString()).decode()


def _moments(cursor: str) -> Sequence[pb.Moment]:
    try:
        return pb.Cursor.FromString(base64.b64decode(cursor.strip(), b"-_", validate=True)).shards
    except (ValueError, DecodeError):
        return []


def check_cursor(cursor: object, subject: str) -> None:
    if not isinstance(cursor, str):
        raise BadType(f"{subject}: since is a {type(cursor).__name__}, expected the text of a cursor")
    if not _moments(cursor):
        raise BadValue(
            f"{subject}: since is {cursor[:40]!r}, expected the cursor of an earlier call of changes"
        )
