"""The operations that only read: each fills in a reply, and returns its payload."""

import numpy as np

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue, OutOfSpace
from pserver_proto.limits import MAX_PULLED_TABLES, size_text
from pserver_proto.wire.payload import (
    EMPTY,
    Allocate,
    Payload,
    PayloadPlan,
    encode_records,
    is_half,
    number_of,
    put_halves,
    storage_of,
)

from .shard import ShardCore
from .updates import checked_ids


def pull(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    plan = PayloadPlan()
    wanted = []
    listed = reply.rows
    if len(request.pull.rows) > MAX_PULLED_TABLES:
        raise InvalidValue(
            f"a pull lists {len(request.pull.rows)} tables, over the limit of {MAX_PULLED_TABLES}"
        )
    for rows in request.pull.rows:
        table = shard.usable(rows.table)
        ids = checked_ids(table, rows, payload)
        spec, width = table.spec, table.form.width
        number = rows.number if is_half(rows.number) else number_of(spec.precision)
        storage = storage_of(number)
        at = plan.place(len(ids) * width * storage.itemsize)
        listed.add(
            table=spec.name,
            count=len(ids),
            values_at=at,
            number=number,
            complex=width > spec.dim,
            dim=spec.dim,
        )
        wanted.append((table, ids, at, number, storage))
    if plan.size > shard.pull_limit:
        raise OutOfSpace(f"a pull of {size_text(plan.size)} is over the limit, {size_text(shard.pull_limit)}")
    result = plan.allocate(allocate)
    for table, ids, at, number, storage in wanted:
        out = np.ndarray((len(ids), table.form.width), storage, result, at)
        if is_half(number):
            exact = np.empty(out.shape, table.form.dtype)
            table.pull(ids, exact)
            put_halves(exact, number, out, table.spec)
        else:
            table.pull(ids, out)
    return result


def scan(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, allocate: Allocate) -> Payload:
    table = shard.usable(request.scan.table)
    table.check_spec_hash(request.scan.layout)
    records, cursor = table.scan(request.scan.content, request.scan.cursor)
    message, piece = encode_records(records)
    reply.records.CopyFrom(message)
    reply.cursor = cursor
    if not request.in_lane:
        return piece
    shared = allocate(len(piece))
    shared[:] = piece
    return shared


def describe(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, __: Allocate) -> Payload:
    shard.describe(reply.info, request.describe.count, request.describe.only)
    reply.info.leases = shard.leases.in_force(shard.now)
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
