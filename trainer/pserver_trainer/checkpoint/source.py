"""Reads a checkpoint's files, checking each."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.errors import BadInput
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import (
    read_ahead,
    read_checked,
    read_row_file,
)
from pserver_proto.formats.saved_rows import check_as_listed, check_convertible, check_loadable, only
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import IDS, Records

from ..protocol.session import fingerprint_of
from .folders.chain import Link
from .manifest import File, SavedTable
from .places import Remote
from .repeats import RepeatFinder


class Stored(NamedTuple):
    """One file of a table, in some link of a chain. Its ids hide those of the same content in older links."""

    folder: Path | Remote
    file: File
    content: "pb.Scan.Content"
    removed: bool
    link: int
    hides: bool

    def listed(self, path: str = "") -> pb.ListedFile:
        file = self.file
        return pb.ListedFile(
            path=path, checksum=file.checksum, rows=file.rows, content=self.content, removed=self.removed
        )


class NewerIds:
    """The ids of the increments that have been read so far, at 8 bytes each."""

    def __init__(self) -> None:
        self._sorted: Indices = np.empty(0, IDS)
        self._of_this_link: list[Indices] = []
        self._content, self._link = pb.Scan.ROWS, 0

    def not_hiding(self, each: Stored, ids: Indices) -> HostArray | None:
        """Which of a file's ids are still to be used, or None for all. Call it in the order of `Source.stored`."""
        if (each.content, each.link) != (self._content, self._link):
            earlier = [self._sorted, *self._of_this_link] if each.content == self._content else [ids[:0]]
            self._sorted, self._of_this_link = np.sort(np.concatenate(earlier)), []
            self._content, self._link = each.content, each.link
        if each.hides:
            self._of_this_link.append(ids.copy())
        if not len(self._sorted):
            return None
        kept: HostArray = self._sorted.take(np.searchsorted(self._sorted, ids), mode="clip") != ids
        return None if kept.all() else kept


def _renamed(tables: Sequence[SavedTable], renames: Mapping[str, str]) -> list[SavedTable]:
    by_name: dict[str, SavedTable] = {}
    for table in tables:
        name = renames.get(table.spec.name, table.spec.name)
        try:
            spec = dataclasses.replace(table.spec, name=name)
        except BadInput as error:
            raise CheckpointError(f"cannot load {table.spec} under a new name: {error}") from None
        if name in by_name:
            raise CheckpointError(f"two of the checkpoint's tables would be loaded as {name!r}")
        by_name[name] = dataclasses.replace(table, spec=spec)
    return list(by_name.values())


class Source:
    """A checkpoint with its chain, and the choice of what to take from it."""

    def __init__(
        self,
        chain: Sequence[Link],
        names: Sequence[str] | Mapping[str, str] | None,
        optimizer_state: bool,
        allow_non_finite: bool = False,
    ) -> None:
        self._chain = chain
        self.folder, self.manifest = chain[0].folder.place, chain[0].manifest
        self.optimizer_state = optimizer_state
        self.allow_non_finite = allow_non_finite
        self.tables = (
            self.manifest.tables if names is None else [self.manifest.table(n) for n in dict.fromkeys(names)]
        )
        renames = {old: new for old, new in names.items() if old != new} if isinstance(names, Mapping) else {}
        self._saved_names = {new: old for old, new in renames.items()}
        if renames:
            self.tables = _renamed(self.tables, renames)
        self.step = self.manifest.step if names is None else None
        self.setup = [[int(text, 16) for text in group] for group in self.manifest.setup]
        self.extra = self._read(self.manifest.extra) if self.manifest.extra else None
        facts = [
            self.manifest.id,
            None if names is None else sorted(names),
            optimizer_state,
            *sorted(renames.items()),
        ]
        self.fingerprint = fingerprint_of(json.dumps(facts).encode())

    def _read(self, file: File) -> bytes:
        try:
            return read_checked(self.folder / file.file, file.checksum).tobytes()
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def as_saved(self, table: SavedTable) -> SavedTable:
        """One of `tables` under the name that it was saved with, which its first values depend on."""
        return self.manifest.table(self._saved_names.get(table.spec.name, table.spec.name))

    def stored(self, table: SavedTable, *, with_waiting: bool = False) -> list[Stored]:
        """The files of its rows and then of its waiting ids, each from the newest link to the oldest."""
        name, links = self.as_saved(table).spec.name, []
        for folder, manifest in self._chain:
            links.append((folder.place, manifest.table(name)))
            if not links[-1][1].changes_only:
                break
        return [
            Stored(place, file, content, removed, link, saved.changes_only)
            for content in ([pb.Scan.ROWS, pb.Scan.WAITING] if with_waiting else [pb.Scan.ROWS])
            for link, (place, saved) in enumerate(links)
            for removed in (False, True)
            for file in saved.listing(content, removed=removed)
        ]

    def most_rows(self, table: SavedTable) -> int:
        """The exact count, unless a chain hides some rows of a table that does not store them all."""
        if table.has_every_row and table.spec.height:
            return table.spec.height
        return sum(each.file.rows for each in self.stored(table) if not each.removed)

    def count(self, table: SavedTable) -> int:
        """The rows in its files, which for an increment may take reading them."""
        if table.has_every_row or not table.changes_only:
            return self.most_rows(table)
        return sum(len(records["ids"]) for records in self.files(table))

    def records(self, table: SavedTable) -> Iterator[Records]:
        """Each row file's records, checked. An id that occurs twice is an error after the last."""
        with self.checking_ids(table, self.stored(table)) as add_ids:
            for records in self.files(table):
                add_ids(records["ids"])
                yield records

    @contextlib.contextmanager
    def checking_ids(
        self, table: SavedTable, stored: Sequence[Stored]
    ) -> Iterator[Callable[[Indices], None]]:
        """A block that hands over the visible ids of these files. At its end, a repeat or a gap is an error."""
        found = 0

        def add(ids: Indices) -> None:
            nonlocal found
            finder.add(ids)
            found += len(ids)

        try:
            with RepeatFinder(sum(each.file.rows for each in stored)) as finder:
                yield add
                repeat = finder.find()
        except OSError as error:
            raise CheckpointError(
                f"cannot check the ids of {table.spec}: {error}; set TMPDIR to a folder with room for 8 bytes each"
            ) from error
        if repeat is not None:
            raise CheckpointError(f"{str(self.folder)!r} is damaged: {table.spec} has id {repeat} twice")
        if table.has_every_row and found != table.spec.height:
            raise CheckpointError(
                f"{str(self.folder)!r} is damaged: {table.spec} has {found} rows, expected {table.spec.height}"
            )

    def files(self, table: SavedTable) -> Iterator[Records]:
        """As `records`, but each file is checked only by itself. What a newer link hides is left out."""
        stored, newer = self.stored(table), NewerIds()
        for each, records in zip(stored, self.read(table, stored), strict=True):
            kept = newer.not_hiding(each, records["ids"])
            if not each.removed and (kept is None or kept.any()):
                yield only(kept, records)

    def read(self, table: SavedTable, stored: Sequence[Stored]) -> Iterator[Records]:
        """All that these files hold, hidden or not."""
        return read_ahead(lambda each: self._read_rows(table, each), stored)

    def check_loadable(self, table: SavedTable, target: TableSpec, each: Stored, visible: Records) -> None:
        with _naming(each):
            check_loadable(table.spec, visible, self.optimizer_state, self.allow_non_finite)
            check_convertible(table.spec, target, visible)

    def _read_rows(self, table: SavedTable, each: Stored) -> Records:
        with _naming(each):
            records = read_row_file(each.folder / each.file.file, each.file.checksum)
            check_as_listed(table.spec, table.steps, each.listed(), records)
        return records


@contextlib.contextmanager
def _naming(each: Stored) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(
            f"{each.folder / each.file.file if each.link else each.file.file}: {error}"
        ) from None
