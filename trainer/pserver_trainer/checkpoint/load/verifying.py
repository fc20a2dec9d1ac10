"""The proof that comes before a load: every file is checked once, by a shard if it can be, or else by the client.

A shard gives only a file's ids. Any file that it does not vouch for is read here, so a refusal is the same either way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.formats.saved_rows import only
from pserver_proto.limits import MAX_CHECKED_IDS, MAX_ROOT_FILES
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import decode_records

from ...protocol.shards import Message, Op
from ..first_rows import FirstRows
from ..manifest import SavedTable
from ..progress import progress
from ..roots import Roots
from ..source import NewerIds, Source, Stored

_MOST_ROWS = MAX_CHECKED_IDS // MAX_ROOT_FILES
"""A file with more ids is not offered to a shard, so that no request can pass the limit. No save makes one."""


class Verified(NamedTuple):
    """A file that has something to restore."""

    stored: Stored
    kept_bits: bytes
    """As `ListedFile.kept`: the rows that no newer link hides."""
    shares: dict[int, int]
    """How many of those belong to each shard that has any."""
    below_roots: bool

    @property
    def kept(self) -> HostArray | None:
        if not self.kept_bits:
            return None
        return np.unpackbits(np.frombuffer(self.kept_bits, np.uint8), count=self.stored.file.rows).view(
            np.bool_
        )


@dataclass
class TablePlan:
    """All that will be restored into one table. `rows` and `waiting` count the ids that each shard gets."""

    table: SavedTable
    target: TableSpec
    rows: Indices
    waiting: Indices
    first_rows: FirstRows
    files: list[Verified] = field(default_factory=list)


class Verifier:
    """Makes the plans of one load, and keeps them for as long as the tables' specs stay the same."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.plans: list[TablePlan] = []
        self.roots: Roots
        self._shards_read = False
        self._problem = ""

    def verify(self, targets: Sequence[TableSpec], roots: Roots) -> Op[list[TablePlan]]:
        """Refuse whatever a shard would."""
        source, self.roots = self.source, roots
        if [plan.target for plan in self.plans] != list(targets):
            self._shards_read = yield from self._do_shards_see_it()
            plans = []
            with progress("verifying", sum(map(source.most_rows, source.tables))) as bar:
                for table, target in zip(source.tables, targets, strict=True):
                    plans.append((yield from self._verify(table, target, bar.update)))
            self.plans = plans
            # Only now is it certain that the fault is not the checkpoint's.
            if self._problem:
                roots.warn(self._problem)
        return self.plans

    def _do_shards_see_it(self) -> Op[bool]:
        """Every shard must find the smallest file of the newest link."""
        stored = [
            each for table in self.source.tables for each in self.source.stored(table, with_waiting=True)
        ]
        sample = min(stored, key=lambda each: (each.link, each.file.rows), default=None)
        if not (sample and (paths := self.roots.paths(sample.folder, sample.file.file))):
            return False
        self._problem = yield from self.roots.find(paths, sample.file.checksum)
        return not self._problem

    def _paths(self, each: Stored) -> list[str]:
        may_be_offered = self._shards_read and each.file.rows <= _MOST_ROWS
        return self.roots.paths(each.folder, each.file.file) if may_be_offered else []

    def _verify(
        self, table: SavedTable, target: TableSpec, count_rows: Callable[[int], object]
    ) -> Op[TablePlan]:
        source, count = self.source, self.roots.shards.count
        stored, newer, placement = (
            source.stored(table, with_waiting=True),
            NewerIds(),
            Placement(target, count),
        )
        first_rows = FirstRows(source.as_saved(table), target)
        plan = TablePlan(table, target, np.zeros(count, np.int64), np.zeros(count, np.int64), first_rows)
        with source.checking_ids(table, stored) as add_ids:
            for batch in _batches(stored, count * MAX_ROOT_FILES) if self._shards_read else [stored]:
                vouched = yield from self._let_shards_check(table, target, batch)
                others = source.read(table, [each for i, each in enumerate(batch) if i not in vouched])
                for i, each in enumerate(batch):
                    records = {"ids": vouched[i]} if i in vouched else next(others)
                    kept = newer.not_hiding(each, records["ids"])
                    if each.removed:
                        continue
                    visible = only(kept, records)
                    if i not in vouched:
                        source.check_loadable(table, target, each, visible)
                    add_ids(visible["ids"])
                    self._add(plan, each, kept, placement.route(visible["ids"]).counts)
                    if each.content == pb.Scan.ROWS:
                        first_rows.leave_out(visible["ids"])
                        count_rows(len(visible["ids"]))
        first_rows.check_storable()
        plan.rows = first_rows.totals(plan.rows)
        return plan

    def _add(self, plan: TablePlan, each: Stored, kept: HostArray | None, counts: Indices) -> None:
        totals = plan.rows if each.content == pb.Scan.ROWS else plan.waiting
        totals += counts
        if shares := {shard: rows for shard, rows in enumerate(counts.tolist()) if rows}:
            bits = b"" if kept is None else np.packbits(kept).tobytes()
            plan.files.append(Verified(each, bits, shares, bool(self._paths(each))))

    def _let_shards_check(
        self, table: SavedTable, target: TableSpec, batch: Sequence[Stored]
    ) -> Op[dict[int, Indices]]:
        """The ids of the files that a shard has found sound, by their places in the batch."""
        shards, source = self.roots.shards, self.source
        places: dict[int, list[int]] = {}
        messages: dict[int, Message] = {}
        for i, each in enumerate(batch):
            if paths := self._paths(each):
                if (shard := i % shards.count) not in messages:
                    check = pb.CheckFiles(
                        table=pb.TableInfo(spec=table.spec.to_message(), steps=table.steps),
                        optimizer_state=source.optimizer_state,
                        allow_non_finite=source.allow_non_finite,
                        target=target.to_message(),
                    )
                    messages[shard], places[shard] = Message(pb.Request(check_files=check)), []
                messages[shard].request.check_files.files.append(each.listed(paths[shard]))
                places[shard].append(i)
        vouched = {}
        for shard, answer in (yield from shards.ask(messages)).items() if messages else ():
            ids = decode_records(answer.reply.records, answer.payload)
            for place, report in enumerate(self.roots.reports(shard, answer, len(places[shard]))):
                self._problem = self._problem or report.problem
                if not (report.problem or report.flawed):
                    vouched[places[shard][place]] = ids[str(place)]
        return vouched


def _batches(stored: Sequence[Stored], most_files: int) -> Iterator[list[Stored]]:
    """The client holds the ids of a whole batch, so their number is limited too."""
    batch: list[Stored] = []
    rows = 0
    for each in stored:
        if batch and (len(batch) == most_files or rows + each.file.rows > MAX_CHECKED_IDS):
            yield batch
            batch, rows = [], 0
        batch.append(each)
        rows += each.file.rows
    yield batch
