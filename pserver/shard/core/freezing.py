"""The operations by which a client opens a frozen view, reads it and closes it. None of them is logged."""

import contextlib
from typing import NamedTuple

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue
from pserver_proto.limits import MAX_TABLES
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from ..tables.table import Table
from .frozen_view import Piece
from .reads import answer_with, describe
from .shard import ShardCore
from .views import ClientView


def freeze(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    wanted = request.freeze
    if len(wanted.tables) > MAX_TABLES:
        raise InvalidValue(f"a view lists {len(wanted.tables)} tables, over the limit of {MAX_TABLES}")
    names = set(wanted.tables)
    tables = [table for table in shard.catalog if table.spec.name in names or not names]
    for table in tables:
        shard.check_loaded(table)
    describe(shard, request, payload, reply, allocate)
    view = shard.views.open(wanted.reader, shard.now, is_feed=wanted.values_only and wanted.track)
    try:
        for table in tables:
            add_table(shard, view, table, wanted, reply.view.tables[table.spec.name])
    except BaseException:
        shard.views.close(wanted.reader)
        raise
    shard.views.keep_within_memory()
    reply.view.key = view.key
    return EMPTY


def add_table(
    shard: ShardCore, view: ClientView, table: Table, wanted: pb.Freeze, given: pb.View.Table
) -> None:
    since = wanted.since.get(table.spec.name, pb.Moment())
    sections = [
        (table.rows, pb.Scan.VALUES if wanted.values_only else pb.Scan.ROWS, since.rows, given.moment.rows)
    ]
    if table.waiting and not wanted.values_only:
        sections.append((table.waiting, pb.Scan.WAITING, since.waiting, given.moment.waiting))
    given.changes_only = all(slot_map.knows_changes(version) for slot_map, _, version, _ in sections)
    given.rows = table.rows.count(table.steps) if wanted.count else table.rows.stored
    for slot_map, content, version, present in sections:
        if wanted.track and not slot_map.history:
            with contextlib.suppress(MemoryError), shard.catalog.budget.keeping_spare():
                slot_map.start_history()
        if slot_map.history:
            present.CopyFrom(slot_map.history.version(table.steps))
        view.add(table, content, version if given.changes_only else None, with_expired=wanted.with_expired)
    if table.implied_rows and wanted.values_only and not wanted.written_only:
        given.rows = table.implied_rows
        if not given.changes_only:
            view.add_unwritten(table)


def read_view(
    shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    view = shard.views.find(request.read_view.key, shard.now)
    piece = view.piece(request.read_view.piece)
    reply.piece.last = view.is_read
    if not (piece and piece.batches):
        return EMPTY
    reply.piece.table, reply.piece.content, reply.piece.removed = piece.table, piece.content, piece.removed
    records = piece.joined()
    result = answer_with(records, request, reply, allocate)
    if table := shard.catalog.find(piece.table):
        table.traffic["scan"].sent(len(records["ids"]), len(result))
    return result


def admit_save(shard: ShardCore, request: pb.Request, *_: object) -> Payload:
    shard.views.find(request.save_view.key, shard.now)
    return EMPTY


class Taken(NamedTuple):
    """A piece that the shard is to write itself. It shares no memory with the tables."""

    piece: Piece | None
    spec: TableSpec | None
    last: bool


def take_piece(shard: ShardCore, key: int, number: int, now: float) -> Taken:
    view = shard.views.find(key, now)
    piece = view.piece(number)
    table = shard.catalog.find(piece.table) if piece else None
    return Taken(piece, table.spec if table else None, view.is_read)


def close_view(shard: ShardCore, request: pb.Request, *_: object) -> Payload:
    shard.views.close(request.close_view.reader)
    return EMPTY
