"""Pulls and scans. Neither changes anything."""

from collections.abc import Callable

import numpy as np

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.limits import size_text
from pserver_proto.wire.payload import (
    Allocate,
    Payload,
    PayloadPlan,
    encode_records,
    is_half,
    number_of,
    put_halves,
    storage_of,
)

from ..tables.table import Table
from .updates import checked_ids


def pull(
    request: pb.Pull,
    payload: Payload,
    table_of: Callable[[str], Table],
    reply: pb.Reply,
    allocate: Allocate,
    limit: int,
) -> Payload:
    plan, wanted, listed = PayloadPlan(), [], reply.rows
    for rows in request.rows:
        table = table_of(rows.table)
        ids, spec, width = checked_ids(table, rows, payload), table.spec, table.form.width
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
    if plan.size > limit:
        raise OutOfSpace(f"a pull of {size_text(plan.size)} is over the limit, {size_text(limit)}")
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


def scan(request: pb.Scan, table: Table, reply: pb.Reply) -> Payload:
    table.check_spec_hash(request.layout)
    records, reply.cursor = table.scan(request.content, request.cursor)
    message, payload = encode_records(records)
    reply.records.CopyFrom(message)
    return payload
