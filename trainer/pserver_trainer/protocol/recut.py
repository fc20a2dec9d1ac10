"""Cuts a write that was on its way to some shards again, for those that their cluster has moved to."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import PayloadPlan, components_of, ids_of

from .shards import Message, Messages, Op, Shards

_Share = tuple[int, Indices, HostArray]
"""One new shard's rows of one table: their layout, their ids and their components."""


def recut(shards: Shards, sent: Messages) -> Op[Messages]:
    """The Writes or the Parts in `sent`, as one for each of `shards`. Each table keeps its place in the list."""
    if not sent:
        return {}
    first = next(iter(sent.values()))
    model = first.request
    name = "write" if model.HasField("write") else "part"
    listed = getattr(model, name).rows
    infos = (yield from shards.describe()) if listed else []
    specs = _unchanged_specs(infos, first.specs)
    shares: list[list[_Share]] = [[] for _ in range(shards.count)]
    for place, rows in enumerate(listed):
        old = [(getattr(message.request, name).rows[place], message.payload) for message in sent.values()]
        ids = np.concatenate([ids_of(*each) for each in old])
        values = np.concatenate([components_of(*each) for each in old])
        spec = specs.get(rows.table)
        layout = spec.spec_hash(shards.count) if spec else rows.layout
        for own, chosen in zip(shares, _places_by_shard(spec, ids, shards.count), strict=True):
            own.append((layout, ids[chosen], values[chosen]))
    messages = {shard: _message(model, name, own) for shard, own in enumerate(shares)}
    for message in messages.values():
        message.in_doubt = any(each.in_doubt for each in sent.values())
        message.specs = first.specs
    return messages


def _unchanged_specs(infos: Sequence[pb.ShardInfo], known: Sequence[TableSpec]) -> dict[str, TableSpec]:
    """The new shards' tables, less any that has been made again with another spec since the sender attached to it."""

    def hash_without_sections(spec: TableSpec) -> int:
        return dataclasses.replace(spec, sections=None).spec_hash(1)

    found = {table.spec.name: table.spec for info in infos for table in info.tables}
    specs = {name: TableSpec.from_message(spec) for name, spec in found.items()}
    for spec in known:
        if spec.name in specs and hash_without_sections(spec) != hash_without_sections(specs[spec.name]):
            del specs[spec.name]
    return specs


def _places_by_shard(spec: TableSpec | None, ids: Indices, shards: int) -> list[Indices]:
    """If the table has gone or changed, or lacks these ids, every shard gets them all, and so all refuse alike."""
    from pserver_proto.tables.placement import Placement  # This loads the kernels.

    if spec is None or (spec.height is not None and (ids.view(np.uint64) >= spec.height).any()):
        return [np.arange(len(ids))] * shards
    return Placement(spec, shards).split(ids)


def _message(model: pb.Request, name: str, shares: Sequence[_Share]) -> Message:
    request, plan = pb.Request(), PayloadPlan()
    write = getattr(request, name)
    write.CopyFrom(getattr(model, name))
    for rows, (layout, ids, values) in zip(write.rows, shares, strict=True):
        rows.count, rows.layout = len(ids), layout
        rows.ids_at, rows.values_at = plan.place(ids.nbytes), plan.place(values.nbytes)
    payload = plan.allocate()
    for rows, (_, ids, values) in zip(write.rows, shares, strict=True):
        ids_of(rows, payload)[:] = ids
        components_of(rows, payload)[:] = values
    return Message(request, payload)
