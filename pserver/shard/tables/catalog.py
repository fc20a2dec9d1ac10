"""A shard's tables, and the memory that they may take."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.backend import Backend
from pserver_kernels.cpu.ids import distinct
from pserver_kernels.cpu.index import MAX_SLOTS
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace, TableConflict, TableNotFound
from pserver_proto.limits import MAX_TABLES, size_text
from pserver_proto.tables.footprint import footprint, working_space
from pserver_proto.tables.spec import TableSpec

from ..disk.store import DiskStore, DiskTier
from .budget import UNLIMITED, Budget
from .table import Table, Use


class Catalog:
    """The tables of one shard by name, with the count of their memory that decides what still fits."""

    def __init__(
        self,
        shard: int,
        shards: int,
        backend: Backend,
        limit: int = UNLIMITED,
        available: Callable[[], int] = lambda: UNLIMITED,
        pools: Callable[[], dict[int, int]] = dict,
        disk: DiskTier | None = None,
    ) -> None:
        self.shard, self.shards = shard, shards
        self.backend = backend
        self.disk = disk
        # The cache's memory is set aside, whether or not it has been filled yet.
        self.budget = (
            Budget(limit, lambda: available() - disk.memory.free, pools, disk.memory.limit)
            if disk
            else Budget(limit, available, pools)
        )
        self._tables: dict[str, Table] = {}
        self._sizes: dict[str, int] = {}
        self.growing = 0
        """How many of the tables take more memory as they are written."""
        self.on_disk = 0
        self.dropped_file_bytes = 0
        """The sum of the sizes of the disk tier's files that have gone with their tables."""
        self.decaying = 0
        """How many have an optimizer with `decay`."""
        self.generation = 0
        """Rises whenever a table goes, so that a late copy of a create or a drop is not taken for a new one."""

    def __iter__(self) -> Iterator[Table]:
        return iter(list(self._tables.values()))

    def find(self, name: str) -> Table | None:
        return self._tables.get(name)

    def find_matching(self, spec: TableSpec) -> Table | None:
        """The table of this spec's name, if there is one. One with another spec is a conflict."""
        table = self.find(spec.name)
        if table and (difference := table.spec.differences(spec, self.shards)):
            raise TableConflict(f"{spec} exists with another spec: {difference}")
        return table

    def get(self, name: str) -> Table:
        if name not in self._tables:
            raise TableNotFound(f"there is no table {name[:200]!r}")
        return self._tables[name]

    def put(self, table: Table) -> None:
        self._take_out(table.spec.name, but=table)
        self._tables[table.spec.name] = table
        table.generation = self.generation
        self.growing += table.spec.grows
        self.on_disk += table.spec.on_disk
        self.decaying += bool(table.spec.optimizer.decay)
        self.recount([table])

    def drop(self, name: str) -> None:
        self._take_out(name)

    def _take_out(self, name: str, but: Table | None = None) -> None:
        if table := self._tables.pop(name, None):
            spec = table.spec
            if table.disk and table is not but:
                self.dropped_file_bytes += table.disk.file.size
                table.disk.close()
            self.growing -= spec.grows
            self.on_disk -= spec.on_disk
            self.decaying -= bool(spec.optimizer.decay)
            self.budget.used -= self._sizes.pop(name)
            self.generation += 1

    def unlimited(self) -> contextlib.AbstractContextManager[None]:
        return self.budget.lifted()

    def thaw(self, info: pb.ShardInfo, kept: Collection[str] = ()) -> None:
        """Take a snapshot's tables, whose rows are still to be restored. Those that are `kept` have some already."""
        for name in self._tables.keys() - set(kept):
            self.drop(name)
        for stored in info.tables:
            if not (table := self.find(stored.spec.name)):
                with self.unlimited():
                    table = self.build(stored, fill=False)
                self.put(table)
            table.take_counts(stored)
            table.generation = stored.generation
        self.generation = info.generation

    def recount(self, tables: Iterable[Table]) -> None:
        """Note the size of tables that may have grown."""
        for table in tables:
            size = table.nbytes
            self.budget.used += size - self._sizes.get(table.spec.name, 0)
            self._sizes[table.spec.name] = size

    def check_fit(self, tables: Sequence[pb.TableInfo], spoken_for: int = 0, *, alone: bool = False) -> None:
        """Refuse tables that will not fit, given that each replaces any present table of its name.

        `spoken_for` is memory that writes have been promised. With `alone`, they replace all present tables.
        """
        if len({info.spec.name for info in tables}.union(() if alone else self._tables)) > MAX_TABLES:
            raise BadValue(f"a shard holds at most {MAX_TABLES} tables")
        self._check_disk_fit(tables)
        self.budget.look()
        room = max(self.budget.room() - spoken_for, 0) + self._replaced_bytes(tables, alone)
        for info in tables:
            spec = TableSpec.from_message(info.spec)
            if (need := self._footprint(spec, info)) > room:
                other = (
                    "" if spec.grows else ", or use height=None to store only the rows in use, or tier='disk'"
                )
                raise OutOfSpace(
                    f"{spec} needs {size_text(need)} of memory on this shard, which has {size_text(room)} left; "
                    f"{self.budget.remedy()}{other}"
                )
            if spec.grows and max(info.rows, info.waiting) > MAX_SLOTS:
                raise OutOfSpace(f"{spec} holds at most {MAX_SLOTS} ids on one shard; add shards")
            room -= need

    def _disk_for(self, spec: TableSpec) -> DiskTier:
        if self.backend.name != "cpu":
            raise BadValue(
                f"{spec} has tier='disk', which a GPU shard cannot hold; use --device cpu, or tier='memory'"
            )
        if not self.disk:
            raise BadValue(f"{spec} has tier='disk', but the shard was started without --disk-dir")
        return self.disk

    def file_growth(self, info: pb.TableInfo) -> int:
        """How much more disk a table will take. A present table's file is used again."""
        if info.spec.tier != "disk":
            return 0
        spec, present = TableSpec.from_message(info.spec), self.find(info.spec.name)
        held = present.disk.file.size if present and present.disk else 0
        return max(self._disk_for(spec).file_bytes(spec, info.rows) - held, 0)

    def _check_disk_fit(self, tables: Sequence[pb.TableInfo]) -> None:
        need = 0
        for info in tables:
            need += self.file_growth(info)
            if need and self.disk and need > (free := self.disk.folder.free_bytes()):
                raise OutOfSpace(
                    f"{TableSpec.from_message(info.spec)} would bring what is needed under --disk-dir to "
                    f"{size_text(need)}, and {size_text(free)} is free"
                )

    def growth(self, tables: Sequence[pb.TableInfo], *, alone: bool) -> int:
        """How much more memory the shard will hold with tables that have passed `check_fit`."""
        need = sum(self._footprint(TableSpec.from_message(info.spec), info) for info in tables)
        return max(need - self._replaced_bytes(tables, alone), 0)

    def _footprint(self, spec: TableSpec, info: pb.TableInfo) -> int:
        section = spec.section_heights(self.shards)[self.shard]
        rows = info.rows if spec.grows else section
        return footprint(spec, rows, info.waiting, rows_on_host=self.backend.name == "cpu")

    def _replaced_bytes(self, tables: Sequence[pb.TableInfo], alone: bool) -> int:
        return self.budget.used if alone else sum(self._sizes.get(info.spec.name, 0) for info in tables)

    def build(self, info: pb.TableInfo, *, blank: bool = False, fill: bool = True) -> Table:
        """A table that is not yet in the catalog. Without `fill`, the caller writes every row before any is read."""
        spec = TableSpec.from_message(info.spec)
        try:
            with self.budget.keeping_spare():
                disk = DiskStore(spec, self._disk_for(spec)) if spec.on_disk else None
                table = Table(spec, self.shard, self.shards, self.backend, disk)
            if fill and disk:
                disk.reserve(info.rows)
            if fill:
                # Other shards on this machine may be filling their sections at the same time.
                table.fill(self.budget.check_system, blank=blank)
        except MemoryError as error:
            raise OutOfSpace(f"{spec} does not fit in this shard's memory: {error}") from None
        table.take_counts(info)
        return table

    def find_to_load(self, info: pb.TableInfo, check_only: bool) -> Table | None:
        """The present table that a load will clear and fill, since two may not fit. It gets room for the rows."""
        table = self.find_matching(dataclasses.replace(TableSpec.from_message(info.spec), tag=None))
        # A file would not shrink again if the load were then refused.
        if table and table.spec.grows and not (check_only and table.disk):
            with self.budget.keeping_spare():
                table.store.reserve(info.rows)
        return table

    def make_room(
        self, writes: Mapping[Table, Sequence[Indices]], use: Use, spoken_for: int | None = 0
    ) -> int:
        """Make sure that writing these ids cannot run out of memory, or raise OutOfSpace. Returns the most it adds.

        `spoken_for` is memory that other writes have been promised. None means that this one has been.
        """
        growing = []
        need = total = working = 0
        for table, batches in writes.items():
            count = sum(map(len, batches))
            working += working_space(table.spec, count)
            if table.spec.grows:
                bound = table.nbytes_after(count, count) - self._sizes[table.spec.name]
                growing.append((table, batches, count, bound))
                total += bound
        if growing:
            room = UNLIMITED if spoken_for is None else self.budget.room(total + spoken_for) - spoken_for
            for table, batches, count, bound in growing:
                # Usually there is room even if every id is new, and nothing need be looked up.
                assumed = total <= room and self._reserve_for_all(table, batches, count)
                need += bound if assumed else self._reserve_exactly(table, batches, use, room - need)
        self.budget.check_working_space(working)
        return need

    def _reserve_for_all(self, table: Table, batches: Sequence[Indices], count: int) -> bool:
        if not table.is_large_beside(count):
            return False
        if table.has_room(batches, count):
            return True
        try:
            with self.budget.keeping_spare():
                table.reserve(batches, batches)
        except (MemoryError, OutOfSpace):
            return False
        return True

    def _reserve_exactly(self, table: Table, batches: Sequence[Indices], use: Use, room: int) -> int:
        rows, waits = table.newcomers(distinct(np.concatenate(batches)).ids, use)
        if not len(rows) + len(waits):
            return 0

        def reserve() -> int:
            need = table.nbytes_after(len(rows), len(waits)) - table.nbytes
            if need > max(room, 0):
                raise MemoryError(self.budget.describe())
            with self.budget.keeping_spare():
                table.reserve([rows], [waits])
            return need

        with contextlib.suppress(MemoryError, OutOfSpace):
            return reserve()
        table.sweep_all()  # The slots of expired ids are used again.
        try:
            return reserve()
        except MemoryError as error:
            raise OutOfSpace(
                f"{table.spec} has no memory for {len(rows) + len(waits)} new ids: {error}; "
                f"{_remedy(table.spec, self.budget.remedy())}"
            ) from None


def _remedy(spec: TableSpec, more: str) -> str:
    if spec.expire_after is None:
        return more
    return (
        "refused steps age no rows, so push steps with no new ids, even empty ones, until some rows expire; "
        f"or {more}"
    )
