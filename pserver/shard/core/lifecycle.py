"""The operations that bind a cluster, and that create, drop, pin and load its tables."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, JobConflict, TableConflict
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Payload, decode_records

from .state import ShardState


def on_bind(shard: ShardState, bind: pb.Bind, _: Payload) -> None:
    if len(bind.cluster) != shard.catalog.shards or bind.cluster[shard.catalog.shard] != shard.lineage:
        raise ClusterMismatch("the cluster's lineages do not have this shard in its place")
    if list(bind.cluster) == shard.cluster:
        return
    if shard.cluster and not (bind.reset and list(bind.replaces) == shard.cluster):
        raise ClusterMismatch("the shard belongs to another cluster")
    shard.log(bind=bind)
    shard.cluster = list(bind.cluster)
    if bind.reset:
        shard.abandon_frozen_view()
        for table in shard.catalog:
            shard.catalog.drop(table.spec.name)
        shard.rounds.replace(pb.Job(run=shard.rounds.job.run + 1))
        shard.needs_load = True


def _is_current(request: pb.CreateTable | pb.DropTable, generation: int) -> bool:
    return not request.HasField("generation") or request.generation >= generation


def on_create_table(shard: ShardState, create: pb.CreateTable, _: Payload) -> None:
    spec, info = TableSpec.from_message(create.spec), pb.TableInfo(spec=create.spec)
    if existing := shard.catalog.find(spec.name):
        if difference := existing.spec.differences(spec, shard.catalog.shards):
            raise TableConflict(f"{spec} exists with another spec: {difference}")
        return
    if not _is_current(create, shard.catalog.generation):
        raise TableConflict(f"{spec} was not created, as tables were dropped meanwhile; try again")
    shard.check_loaded()
    shard.catalog.check_fit([info])
    if not create.check_only:
        table = shard.catalog.build(info)
        shard.log(create_table=create)
        shard.catalog.put(table)


def on_drop_table(shard: ShardState, drop: pb.DropTable, _: Payload) -> None:
    table = shard.catalog.find(drop.name)
    if table and _is_current(drop, table.generation):
        shard.check_writable()
        if any(change.table is table for held in shard.rounds.held.values() for change in held.changes):
            raise JobConflict(f"{table.spec} is part of a step that is under way")
        shard.log(drop_table=drop, essential=True)
        shard.abandon_frozen_view()
        shard.catalog.drop(drop.name)
        shard.rounds.forget_assigns(drop.name)
    elif _is_current(drop, shard.catalog.generation):
        shard.log(drop_table=drop, essential=True)
        shard.catalog.generation += 1  # A CreateTable may still be on its way.


def on_pin(shard: ShardState, pin: pb.Pin, _: Payload) -> None:
    shard.holds.pin(pin.lease, pin.seconds, shard.now)


def on_begin_load(shard: ShardState, begin: pb.BeginLoad, _: Payload) -> None:
    if begin.load and begin.load == shard.load and not begin.check_only:
        return
    shard.catalog.check_fit(begin.tables)
    if begin.check_only:
        return
    if begin.load <= shard.load:
        raise JobConflict("another load has begun since this one")
    shard.check_writable()
    if begin.HasField("member"):
        shard.rounds.check_member(begin.member)
        if not shard.rounds.job.loading:
            raise ValueError("a member may begin a load only after a LOAD round")
    else:
        shard.rounds.check_replaceable(begin.job)
    tables = [shard.catalog.to_load(info) for info in begin.tables]
    shard.log(begin_load=begin)
    shard.abandon_frozen_view()
    if not begin.HasField("member"):
        shard.rounds.replace(begin.job)
    shard.load = begin.load
    for table, info in zip(tables, begin.tables, strict=True):
        table.clear(info.steps, begin.load)
        shard.catalog.put(table)
    shard.holds.loader_seen(shard.now)


def _check_loader(shard: ShardState, load: int) -> None:
    if not load or load != shard.load:
        raise JobConflict("another load has begun since this one")
    shard.holds.loader_seen(shard.now)


def on_restore(shard: ShardState, restore: pb.Restore, payload: Payload) -> None:
    _check_loader(shard, restore.load)
    table, records = shard.catalog.get(restore.table), decode_records(restore.records, payload)
    if not table.load or table.load != restore.load:
        raise JobConflict(f"{table.spec} is not being loaded")
    shard.check_backlog()
    table.check_restorable(records)
    shard.catalog.make_room({table: [records["ids"]]}, counting="counts" in records)
    shard.log(payload, restore=restore)
    table.restore(records)
    shard.catalog.recount([table])


def on_end_load(shard: ShardState, end: pb.EndLoad, _: Payload) -> None:
    _check_loader(shard, end.load)
    shard.log(end_load=end, essential=True)
    shard.needs_load = False
    for table in shard.catalog:
        table.load = 0 if table.load == end.load else table.load
