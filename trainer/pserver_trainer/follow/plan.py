"""Decides what is to happen to each serving table.

Each round that names a table leaves the source's **origin**, a hash of its lineages, as that table's fingerprint in
the serving job. So a follower that has just started can tell a table that the source has dropped from one that the
source has never had.
"""

import dataclasses
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.optimizers import SGD
from pserver_proto.tables.spec import TableSpec

from ..protocol.session import fingerprint_of
from ..protocol.views import View


def origin_of(lineages: Sequence[int]) -> int:
    return fingerprint_of(struct.pack(f"<{len(lineages)}Q", *lineages))


def serving_spec(spec: TableSpec, shards: int, has_disk_tier: bool) -> TableSpec:
    """Plain SGD has no state. `expire_after` keeps a table sparse, and never acts where there are no steps."""
    fits = spec.sections is not None and len(spec.sections) == shards
    tier = spec.tier if has_disk_tier else "memory"
    return dataclasses.replace(spec, optimizer=SGD(), sections=spec.sections if fits else None, tier=tier)


class Served:
    """What the serving shards hold."""

    def __init__(self, infos: Sequence[pb.ShardInfo]) -> None:
        self.infos, self.shards = infos, len(infos)
        self.has_disk_tier = all(info.has_disk_tier for info in infos)
        self.step = infos[0].job.step
        self.origins = {noted.table: noted.marks[0] for noted in infos[0].job.recent if noted.table}
        self.sections: dict[str, list[pb.TableInfo]] = {}
        for info in infos:
            for table in info.tables:
                self.sections.setdefault(table.spec.name, []).append(table)
        self.unreadable = {
            name
            for name, sections in self.sections.items()
            if len(sections) < self.shards or any(section.load for section in sections)
        }
        """The tables that a load or a drop has left unfinished."""
        self.needs_load = any(info.needs_load or info.load != infos[0].load for info in infos)
        """Whether only a load, even one of no tables, makes the shards fit for readers again."""

    def to_keep(self, view: View, origin: int) -> set[str]:
        """The tables that must stay as they are, since the source has nothing to put in their place."""
        written = {table.spec.name for info in view.infos for table in info.tables if table.written}
        kept = set()
        for name in self.sections.keys() - self.unreadable:
            if name not in view.tables:
                if self.origins.get(name) != origin:
                    kept.add(name)
            # A trainer whose shards have come back empty creates its tables before it loads its checkpoint.
            elif name not in written and self.origins.get(name, origin) != origin:
                kept.add(name)
        return kept


@dataclass
class Plan:
    """The way to one view. Tables are dropped, then one round changes those that stay, and then the rest are loaded."""

    specs: dict[str, TableSpec]
    """The serving spec of each table of the view."""
    drop: list[str] = field(default_factory=list)
    tag: list[str] = field(default_factory=list)
    load: list[str] = field(default_factory=list)


def make_plan(view: View, served: Served, kept: set[str], *, load_all: bool) -> Plan:
    plan = Plan(
        {
            name: serving_spec(table.spec, served.shards, served.has_disk_tier)
            for name, table in view.tables.items()
        }
    )
    plan.drop = sorted(served.sections.keys() - plan.specs.keys() - kept)
    for name, spec in plan.specs.items():
        present = [TableSpec.from_message(section.spec) for section in served.sections.get(name, ())]
        if not present:
            plan.load.append(name)
        elif any(dataclasses.replace(each, tag=None).differences(spec, served.shards) for each in present):
            plan.drop.append(name)
            plan.load.append(name)
        elif name in served.unreadable:
            plan.load.append(name)
        elif any(each.tag not in (None, spec.tag) for each in present):
            # Only a load replaces a tag, and a round for the other tables would leave this one a step behind.
            load_all = True
        elif any(each.tag != spec.tag for each in present):
            plan.tag.append(name)
    if load_all:
        plan.load, plan.tag = list(plan.specs), []
    if len(plan.load) < len(plan.specs):
        # Some shards may still serve an unfinished table, which the round would leave a step behind.
        plan.drop = sorted(served.unreadable.union(plan.drop))
    return plan
