"""Writes a frozen view to a snapshot folder, and reads one back."""

import functools
import itertools
import os
from pathlib import Path

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS
from pserver_proto.formats import atomic_files
from pserver_proto.formats.row_files import read_ahead, read_row_file, write_row_file
from pserver_proto.wire.payload import Records

from ..core.frozen_view import Piece
from ..core.shard import ShardCore
from ..tables.catalog import Catalog
from ..tables.table import Table
from . import log_format
from .log_format import RecordReader, StorageError
from .progress import Progress, size_of
from .snapshot_base import SnapshotBase, track_disk_tables

_STATE = "state"


class SnapshotWriter:
    """One snapshot on its way to the disk. It uses only what its view hands over, so the shard can go on."""

    def __init__(self, path: Path, core: ShardCore, base: SnapshotBase | None) -> None:
        self.path, self._base = path, base
        self._moments = track_disk_tables(core.catalog)
        since = base.worth_building_on(core.catalog) if base else None
        self._state, self._parts, self.view, self._changes_only = core.freeze(since)
        self._temporary = path.with_name(path.name + atomic_files.TEMPORARY)
        self._names = (f"{number:06d}.safetensors" for number in itertools.count())
        self._written: list[pb.Snapshot.File] = []

    def write(self, piece: Piece) -> None:
        if piece.batches:
            self._temporary.mkdir(exist_ok=True)
            name, removed = next(self._names), piece.content if piece.removed else None
            checksum = write_row_file(self._temporary / name, piece.joined())
            self._written.append(
                pb.Snapshot.File(name=name, table=piece.table, checksum=checksum, removed=removed)
            )

    def _link_unchanged(self, base: SnapshotBase) -> None:
        for file in base.files:
            if file.table in self._changes_only:
                self._state.files.append(file)
                self._state.files[-1].name = name = next(self._names)
                atomic_files.link(_path_of(base.path, file), self._temporary / name)

    def finish(self) -> SnapshotBase:
        self._temporary.mkdir(exist_ok=True)
        if self._base:
            self._link_unchanged(self._base)
        # Removals come first, so that a recovery never holds more rows than the shard did.
        self._state.files.extend(sorted(self._written, key=lambda file: not file.HasField("removed")))
        pieces = [log_format.PREAMBLE, *log_format.encode(self._state.SerializeToString())]
        for accepted in self._parts:
            pieces += log_format.encode(pb.Request(part=accepted.part).SerializeToString(), accepted.payload)
        atomic_files.write_synced(self._temporary / _STATE, pieces)
        atomic_files.sync_folder(self._temporary)
        atomic_files.publish(self._temporary, self.path)
        return SnapshotBase(self.path, self._state.files, self._moments)

    def discard(self) -> None:
        atomic_files.remove(self._temporary)


def _path_of(snapshot: Path, file: pb.Snapshot.File) -> Path:
    return snapshot / os.path.basename(file.name)


def _read_rows(path: Path, catalog: Catalog, file: pb.Snapshot.File) -> tuple[Table, Records]:
    """A row file's table, and what is still to be restored. Dense rows in host memory can go in from any thread."""
    table = catalog.get(file.table)
    records = read_row_file(_path_of(path, file), file.checksum)
    if file.HasField("removed"):
        return table, records
    table.check_restorable(records)
    if not table.spec.grows and catalog.backend.name == "cpu":
        table.restore(records)
        return table, {}
    return table, records


def read_snapshot(path: Path, core: ShardCore, now: float, progress: Progress) -> SnapshotBase:
    reader = RecordReader(path / _STATE)
    found = list(reader)
    state = pb.Snapshot.FromString(found[0][0]) if found else pb.Snapshot()
    if len(found) != 1 + state.parts:
        raise reader.damaged("records are missing")
    if state.info.lineage != core.lineage:
        raise StorageError(f"{str(path)!r} is a snapshot of another shard than the log beside it")
    files = [_path_of(path, file) for file in state.files]
    progress.begin("reading its snapshot", files)
    try:
        core.thaw(state, now)
        contents = read_ahead(functools.partial(_read_rows, path, core.catalog), state.files)
        for listed, file, (table, records) in zip(state.files, files, contents, strict=True):
            if listed.HasField("removed"):
                table.forget(listed.removed, records["ids"])
            elif records:
                table.restore(records)
            progress.reach(progress.position.done + size_of(file))
        core.catalog.recount(core.catalog)
        for message, payload in found[1:]:
            core.thaw_part(pb.Request.FromString(message).part, payload)
    except REFUSALS as error:
        raise StorageError(f"the snapshot {str(path)!r} cannot be restored: {error}") from None
    return SnapshotBase(path, state.files, track_disk_tables(core.catalog))
