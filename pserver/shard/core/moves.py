"""The operations of a move: the stages of old and new shards, and what the mover carries to the new ones."""

import dataclasses

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, InvalidValue, JobConflict
from pserver_proto.formats.row_files import check_contents
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, Records, decode_records

from ..tables.table import Table, Use
from . import reads
from .rounds import AcceptedPart, Rounds
from .shard import Change, ShardCore


def check_move(shard: ShardCore, move: pb.Move, _: Payload) -> Change | None:
    if not shard.move.is_step(move):
        return None
    index, shards = shard.catalog.shard, shard.catalog.shards
    lineages = move.targets if move.stage >= pb.Move.ARRIVING else move.sources
    if len(lineages) != shards or lineages[index] != shard.lineage:
        raise ClusterMismatch("the move's lineages do not have this shard in its place")
    is_in_use = any(True for _ in shard.catalog) or shard.rounds.running
    if move.stage == pb.Move.ARRIVING and is_in_use and shard.move.record.stage != pb.Move.ARRIVING:
        raise ClusterMismatch("it has tables or a job already, and a move needs empty shards")
    return Change(move, essential=True)


def apply_move(shard: ShardCore, move: pb.Move, _: None) -> None:
    shard.move.take(move, shard.now)
    if move.stage == pb.Move.ARRIVING:
        shard.cluster, shard.needs_load = list(move.targets), False
        _keep_only(shard, set())
        _take_state(shard, pb.Carry.State())


def describe_move(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    reads.describe(shard, request, payload, reply, allocate)
    reply.info.move.CopyFrom(shard.move.record)
    reply.info.move.SetInParent()
    for info in reply.info.tables:
        if waiting := shard.catalog.get(info.spec.name).waiting:
            info.waiting = waiting.stored
    if request.move.stage == pb.Move.PAUSED:
        reply.snapshot.writers.update(shard.writers.numbers())
    return EMPTY


def is_new_carry(shard: ShardCore, carry: pb.Carry) -> bool:
    move = shard.move.record
    if (move.number, move.stage) != (carry.move, pb.Move.ARRIVING):
        raise JobConflict("another move has begun since this one")
    return carry.number > move.carried


def check_tables(shard: ShardCore, carry: pb.Carry, _: Payload) -> Change:
    if shard.rounds.updates():
        raise JobConflict("a move cannot change the tables during a step")
    new = [info for info in carry.tables.tables if not _find_kept(shard, info)]
    shard.catalog.check_fit(new)
    return Change(carry, [shard.catalog.build(info, blank=True) for info in new])


def _find_kept(shard: ShardCore, info: pb.TableInfo) -> Table | None:
    table = shard.catalog.find_matching(dataclasses.replace(TableSpec.from_message(info.spec), tag=None))
    if table and table.load:
        raise JobConflict(f"{table.spec} is being loaded")
    if table and table.spec.expire_after and info.steps < table.steps:
        raise InvalidValue(f"{table.spec}: its count of steps cannot go back, as its rows' ages depend on it")
    return table


def apply_tables(shard: ShardCore, carry: pb.Carry, new: list[Table]) -> None:
    shard.move.record.carried = carry.number
    _keep_only(shard, {info.spec.name for info in carry.tables.tables})
    for table in new:
        shard.catalog.put(table)
    for info in carry.tables.tables:
        shard.catalog.get(info.spec.name).take_counts(info)


def _keep_only(shard: ShardCore, names: set[str]) -> None:
    for name in {table.spec.name for table in shard.catalog} - names:
        shard.end_views_of([name])
        shard.catalog.drop(name)


def check_carry(shard: ShardCore, carry: pb.Carry, payload: Payload) -> Change:
    if carry.HasField("state"):
        return Change(carry)
    if not carry.HasField("rows"):
        raise InvalidValue("a carry has neither rows nor a state")
    piece, records = carry.rows.piece, decode_records(carry.rows.records, payload)
    table = shard.catalog.get(piece.table)
    shard.check_backlog()
    table.check_piece(piece, records)
    if not piece.removed:
        check_contents(table.spec, records, finite=False)  # A move carries whatever training has made.
        shard.catalog.make_room({table: [records["ids"]]}, Use.COUNTS if "counts" in records else Use.ROWS)
    return Change(carry, records, payload)


def apply_carry(shard: ShardCore, carry: pb.Carry, records: Records) -> None:
    shard.move.record.carried = carry.number
    if carry.HasField("state"):
        _take_state(shard, carry.state)
    else:
        take_piece(shard, carry.rows.piece, records)


def take_piece(shard: ShardCore, piece: pb.Piece, records: Records) -> None:
    """Make one piece of another shard's view part of this one's table."""
    table = shard.catalog.get(piece.table)
    if piece.removed:
        table.forget(piece.content, records["ids"])
    else:
        table.restore(records)
    shard.catalog.recount([table])


def _take_state(shard: ShardCore, state: pb.Carry.State) -> None:
    job = pb.Job()
    job.CopyFrom(state.job)
    for member in job.members:
        member.ClearField("holding")
    shard.rounds = Rounds(job)
    for rank, member in enumerate(state.job.members):
        if member.holding == pb.Part.LEAVE and shard.rounds.is_missing(rank):
            part = pb.Part(run=job.run, round=job.round, rank=rank, client=member.client, kind=pb.Part.LEAVE)
            part.attempt = member.fence
            shard.rounds.accept(AcceptedPart(part))
    shard.writers.forget(shard.writers.numbers())
    for writer, last in state.writers.items():
        shard.writers.register(writer, last, shard.now)
