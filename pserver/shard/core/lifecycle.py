"""The operations that bind shards into a cluster, and that create and drop its tables."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, JobConflict, TableConflict
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Payload

from ..tables.table import Table
from .rounds import next_count
from .shard import Change, ShardCore


def check_bind(shard: ShardCore, bind: pb.Bind, _: Payload) -> Change | None:
    if len(bind.cluster) != shard.catalog.shards or bind.cluster[shard.catalog.shard] != shard.lineage:
        raise ClusterMismatch("the cluster's lineages do not have this shard in its place")
    if list(bind.cluster) == shard.cluster:
        return None
    if shard.cluster and not (bind.reset and list(bind.replaces) == shard.cluster):
        raise ClusterMismatch("the shard belongs to another cluster")
    return Change(bind)


def apply_bind(shard: ShardCore, bind: pb.Bind, _: None) -> None:
    shard.cluster = list(bind.cluster)
    if bind.reset:
        shard.end_views_of(table.spec.name for table in shard.catalog)
        for table in shard.catalog:
            shard.catalog.drop(table.spec.name)
        shard.rounds.replace(pb.Job(run=next_count(shard.rounds.job.run)))
        shard.needs_load = True


def _is_current(request: pb.CreateTable | pb.DropTable, generation: int) -> bool:
    return not request.HasField("generation") or request.generation >= generation


def check_create(shard: ShardCore, create: pb.CreateTable, _: Payload) -> Change | None:
    spec = TableSpec.from_message(create.spec)
    if table := shard.catalog.find_matching(spec):
        gives_tag = spec.tag and not table.spec.tag and _is_current(create, table.generation)
        return Change(create) if gives_tag and not create.check_only else None
    if not _is_current(create, shard.catalog.generation):
        raise TableConflict(f"{spec} was not created, as tables were dropped meanwhile; try again")
    shard.check_loaded()
    info = pb.TableInfo(spec=create.spec)
    shard.catalog.check_fit([info], shard.spoken_for())
    return None if create.check_only else Change(create, shard.catalog.build(info))


def apply_create(shard: ShardCore, create: pb.CreateTable, new: Table | None) -> None:
    if new:
        shard.catalog.put(new)
    else:
        shard.catalog.get(create.spec.name).set_tag(create.spec.tag)


def is_new_drop(shard: ShardCore, drop: pb.DropTable) -> bool:
    table = shard.catalog.find(drop.name)
    return _is_current(drop, table.generation if table else shard.catalog.generation)


def check_drop(shard: ShardCore, drop: pb.DropTable, _: Payload) -> Change:
    table = shard.catalog.find(drop.name)
    if table and any(update.table is table for update in shard.rounds.updates()):
        raise JobConflict(f"{table.spec} is part of a step that is under way")
    return Change(drop, table, essential=True)


def apply_drop(shard: ShardCore, drop: pb.DropTable, table: Table | None) -> None:
    if table is None:
        shard.catalog.generation += 1  # A CreateTable may still be on its way.
        return
    shard.end_views_of([drop.name])
    shard.catalog.drop(drop.name)
    shard.rounds.forget_assigns(drop.name)
