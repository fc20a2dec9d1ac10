"""Reads whole tables from shards that a lease holds at one step."""

from collections.abc import Callable, Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError
from pserver_proto.wire.payload import Records, decode_records

from ..protocol.shards import Lend, Message, Op, Shards
from ..protocol.tables import sections_of

_SHARDS_AT_ONCE = 4


def whole_tables(infos: Sequence[pb.ShardInfo]) -> dict[str, list[pb.TableInfo]]:
    """Each table's sections. A table that is still being created is left out."""
    if any(info.needs_load for info in infos):
        raise CheckpointError(
            "the shards have lost their tables, so there is nothing to read; load a checkpoint"
        )
    tables = {}
    for name in sorted({table.spec.name for info in infos for table in info.tables}):
        found = list(sections_of(infos, name).values())
        if len(found) == len(infos):
            tables[name] = found
        elif any(table.written for table in found):
            raise CheckpointError(f"table {name!r} is on only some shards; drop it, or load a checkpoint")
    return tables


def scan(
    shards: Shards,
    lend: Lend,
    lease: int,
    table: str,
    content: "pb.Scan.Content",
    take: Callable[[Records], None],
) -> Op[None]:
    """Hand every piece of a table to `take`, which may keep it."""
    cursors = dict.fromkeys(range(shards.count), 0)
    while cursors:
        # Every shard hears from the lease, also one that has nothing more to send.
        messages, asked = shards.each(lease=lease), list(cursors)[:_SHARDS_AT_ONCE]
        for shard in asked:
            piece = pb.Scan(table=table, content=content, cursor=cursors[shard])
            # An empty buffer that is shared asks for the reply to come the same way.
            messages[shard] = Message(pb.Request(lease=lease, scan=piece), lend(shard, 0))
        answers = yield from shards.ask(messages)
        for shard in asked:
            reply, payload = answers[shard]
            records = decode_records(reply.records, payload.copy() if reply.in_lane else payload)
            if len(records.get("ids", ())):
                take(records)
            cursors[shard] = reply.cursor
            if not reply.cursor:
                del cursors[shard]
