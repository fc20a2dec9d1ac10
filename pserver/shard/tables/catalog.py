"""A shard's tables, and the memory that they may take."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.backend import Backend
from pserver_kernels.cpu.ids import distinct
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace, TableConflict, TableNotFound
from pserver_proto.limits import MAX_TABLES, size_text
from pserver_proto.tables.spec import TableSpec

from .table import Table

UNLIMITED = 2**62
_SPARE_BYTES = 64 << 20
"""Filling a table stops when the machine has less than this left."""


class Catalog:
    """The tables of one shard by name, with the count of their memory that decides what still fits."""

    def __init__(
        self,
        shard: int,
        shards: int,
        backend: Backend,
        limit: int = UNLIMITED,
        available: Callable[[], int] = lambda: UNLIMITED,
    ) -> None:
        self.shard, self.shards = shard, shards
        self.backend = backend
        self.limit = limit
        self._available = available
        self._tables: dict[str, Table] = {}
        self._sizes: dict[str, int] = {}
        self.nbytes = 0
        self.growing = 0
        """How many of the tables take more memory as they are written."""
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
        self.drop(table.spec.name)
        self._tables[table.spec.name] = table
        table.generation = self.generation
        self.growing += not table.spec.is_dense
        self.recount([table])

    def drop(self, name: str) -> None:
        if name in self._tables:
            self.growing -= not self._tables.pop(name).spec.is_dense
            self.nbytes -= self._sizes.pop(name)
            self.generation += 1

    @contextlib.contextmanager
    def unlimited(self) -> Iterator[None]:
        """Lift the limit for a recovery, which must take back whatever was accepted under any earlier limit."""
        limit = self.limit
        self.limit = UNLIMITED
        try:
            yield
        finally:
            self.limit = limit

    def thaw(self, info: pb.ShardInfo) -> None:
        """Take a snapshot's tables, whose rows are still to be restored."""
        self.generation = info.generation
        for stored in info.tables:
            self.put(table := self.build(stored, fill=False))
            table.generation = stored.generation

    def recount(self, tables: Iterable[Table]) -> None:
        """Note the size of tables that may have grown."""
        for table in tables:
            size = table.nbytes
            self.nbytes += size - self._sizes.get(table.spec.name, 0)
            self._sizes[table.spec.name] = size

    def check_fit(self, tables: Sequence[pb.TableInfo]) -> None:
        """Refuse tables that will not fit, given that each replaces any present table of its name."""
        names = {info.spec.name for info in tables}
        if len(names | self._tables.keys()) > MAX_TABLES:
            raise BadValue(f"a shard holds at most {MAX_TABLES} tables")
        freed = sum(self._sizes.get(name, 0) for name in names)
        room = min(self.limit - self.nbytes, self._available() - _SPARE_BYTES) + freed
        for info in tables:
            spec = TableSpec.from_message(info.spec)
            section = spec.section_heights(self.shards)[self.shard]
            need = self.backend.store(spec.row_format, None).growth(section if spec.is_dense else info.rows)
            if need > max(room, 0):
                raise OutOfSpace(
                    f"{spec} needs {size_text(need)} of memory on this shard, which has "
                    f"{size_text(max(room, 0))} left; add shards, or use height=None to store only the rows in use"
                )
            room -= need

    def build(self, info: pb.TableInfo, *, blank: bool = False, fill: bool = True) -> Table:
        """A table that is not yet in the catalog. Without `fill`, the caller writes every row before any is read."""
        spec = TableSpec.from_message(info.spec)

        def check_memory() -> None:
            # Other shards on this machine may be filling their sections at the same time.
            if self._available() < _SPARE_BYTES:
                raise MemoryError("the machine has run out")

        try:
            table = Table(spec, self.shard, self.shards, self.backend)
            if fill:
                table.fill(check_memory, blank=blank)
        except MemoryError as error:
            raise OutOfSpace(f"{spec} does not fit in this shard's memory: {error}") from None
        table.steps = info.steps
        table.written = info.written
        table.load = info.load
        return table

    def to_load(self, info: pb.TableInfo) -> Table:
        """The table that a load will clear and fill: the present one if it suits, as two may not fit."""
        untagged = dataclasses.replace(TableSpec.from_message(info.spec), tag=None)
        return self.find_matching(untagged) or self.build(info, blank=True)

    def make_room(self, writes: Mapping[Table, Sequence[Indices]], *, counting: bool) -> None:
        """Make sure that writing these ids cannot run out of memory, or raise OutOfSpace."""
        room = max(self.limit - self.nbytes, 0)
        growing = {table: batches for table, batches in writes.items() if not table.spec.is_dense}
        try:
            # Usually there is room even if every id is new, and nothing need be looked up.
            counts = {table: sum(map(len, batches)) for table, batches in growing.items()}
            if sum(table.reserve(count, count, room) for table, count in counts.items()) <= room:
                return
        except MemoryError:
            pass
        for table, batches in growing.items():
            rows, waits = table.newcomers(distinct(np.concatenate(batches)).ids, counting=counting)
            if table.reserve(rows, waits, room) > room:
                table.sweep(UNLIMITED)
            room -= table.reserve(rows, waits, room)
            if room < 0:
                raise OutOfSpace(
                    f"{table.spec} has no memory for {rows + waits} new ids: the shard holds "
                    f"{size_text(self.nbytes)} of its {size_text(self.limit)}; "
                    "raise --max-memory, add shards, or set expire_after"
                )
