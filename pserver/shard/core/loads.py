"""The operations behind checkpoints: a saver pins the shard, and a loader replaces its tables."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, InvalidValue, JobConflict, OutOfSpace
from pserver_proto.limits import size_text
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, Records, decode_records

from ..tables.memory import key_on_this_machine
from ..tables.table import Table, Use
from .shard import Change, ShardCore

_OVERTAKEN = "another load has begun since this one"


def check_pin(shard: ShardCore, pin: pb.Pin, _: Payload) -> Change:
    shard.leases.check_pin(pin, shard.now)
    return Change(pin)


def apply_pin(shard: ShardCore, pin: pb.Pin, _: None) -> None:
    shard.leases.pin(pin, shard.now)


def is_new_load(shard: ShardCore, begin: pb.BeginLoad) -> bool:
    return begin.check_only or not begin.load or begin.load != shard.load


def check_begin_load(shard: ShardCore, begin: pb.BeginLoad, _: Payload) -> Change | None:
    alone = begin.check_only and begin.after_reset
    shard.catalog.check_fit(begin.tables, alone=alone)
    present = [] if alone else [shard.catalog.find_to_load(info, begin.check_only) for info in begin.tables]
    if begin.check_only:
        if shard.journal and begin.log_bytes > (room := shard.journal.room()):
            raise OutOfSpace(
                f"the load would write {size_text(begin.log_bytes)} to its disk, which has {size_text(room)} left"
            )
        return None
    if begin.load <= shard.load:
        raise JobConflict(_OVERTAKEN)
    if begin.HasField("member"):
        shard.rounds.check_member(begin.member)
        if not shard.rounds.job.loading:
            raise InvalidValue("a member may begin a load only after a LOAD round")
    else:
        shard.rounds.check_replaceable(begin.job)
    pairs = zip(present, begin.tables, strict=True)
    return Change(begin, [table or shard.catalog.build(info, blank=True) for table, info in pairs])


def describe_fit(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, __: Allocate) -> Payload:
    if (begin := request.begin_load).check_only:
        reply.fit.growth = shard.catalog.growth(begin.tables, alone=begin.after_reset)
        reply.fit.pools.update(shard.catalog.budget.room_by_pool())
        if shard.catalog.disk:
            reply.fit.file_growth = sum(map(shard.catalog.file_growth, begin.tables))
            reply.fit.disk = key_on_this_machine(shard.catalog.disk.folder.device)
            reply.fit.disk_room = shard.catalog.disk.folder.free_bytes()
    return EMPTY


def apply_begin_load(shard: ShardCore, begin: pb.BeginLoad, tables: list[Table]) -> None:
    shard.end_views_of(info.spec.name for info in begin.tables)
    if not begin.HasField("member"):
        shard.rounds.replace(begin.job)
    shard.load = begin.load
    for table, info in zip(tables, begin.tables, strict=True):
        table.begin_load(begin.load, info)
        shard.catalog.put(table)
    shard.leases.loader_seen(shard.now)


def is_of_this_load(shard: ShardCore, message: pb.Restore | pb.RestoreFiles | pb.EndLoad) -> bool:
    """A repeat of any of these messages does no harm, so it is taken as new."""
    if not message.load or message.load != shard.load:
        raise JobConflict(_OVERTAKEN)
    shard.leases.loader_seen(shard.now)
    return True


def admit_files(shard: ShardCore, request: pb.Request, *_: object) -> Payload:
    is_of_this_load(shard, request.restore_files)
    return EMPTY


def check_restore(shard: ShardCore, restore: pb.Restore, payload: Payload) -> Change:
    table = shard.catalog.get(restore.table)
    records = decode_records(restore.records, payload)
    if table.load != restore.load:
        raise JobConflict(f"{table.spec} is not being loaded")
    shard.check_backlog()
    table.check_restorable(records)
    if not restore.from_file:
        table.traffic["restore"].received(len(records["ids"]), len(payload))
    shard.catalog.make_room({table: [records["ids"]]}, Use.COUNTS if "counts" in records else Use.ROWS)
    return Change(restore, records, payload)


def wait_for_snapshot(shard: ShardCore, _: pb.Restore | pb.Carry, refusal: Exception) -> None:
    """The rows were found to fit. A snapshot that has taken their space since will end or fail, and give it back."""
    if isinstance(refusal, OutOfSpace) and shard.frozen_view:
        raise Busy(str(refusal))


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
            table.end_load()
            shard.catalog.recount([table])
