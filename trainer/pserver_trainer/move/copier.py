"""Carries the rows of frozen views to the new shards: all of them at first, and after that what has changed."""

from collections import deque
from collections.abc import Callable, Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import encode_chosen

from ..protocol.shards import Message, Op, Shards, unshared
from ..protocol.tables import sections_of
from ..protocol.views import Piece, View, Wanted
from .target import shares_of


class Copier:
    """The filler of shards that are ARRIVING. After a pass that fails, the next one makes up for it."""

    def __init__(self, new: Shards, move: int, count_rows: Callable[[int], object]) -> None:
        self._new, self._move, self._count_rows = new, move, count_rows
        self._carries = 0
        self._cursors: dict[str, str] = {}
        """For each table that the new shards have in full, the moment up to which they have its changes."""
        self._specs: dict[str, TableSpec] = {}
        """Those of the tables that the new shards have, in full or not."""

    @property
    def wanted(self) -> Wanted:
        """The view for the next pass."""
        return Wanted(track=True, since=dict(self._cursors), with_expired=True, hurried=True)

    def copy(self, view: View, between: Callable[[], Op[None]]) -> Op[int]:
        """One pass. Returns the bytes of its rows."""
        yield from self._set_tables(view)
        size = 0
        while not view.is_read:
            yield from between()
            pieces = yield from view.read(unshared)
            yield from self._send(pieces)
            size += sum(array.nbytes for piece in pieces for array in piece.records.values())
            self._count_rows(sum(len(piece.records.get("values", ())) for piece in pieces))
        self._cursors = {name: table.cursor for name, table in view.tables.items()}
        return size

    def give_state(self, state: pb.Carry.State) -> Op[None]:
        yield from self._new.ask(self._new.each(carry=self._carry(state=state)))

    def _set_tables(self, view: View) -> Op[None]:
        count = self._new.count
        shares = {
            name: shares_of(list(sections_of(view.infos, name).values()), count) for name in view.tables
        }
        for name, listed in shares.items():
            for share in listed:
                share.steps, share.moved = view.tables[name].steps, True
        specs = {name: TableSpec.from_message(listed[0].spec) for name, listed in shares.items()}
        self._cursors = {
            name: self._cursors[name] for name, table in view.tables.items() if table.changes_only
        }
        # A table that comes whole must start empty, since the view does not say which rows it has lost. A dense one in
        # memory need not: all its rows are written again, and making it anew might outlast the view.
        overwritten = {
            name for name, spec in specs.items() if not spec.grows and spec == self._specs.get(name)
        }
        if self._specs.keys() - (kept := self._cursors.keys() | overwritten):
            yield from self._list_tables([shares[name] for name in sorted(kept)])
        self._specs = specs
        yield from self._list_tables(list(shares.values()))

    def _list_tables(self, tables: Sequence[Sequence[pb.TableInfo]]) -> Op[None]:
        messages = {}
        for shard in range(self._new.count):
            listed = pb.Carry.Tables(tables=[shares[shard] for shares in tables])
            messages[shard] = Message(pb.Request(carry_tables=self._carry(tables=listed)))
        yield from self._new.ask(messages)

    def _send(self, pieces: Sequence[Piece]) -> Op[None]:
        queues: list[deque[Message]] = [deque() for _ in range(self._new.count)]
        for table, content, removed, records in pieces:
            piece = pb.Piece(table=table, content=content, removed=removed)
            places = Placement(self._specs[table], self._new.count).split(records["ids"])
            for queue, chosen in zip(queues, places, strict=True):
                if len(chosen):
                    columns, payload = encode_chosen(records, chosen)
                    carry = self._carry(rows=pb.Carry.Rows(piece=piece, records=columns))
                    queue.append(Message(pb.Request(carry=carry), payload))
        while any(queues):
            yield from self._new.ask({shard: queue.popleft() for shard, queue in enumerate(queues) if queue})

    def _carry(self, **load: pb.Carry.Tables | pb.Carry.Rows | pb.Carry.State) -> pb.Carry:
        """Each shard must get its carries in the order in which they are made."""
        self._carries += 1
        return pb.Carry(move=self._move, number=self._carries, **load)  # type: ignore[arg-type]
