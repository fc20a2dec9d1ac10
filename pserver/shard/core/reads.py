"""The operations that only read: each fills in a reply, and returns its payload."""

import contextlib

import numpy as np

from pserver_kernels.arrays import Indices, aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue, OutOfSpace, ViewLost
from pserver_proto.limits import MAX_PULLED_TABLES, size_text
from pserver_proto.wire.payload import (
    EMPTY,
    HALVES,
    Allocate,
    Payload,
    PayloadPlan,
    Records,
    encode_records,
    ids_of,
    is_half,
    number_of,
    put_halves,
    storage_of,
)

from ..tables.scans import is_in_slot_order, scan_piece
from ..tables.table import Table
from .shard import ShardCore
from .updates import checked_ids

_SLOT_SPAN = 1 << 32
"""More than the slots of a table that grows."""


def pull(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    plan = PayloadPlan()
    wanted, all_places = [], []
    listed = reply.rows
    if len(request.pull.rows) > MAX_PULLED_TABLES:
        raise InvalidValue(
            f"a pull lists {len(request.pull.rows)} tables, over the limit of {MAX_PULLED_TABLES}"
        )
    for rows in request.pull.rows:
        table = shard.usable(rows.table)
        ids = checked_ids(table, rows, payload)
        spec, width = table.spec, table.form.width
        table.traffic["pull"].received(len(ids), ids.nbytes)
        number, is_rounded = _wire_number(shard, table, rows)
        storage = storage_of(number)
        given = listed.add(table=spec.name, number=number, complex=width > spec.dim, dim=spec.dim)
        if (
            rows.HasField("version")
            and (places := _changed(shard, table, ids, rows.version, given)) is not None
        ):
            given.changed_only = True
            given.ids_at = plan.place(places.nbytes)
            all_places.append((given, places))
            ids = ids[places]
        given.count = len(ids)
        given.values_at = at = plan.place(len(ids) * width * storage.itemsize)
        wanted.append((table, ids, at, number, storage, is_rounded))
    if plan.size > shard.pull_limit:
        raise OutOfSpace(f"a pull of {size_text(plan.size)} is over the limit, {size_text(shard.pull_limit)}")
    result = plan.allocate(allocate)
    for given, places in all_places:
        ids_of(given, result)[:] = places
    for table, ids, at, number, storage, is_rounded in wanted:
        out = np.ndarray((len(ids), table.form.width), storage, result, at)
        table.traffic["pull"].sent(len(ids), out.nbytes)
        if is_rounded:
            exact = np.empty(out.shape, table.form.dtype)
            table.pull(ids, exact)
            put_halves(exact, number, out, table.spec)
        else:
            table.pull(ids, out.view(table.form.stored_dtype) if is_half(number) else out)
    return result


def _wire_number(shard: ShardCore, table: Table, rows: pb.Rows) -> tuple["pb.Number", bool]:
    """The type that a pull's values travel in, and whether they must be rounded to it."""
    spec = table.spec
    if rows.as_stored and spec.storage_dtype and shard.catalog.backend.name == "cpu":
        stored = HALVES[spec.storage_dtype]
        if rows.number == stored or not is_half(rows.number):
            return stored, False
    return (rows.number, True) if is_half(rows.number) else (number_of(spec.precision), False)


def _changed(
    shard: ShardCore, table: Table, ids: Indices, known: pb.Version, given: pb.Rows
) -> Indices | None:
    """Note the table's version in `given`, and return the places of the ids to send, or None for all."""
    if table.rows.history is None:
        with contextlib.suppress(MemoryError), shard.catalog.budget.keeping_spare():
            table.rows.start_history()
    if table.rows.history:
        given.version.CopyFrom(table.rows.history.version(table.steps))
    return table.changed_since(known, ids)


def scan(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, allocate: Allocate) -> Payload:
    wanted = request.scan
    table = shard.usable(wanted.table)
    table.check_spec_hash(wanted.layout)
    start, order_bits = wanted.cursor, 0
    if is_in_slot_order(table, wanted.written_only):
        order_bits = shard.slot_order * _SLOT_SPAN
        start = wanted.cursor % _SLOT_SPAN
        if wanted.cursor and wanted.cursor != order_bits + start:
            raise ViewLost(
                f"{table.spec}: a restart or a failover has reordered the rows during the scan; scan again"
            )
    records, stop = scan_piece(table, wanted.content, start, wanted.written_only)
    reply.cursor = order_bits + stop if stop else 0
    piece = answer_with(records, request, reply, allocate)
    table.traffic["scan"].sent(len(records.get("ids", ())), len(piece))
    return piece


def inspect(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    wanted = request.inspect
    table = shard.usable(wanted.rows.table)
    ids = checked_ids(table, wanted.rows, payload)
    table.traffic["inspect"].received(len(ids), ids.nbytes)
    size = ids.nbytes + (len(ids) * table.form.state_width * table.form.dtype.itemsize if wanted.state else 0)
    if size > shard.pull_limit:
        raise OutOfSpace(
            f"{table.spec}: a read of {size_text(size)} is over the limit, {size_text(shard.pull_limit)}; "
            "ask for fewer ids at a time"
        )
    records = {"stored": table.contains(ids).astype(np.int64)} | (table.state(ids) if wanted.state else {})
    table.traffic["inspect"].sent(len(ids), size)
    return answer_with(records, request, reply, allocate)


def answer_with(records: Records, request: pb.Request, reply: pb.Reply, allocate: Allocate) -> Payload:
    message, piece = encode_records(records, allocate if request.in_lane else aligned_bytes)
    reply.records.CopyFrom(message)
    return piece


def describe(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, __: Allocate) -> Payload:
    shard.describe(reply.info, request.describe.count, request.describe.only)
    reply.info.takes_digests = True
    reply.info.takes_deletes = True
    reply.info.takes_storage_options = True
    reply.info.takes_resizes = True
    reply.info.has_disk_tier = shard.catalog.disk is not None
    for info in reply.info.tables if shard.catalog.on_disk else ():
        if use := shard.catalog.get(info.spec.name).disk_use():
            info.disk.CopyFrom(use)
    reply.info.leases = shard.leases.in_force(shard.now)
    reply.info.views = len(shard.views)
    reply.info.disk = shard.journal.disk() if shard.journal else 0
    return EMPTY


def probe_disk(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, __: Allocate) -> Payload:
    """The first rank to ask with a number decides the answer for all."""
    probe = (shard.rounds.job.run, shard.rounds.job.round, request.probe_disk.number)
    if probe > shard.newest_probe:
        shard.newest_probe = probe
        if shard.journal and shard.journal.is_full():
            shard.newest_full_probe = probe
    reply.disk_full = probe <= shard.newest_full_probe
    return EMPTY


def poll(shard: ShardCore, request: pb.Request, *_: object) -> Payload:
    """Every reply describes the round, so all that is left is to tell a rank if it has been fenced out."""
    if request.poll.client:
        shard.rounds.check_member(request.poll)
    return EMPTY
