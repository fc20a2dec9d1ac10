"""Creating, finding, scanning and dropping tables, so that a table is on every shard or on none."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, OutOfSpace, PServerError, TableConflict, TableNotFound
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records, decode_records

from .shards import Answers, Message, Messages, Op, Shards, infos_of


def sections_of(infos: Sequence[pb.ShardInfo], name: str) -> dict[int, pb.TableInfo]:
    return {info.index: table for info in infos for table in info.tables if table.spec.name == name}


def no_table(infos: Sequence[pb.ShardInfo], name: str) -> TableNotFound:
    """The list leaves out `name`, which may be on some shards while it is created or dropped."""
    names = sorted({table.spec.name for table in infos[0].tables} - {name})
    return TableNotFound(f"there is no table {name!r}; the shards have {names[:20] or 'none'}")


def check_shards_know(shards: Shards, infos: Sequence[pb.ShardInfo], spec: TableSpec) -> None:
    """A shard that is too old for a storage option would make the table without it, and say nothing."""
    for info in infos if spec.storage_options else ():
        if not info.takes_storage_options:
            raise PServerError(
                f"{spec}: {shards.name(info.index)} is too old for {' and '.join(spec.storage_options)}; upgrade it"
            )


def open_table(shards: Shards, name: str, wanted: TableSpec | None, *, may_create: bool) -> Op[TableSpec]:
    """Find a table, or create it if `wanted` says how. Returns its spec, with the rate that was wanted."""
    started = shards.clock()
    infos = yield from shards.describe(only=name)
    while True:
        try:
            return (yield from _open(shards, infos, name, wanted, may_create))
        except TableConflict:
            # The drop of any table makes a shard refuse the creates that were under way.
            generations = [info.generation for info in infos]
            infos = yield from shards.describe(only=name)
            if (
                generations == [info.generation for info in infos]
                or shards.clock() - started > shards.step_timeout
            ):
                raise


def _open(
    shards: Shards, infos: Sequence[pb.ShardInfo], name: str, wanted: TableSpec | None, may_create: bool
) -> Op[TableSpec]:
    found = sections_of(infos, name)
    if found and len(found) < shards.count and any(table.written for table in found.values()):
        # The shards answered at different moments, so look again before calling the table damaged.
        found = sections_of((yield from shards.describe(only=name)), name)
        if found and len(found) < shards.count:
            missing = shards.name(min(set(range(shards.count)) - found.keys()))
            raise ClusterMismatch(
                f"table {name!r} is missing on {missing}; drop it again, or load a checkpoint"
            )
    stored = TableSpec.from_message(found[min(found)].spec) if found else None
    if stored and wanted and (difference := stored.differences(wanted, shards.count)):
        raise TableConflict(f"{stored} exists with another spec: {difference}")
    spec = wanted or stored
    if spec is None or (len(found) < shards.count and not may_create):
        raise no_table((yield from shards.describe()), name)
    tag = (stored and stored.tag) or (spec.tag if may_create else None)
    lacks_tag = may_create and tag and not all(table.spec.tag for table in found.values())
    if len(found) < shards.count or lacks_tag:
        yield from _create(shards, infos, dataclasses.replace(stored or spec, tag=tag))
    return dataclasses.replace(spec, tag=tag)


def _create(shards: Shards, infos: Sequence[pb.ShardInfo], spec: TableSpec) -> Op[None]:
    def creates(some: Sequence[pb.ShardInfo], *, check_only: bool = False) -> Messages:
        create = functools.partial(pb.CreateTable, spec=spec.to_message(), check_only=check_only)
        return {i.index: Message(pb.Request(create_table=create(generation=i.generation))) for i in some}

    spec.section_heights(shards.count)
    check_shards_know(shards, infos, spec)
    yield from shards.ask(creates(infos, check_only=True))
    # Of two specs that are sent at once, shard 0 picks one.
    yield from shards.ask(creates(infos[:1]))
    try:
        yield from shards.ask(creates(infos[1:]))
    except OutOfSpace:
        if len(sections_of((yield from shards.describe(only=spec.name)), spec.name)) < shards.count:
            yield from drop_table(shards, spec.name)
        raise


def drop_table(shards: Shards, name: str) -> Op[None]:
    yield from shards.settle()
    started = shards.clock()
    infos = yield from shards.describe(only=name)
    while True:
        drops = [pb.DropTable(name=name, generation=info.generation) for info in infos]
        yield from shards.ask(
            {shard: Message(pb.Request(drop_table=drop)) for shard, drop in enumerate(drops)}
        )
        # A table that another client has dropped and made again meanwhile may be too new for only some of those.
        infos = yield from shards.describe(only=name)
        if len(sections_of(infos, name)) in (0, shards.count):
            return
        if shards.clock() - started > shards.step_timeout:
            raise TableConflict(f"table {name!r} is being created again as fast as it is dropped")


def table_names(infos: Sequence[pb.ShardInfo]) -> list[str]:
    """The tables that are on every shard. One that is being created or dropped is left out."""
    return sorted(set.intersection(*({table.spec.name for table in info.tables} for info in infos)))


def read_sections(shards: Shards, name: str, *, count: bool = False) -> Op[list[pb.TableInfo]]:
    """Every shard's section of a table, at one step. With `count`, their rows are counted exactly."""
    describe = pb.Describe(count=name if count else "", only=name)
    infos = infos_of((yield from shards.read(shards.each(describe=describe))))
    if len(found := sections_of(infos, name)) < shards.count:
        raise no_table((yield from shards.describe()), name)
    return list(found.values())


def scan(
    shards: Shards,
    run: Callable[[Op[Answers]], Answers],
    name: str,
    layout: int = 0,
    *,
    written_only: bool = False,
) -> Iterator[Records]:
    """A table's ids and values, a piece at a time. Each is read by `run` when it is needed, at whatever step."""
    for shard in range(shards.count):
        piece = pb.Scan(table=name, layout=layout, written_only=written_only)
        while True:
            reply, payload = run(shards.ask(shards.each([shard], scan=piece)))[shard]
            yield decode_records(reply.records, payload)
            if not reply.cursor:
                break
            piece.cursor = reply.cursor
