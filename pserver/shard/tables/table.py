"""One shard's section of a table."""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, check_range
from pserver_kernels.backend import Backend, Contribution, RowStore, Staged
from pserver_kernels.cpu.ids import SHARD_SHIFT, has_repeats
from pserver_kernels.cpu.index import MAX_SLOTS
from pserver_kernels.cpu.rounding import rounding_seeds
from pserver_kernels.cpu.stored import first_state, widened
from pserver_kernels.cpu.threads import FairLock
from pserver_kernels.cpu.unions import union
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace, TableConflict
from pserver_proto.formats.row_files import ROW_FILE_BYTES, check_records
from pserver_proto.tables.footprint import footprint
from pserver_proto.tables.optimizers import coefficients
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import IDS, Records

from ..disk.store import DiskStore
from .slot_maps import DenseSlotMap, IndexedSlotMap
from .traffic import Traffic

_SWEPT_PER_ID = 4
"""Slots examined for each id of a step. At most about a third as many expired rows as live ones remain."""
_FEW_IDS = 1024
"""An empty index has room for about this many."""


class Gradient(NamedTuple):
    """One rank's gradient for one table, validated, with each id once."""

    ids: Indices
    staged: Staged


class Use(enum.Enum):
    """How ids are written, which decides whether a new one gets a row or waits for admission."""

    STEP = enum.auto()
    ROWS = enum.auto()
    COUNTS = enum.auto()


class Table:
    """The rows of one table that this shard holds: a map from ids to slots, and a store of slots.

    Its methods trust their ids, so the caller passes them through `check_ids` first.
    """

    def __init__(
        self, spec: TableSpec, shard: int, shards: int, backend: Backend, disk: DiskStore | None = None
    ) -> None:
        self.spec, self.form = spec, spec.row_format
        self._subject = f"{spec}: ids"
        self._spec_hash = spec.spec_hash(shards)
        self.steps = 0
        """How many steps have named the table."""
        self.grace = 0
        """How far a `counted` step goes back, and so how long an expired id is kept: 1 step if a move brought it."""
        self._swept_at = -1
        self.written = False
        self.load = 0
        """The number of the load that is filling the table, or 0."""
        self.generation = 0
        self._expected = 0, 0
        """The rows and the waiting ids that a load has announced. They are counted from its start."""
        self._footprint = functools.lru_cache(4)(
            functools.partial(footprint, spec, rows_on_host=backend.name == "cpu")
        )
        self._shard = shard
        self._placement = Placement(spec, shards)
        self._lock = FairLock()
        """Guards the slot maps, since a pull may run beside one write. The write takes it for one piece at a time."""
        self.rows, self.waiting = self._new_slot_maps()
        """`waiting` counts the steps of ids that have not been admitted yet."""
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        """By operation."""
        self.disk = disk
        self.store: RowStore = disk or backend.store(self.form, None if spec.grows else self.rows.end)
        self.implied_rows = self._placement.heights[shard] if spec.is_dense and spec.grows else None
        """The rows of a dense section on the disk tier. Those that have never been written have no slot."""
        wide_row_bytes = (self.form.width + self.form.state_width) * self.form.dtype.itemsize
        self.rows_per_piece = max(1, ROW_FILE_BYTES // (wide_row_bytes + 16))

    def _new_slot_maps(self) -> tuple[DenseSlotMap | IndexedSlotMap, IndexedSlotMap | None]:
        spec = self.spec
        rows = (
            IndexedSlotMap(spec.expire_after, on_disk=spec.on_disk)
            if spec.grows
            else DenseSlotMap(self._placement, self._shard)
        )
        return rows, IndexedSlotMap(spec.expire_after, counted=True) if spec.admit_after > 1 else None

    def set_tag(self, tag: str) -> None:
        self.spec = dataclasses.replace(self.spec, tag=tag or None)

    def take_counts(self, info: pb.TableInfo) -> None:
        """Take on what another copy of this table says of itself, before its rows are restored."""
        self.set_tag(info.spec.tag)
        self.steps, self.written, self.load = info.steps, info.written, info.load
        self.grace = int(info.moved)

    def begin_load(self, load: int, info: pb.TableInfo) -> None:
        """Forget every id, for a load that will write all the rows again."""
        self.rows, self.waiting = self._new_slot_maps()
        self.store.release()
        self.set_tag(info.spec.tag)
        self.steps = info.steps
        self.grace = 0
        self._swept_at = -1
        self.written = True
        self.load = load
        self._expected = (info.rows, info.waiting) if self.spec.grows else (0, 0)

    def end_load(self) -> None:
        self.load = 0
        self._expected = 0, 0

    def fill(self, check_memory: Callable[[], None], *, blank: bool = False) -> None:
        """Write a dense table's first values, or zeros where a load will follow."""
        for start in range(0, self.rows.end, self.rows_per_piece):
            check_memory()
            slots = np.arange(start, min(start + self.rows_per_piece, self.rows.end))
            if blank:
                self._write_zeros(slots)
            else:
                self.store.initialize(slots, self.ids_at(slots))

    def ids_at(self, offsets: Indices) -> Indices:
        """The ids at these places in the section of a table with a height."""
        return self._placement.ids_at(self._shard, offsets)

    @property
    def nbytes(self) -> int:
        """The host memory that the table is charged for."""
        return self._footprint(*self._slots_after(0, 0))

    def nbytes_after(self, new_rows: int, new_waits: int) -> int:
        return self._footprint(*self._slots_after(new_rows, new_waits))

    def _slots_after(self, new_rows: int, new_waits: int) -> tuple[int, int]:
        if isinstance(self.rows, DenseSlotMap):
            return self.rows.end, 0
        waits = self.waiting.end_after(new_waits) if self.waiting else 0
        return max(self.rows.end_after(new_rows), self._expected[0]), max(waits, self._expected[1])

    def count(self, *, exactly: bool = False) -> int:
        """Unless they are counted exactly, some rows that have expired may be included."""
        if self.implied_rows is not None:
            return self.implied_rows
        return self.rows.count(self.steps) if exactly else self.rows.stored

    def disk_use(self) -> pb.DiskUse | None:
        if not (disk := self.disk):
            return None
        sizes = {"rows": self.rows.stored, "file_bytes": disk.file.size, "cached_bytes": disk.cache.nbytes}
        return pb.DiskUse(**sizes, hits=disk.hits, misses=disk.misses)

    def info(self) -> pb.TableInfo:
        return pb.TableInfo(
            spec=self.spec.to_message(),
            steps=self.steps,
            written=self.written,
            rows=self.count(),
            bytes=footprint(self.spec, *self._slots_after(0, 0)),
            load=self.load,
            generation=self.generation,
            moved=bool(self.grace),
        )

    def check_spec_hash(self, spec_hash: int) -> None:
        if spec_hash and spec_hash != self._spec_hash:
            raise TableConflict(f"{self.spec} has been made again with another spec; attach to it again")

    def check_ids(self, ids: Indices) -> None:
        placement, subject = self._placement, self._subject
        if not placement.all_on(self._shard, ids):
            if placement.height is not None:
                check_range(ids, placement.height, subject)
            owners = placement.route(ids).slots >> SHARD_SHIFT
            first = int((owners != self._shard).argmax())
            raise BadValue(
                f"{subject}[{first}] is {ids[first]}, which shard {owners[first]} holds, not {self._shard}"
            )

    def pull(self, ids: Indices, out: HostArray) -> None:
        with self._lock:
            self.store.gather(self.rows.find(ids, self.steps), ids, out)

    def contains(self, ids: Indices) -> HostArray:
        return (self.rows.find(ids, self.steps) >= 0) | self.spec.is_dense

    def state(self, ids: Indices) -> Records:
        """The optimizer's state by name. An id without a row has the first state."""
        form, slots = self.form, self.rows.find(ids, self.steps)
        if not form.state_names:
            return {}
        stored = np.empty((np.count_nonzero(slots >= 0), form.state_width), form.dtype)
        self.store.read(slots[slots >= 0], None, stored)
        state = first_state(form, len(ids))
        state[slots >= 0] = stored
        return {name: state[:, columns] for name, columns in form.state_columns.items()}

    def track_changes(self) -> pb.Moment:
        """The present moment, from which on the table knows what changes."""
        moment = pb.Moment()
        for slot_map, version in ((self.rows, moment.rows), (self.waiting, moment.waiting)):
            if slot_map and not slot_map.history:
                slot_map.start_history()
            if slot_map and slot_map.history:
                version.CopyFrom(slot_map.history.version(self.steps))
        return moment

    def knows_changes(self, since: pb.Moment) -> bool:
        return self.rows.knows_changes(since.rows) and (
            not self.waiting or self.waiting.knows_changes(since.waiting)
        )

    def changed_since(self, version: pb.Version, ids: Indices) -> Indices | None:
        """The places of the ids whose rows may read otherwise than at `version`, or None if that is unknown."""
        history = self.rows.history
        if not (history and history.knows(version)):
            return None
        if history.is_at(version):
            return np.empty(0, np.int64)
        # An id that has no row now may have had one that has expired since.
        slots = self.rows.find(ids, self.steps)
        return history.written_since(version, slots, or_absent=self.spec.expire_after is not None)

    def step(self, gradients: Sequence[Gradient], lr: float, scale: float, *, counted: bool = False) -> None:
        """One update with the sum of `gradients`, in their order.

        If it is `counted`, `steps` includes it already, so it finds the ids that were there one step ago.
        """
        before = max(self.steps - self.grace, 0) if counted else self.steps
        number = before + 1
        if len(gradients) == 1:
            ids = gradients[0].ids
            contributions = [Contribution(gradients[0].staged)]
        else:
            ids, inverse = union(np.concatenate([gradient.ids for gradient in gradients]))
            places = np.split(inverse, np.cumsum([len(gradient.ids) for gradient in gradients[:-1]]))
            contributions = [
                Contribution(g.staged, place) for g, place in zip(gradients, places, strict=True)
            ]
        if len(ids):
            pieces = []
            for start in range(0, len(ids), self.rows_per_piece):
                with self._lock:
                    some = ids[start : start + self.rows_per_piece]
                    pieces.append(self._slots_for(some, number, before, admit=self.waiting is not None))
            slots = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            numbers = coefficients(self.spec.optimizer, lr, number, scale)
            seeds = rounding_seeds(self.spec.name, ids, number) if self.form.storage else None
            self.store.update(slots, contributions, numbers, seeds)
        else:
            self.rows.touch(ids, self.steps)  # The history counts the step, which ages rows all the same.
        if self.waiting:
            self.waiting.touch(ids[:0], self.steps)
        self.steps = number
        self.written = True
        self.sweep(_SWEPT_PER_ID * len(ids) + 64)

    def assign(self, ids: Indices, values: HostArray) -> None:
        """Set distinct rows to these stored values, admitting them at once. Their optimizer state stays."""
        for start in range(0, len(ids), self.rows_per_piece):
            some = slice(start, start + self.rows_per_piece)
            with self._lock:
                self.store.write(self._slots_for(ids[some], self.steps, self.steps), values[some])
        self.written = True

    def delete(self, ids: Indices) -> None:
        """Make distinct ids read as new. This allocates nothing that lasts, so a full shard can do it."""
        for start in range(0, len(ids), self.rows_per_piece):
            some = ids[start : start + self.rows_per_piece]
            with self._lock:
                if self.spec.is_dense:
                    some = some[self.rows.find(some, self.steps) >= 0]
                    self.store.initialize(self._slots_for(some, self.steps, self.steps), some)
                    continue
                assert isinstance(self.rows, IndexedSlotMap)
                if self.waiting:
                    self.waiting.delete(some)
                if len(slots := self.rows.delete(some)):
                    self._write_zeros(slots)
        self.written = True

    def _write_zeros(self, slots: Indices) -> None:
        form = self.form
        values = np.zeros((len(slots), form.width), form.stored_dtype)
        self.store.write(slots, values, np.zeros((len(slots), form.state_width), form.dtype))

    def _slots_for(
        self, ids: Indices, step: Indices | int, as_of: int, *, admit: bool = False, fill: bool = True
    ) -> Indices:
        """Find or make a slot for each distinct id, and note `step` as its last use.

        An id is new if it was not there after `as_of` steps. With `admit`, one that must wait longer gets -1.
        """
        slots = self.rows.find(ids, as_of)
        if isinstance(self.rows, IndexedSlotMap):
            (new,) = (slots < 0).nonzero()
            if self.waiting and len(new):
                new = new[self._end_waits(self.waiting, ids[new], as_of, counting=admit)]
            if len(new):
                self.store.reserve(self.rows.end_after(len(new)))
                slots[new] = self.rows.add(ids[new])
                if fill:
                    self.store.initialize(slots[new], ids[new])
        self.rows.touch(slots[slots >= 0] if admit else slots, step)
        return slots

    def _end_waits(self, waiting: IndexedSlotMap, ids: Indices, as_of: int, *, counting: bool) -> HostArray:
        """Count a step for each id, and say which are admitted."""
        slots = waiting.find(ids, as_of)
        counts = waiting.counts(slots) + 1
        admitted = counts >= (self.spec.admit_after if counting else 0)
        waiting.remove(slots[admitted & (slots >= 0)])
        self._set_waits(waiting, ids[~admitted], counts[~admitted], as_of + 1)
        return admitted

    def _set_waits(self, waiting: IndexedSlotMap, ids: Indices, counts: Indices, step: Indices | int) -> None:
        slots = waiting.find(ids, self.steps)
        slots[slots < 0] = waiting.add(ids[slots < 0])
        waiting.touch(slots, step)
        waiting.set_counts(slots, counts)

    def sweep(self, size: int) -> None:
        for slot_map in (self.rows, self.waiting) if self.spec.expire_after else ():
            if isinstance(slot_map, IndexedSlotMap):
                for left in range(min(size, slot_map.end), 0, -self.rows_per_piece):
                    with self._lock:
                        slot_map.sweep(min(left, self.rows_per_piece), self.steps - self.grace)

    def sweep_all(self) -> None:
        """Rows expire only in steps, so writes that are refused again and again need not each pay for this."""
        if self._swept_at != self.steps:
            self.sweep(MAX_SLOTS)
            self._swept_at = self.steps

    def newcomers(self, ids: Indices, use: Use) -> tuple[Indices, Indices]:
        """Of these distinct ids, those that would get a new row, and those that would get a new waiting count."""
        if self.waiting and use is Use.COUNTS:
            return ids[:0], ids[self.waiting.find(ids, self.steps) < 0]
        unseen = ids[self.rows.find(ids, self.steps) < 0]
        if not (self.waiting and use is Use.STEP):
            return unseen, ids[:0]
        live = self.waiting.counts(self.waiting.find(unseen, self.steps))
        kept = self.waiting.counts(self.waiting.find(unseen, self.steps - self.grace)) if self.grace else live
        return unseen[kept + 1 >= self.spec.admit_after], unseen[live == 0]

    def is_large_beside(self, count: int) -> bool:
        """Whether making room for `count` ids that turn out not to be new stays within the table's footprint."""
        stored = min(self.rows.stored, self.waiting.stored) if self.waiting else self.rows.stored
        return count <= max(stored // 3, _FEW_IDS)

    def has_room(self, batches: Sequence[Indices], count: int) -> bool:
        """Whether `reserve` would allocate nothing, even if all these `count` ids were new."""
        assert isinstance(self.rows, IndexedSlotMap)
        rows, waits = self._slots_after(count, count)
        return (
            max(rows, waits) <= MAX_SLOTS
            and rows <= self.store.capacity
            and self.rows.has_room(batches, rows)
            and (not self.waiting or self.waiting.has_room(batches, waits))
        )

    def reserve(self, rows: Sequence[Indices], waits: Sequence[Indices]) -> None:
        """Allocate all that adding these rows and waiting counts will keep, so that applying cannot fail."""
        assert isinstance(self.rows, IndexedSlotMap)
        new_rows, new_waits = sum(map(len, rows)), sum(map(len, waits))
        if max(self._slots_after(new_rows, new_waits)) > MAX_SLOTS:
            raise OutOfSpace(f"{self.spec} holds at most {MAX_SLOTS} ids on one shard; add shards")
        with self._lock:
            self.store.reserve(self.rows.end_after(new_rows))
            self.rows.reserve(rows)
            if self.waiting:
                self.waiting.reserve(waits)

    def records(self, content: int, slots: Indices, steps: int) -> Records:
        """The contents of `slots`, leaving out those that had expired after `steps` steps."""
        if content == pb.Scan.WAITING:
            assert self.waiting
            return self.waiting.describe(slots, steps)[1]
        slots, records = self.rows.describe(slots, steps)
        form = self.form
        records["values"] = np.empty((len(slots), form.width), form.stored_dtype)
        if content == pb.Scan.ROWS and form.state_width:
            records["state"] = np.empty((len(slots), form.state_width), form.dtype)
        self.store.read(slots, records["values"], records.get("state"))
        if content == pb.Scan.VALUES:
            records.pop("touched", None)
            records["values"] = widened(records["values"], form.dtype)
        return records

    def check_restorable(self, records: Records) -> None:
        check_records(self.spec, records)
        self.check_ids(records["ids"])
        if self.spec.grows and has_repeats(records["ids"]):
            raise BadValue(f"{self.spec}: the records repeat an id")
        touched = records.get("touched")
        if touched is not None and len(touched) and not 0 <= touched.min() <= touched.max() <= self.steps:
            raise BadValue(f"{self.spec}: the records were touched outside steps 0 to {self.steps}")

    def check_piece(self, piece: pb.Piece, records: Records) -> None:
        """Refuse a piece of another shard's view that `restore`, or `forget` if it is of removals, could not take."""
        if not piece.removed:
            self.check_restorable(records)
            return
        ids, slot_map = records.get("ids"), self.waiting if piece.content == pb.Scan.WAITING else self.rows
        if self.spec.is_dense or not slot_map or ids is None or (ids.ndim, ids.dtype) != (1, IDS):
            raise BadValue(f"{self.spec}: these records are not ids that it could have removed")
        if has_repeats(ids):
            raise BadValue(f"{self.spec}: the records repeat an id")

    def forget(self, content: int, ids: Indices) -> None:
        """Take back rows or waiting counts that have been restored."""
        slot_map = self.waiting if content == pb.Scan.WAITING else self.rows
        assert isinstance(slot_map, IndexedSlotMap)
        slot_map.delete(ids)

    def restore(self, records: Records) -> None:
        """Take records that have passed `check_restorable`. Rows without optimizer state get a fresh one."""
        ids, touched = records["ids"], records.get("touched", self.steps)
        if "counts" in records:
            assert self.waiting
            self._set_waits(self.waiting, ids, records["counts"], touched)
            return
        slots = self._slots_for(ids, touched, self.steps, fill=False)
        if self.form.state_width and "state" not in records:
            self.store.initialize(slots, ids)
        self.store.write(slots, records["values"], records.get("state"))
