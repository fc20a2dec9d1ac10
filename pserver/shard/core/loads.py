"""The operations behind checkpoints: a saver pins the shard, and a loader replaces its tables."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue, JobConflict
from pserver_proto.wire.payload import Payload, Records, decode_records

from ..tables.table import Table
from .shard import Change, ShardCore

_OVERTAKEN = "another load has begun since this one"


def check_pin(shard: ShardCore, pin: pb.Pin, _: Payload) -> Change:
    shard.leases.check_pin(pin.lease, pin.seconds, shard.now)
    return Change(pin)


def apply_pin(shard: ShardCore, pin: pb.Pin, _: None) -> None:
    shard.leases.pin(pin.lease, pin.seconds, shard.now)


def is_new_load(shard: ShardCore, begin: pb.BeginLoad) -> bool:
    return begin.check_only or not begin.load or begin.load != shard.load


def check_begin_load(shard: ShardCore, begin: pb.BeginLoad, _: Payload) -> Change | None:
    shard.catalog.check_fit(begin.tables)
    if begin.check_only:
        return None
    if begin.load <= shard.load:
        raise JobConflict(_OVERTAKEN)
    if begin.HasField("member"):
        shard.rounds.check_member(begin.member)
        if not shard.rounds.job.loading:
            raise InvalidValue("a member may begin a load only after a LOAD round")
    else:
        shard.rounds.check_replaceable(begin.job)
    return Change(begin, [shard.catalog.to_load(info) for info in begin.tables])


def apply_begin_load(shard: ShardCore, begin: pb.BeginLoad, tables: list[Table]) -> None:
    shard.abandon_frozen_view()
    if not begin.HasField("member"):
        shard.rounds.replace(begin.job)
    shard.load = begin.load
    for table, info in zip(tables, begin.tables, strict=True):
        table.clear(info.steps, begin.load)
        table.set_tag(info.spec.tag)
        shard.catalog.put(table)
    shard.leases.loader_seen(shard.now)


def is_of_this_load(shard: ShardCore, message: pb.Restore | pb.EndLoad) -> bool:
    """A repeat of either message does no harm, so it is taken as new."""
    if not message.load or message.load != shard.load:
        raise JobConflict(_OVERTAKEN)
    shard.leases.loader_seen(shard.now)
    return True


def check_restore(shard: ShardCore, restore: pb.Restore, payload: Payload) -> Change:
    table = shard.catalog.get(restore.table)
    records = decode_records(restore.records, payload)
    if table.load != restore.load:
        raise JobConflict(f"{table.spec} is not being loaded")
    shard.check_backlog()
    table.check_restorable(records)
    shard.catalog.make_room({table: [records["ids"]]}, counting="counts" in records)
    return Change(restore, records, payload)


def apply_restore(shard: ShardCore, restore: pb.Restore, records: Records) -> None:
    table = shard.catalog.get(restore.table)
    table.restore(records)
    shard.catalog.recount([table])


def check_end_load(shard: ShardCore, end: pb.EndLoad, _: Payload) -> Change:
    return Change(end, essential=True)


def apply_end_load(shard: ShardCore, end: pb.EndLoad, _: None) -> None:
    shard.needs_load = False
    for table in shard.catalog:
        if table.load == end.load:
            table.load = 0
