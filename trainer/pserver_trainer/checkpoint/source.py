"""Reads a checkpoint's files, checking each."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import Indices, check_range
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import (
    check_contents,
    check_records,
    read_ahead,
    read_checked,
    read_row_file,
)
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records

from ..protocol.session import fingerprint_of
from .folders import progress
from .manifest import File, SavedTable, read_manifest
from .repeats import RepeatFinder


class Shares(NamedTuple):
    """How many of a table's rows, and of its ids that wait for admission, belong to each shard."""

    rows: Indices
    waiting: Indices


def without_state(records: Records) -> Records:
    """What a load takes with `optimizer_state=False`."""
    return {name: array for name, array in records.items() if name not in ("state", "touched")}


class Source:
    """A checkpoint, and the choice of what to take from it."""

    def __init__(
        self, folder: Path, names: Sequence[str] | None, optimizer_state: bool, allow_non_finite: bool = False
    ) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.optimizer_state = optimizer_state
        self.allow_non_finite = allow_non_finite
        self._verified: tuple[Sequence[TableSpec], list[Shares]] | None = None
        self.tables = (
            self.manifest.tables if names is None else [self.manifest.table(n) for n in dict.fromkeys(names)]
        )
        self.step = self.manifest.step if names is None else None
        self.extra = self._read(self.manifest.extra) if self.manifest.extra else None
        self.fingerprint = fingerprint_of(
            json.dumps([self.manifest.id, names and sorted(names), optimizer_state]).encode()
        )

    def _read(self, file: File) -> bytes:
        try:
            return read_checked(self.folder / file.file, file.checksum)
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def verify(self, specs: Sequence[TableSpec], shards: int) -> list[Shares]:
        """Read everything once, and refuse whatever a shard would. Counts each table's ids by shard."""
        if self._verified is None or self._verified[0] != specs:
            pairs = zip(self.tables, specs, strict=True)
            with progress("verifying", sum(table.rows for table in self.tables)) as bar:
                shares = [self._verify(table, Placement(spec, shards), bar.update) for table, spec in pairs]
            self._verified = specs, shares
        return self._verified[1]

    def _verify(self, table: SavedTable, placement: Placement, count_rows: Callable[[int], object]) -> Shares:
        shares = Shares(*np.zeros((2, len(placement.heights)), np.int64))
        for records in self.records(table, [*table.row_files, *table.waiting], for_training=True):
            counted = shares.waiting if "counts" in records else shares.rows
            counted += placement.route(records["ids"]).counts
            count_rows(len(records.get("values", ())))
        return shares

    def records(
        self, table: SavedTable, listing: Sequence[File], *, for_training: bool = False
    ) -> Iterator[Records]:
        """Each row file's records, checked. An id that occurs twice is an error after the last.

        With `for_training`, numbers that are not finite are refused too.
        """
        try:
            with RepeatFinder(sum(file.rows for file in listing)) as finder:
                for records in self.files(table, listing, for_training=for_training):
                    finder.add(records["ids"])
                    yield records
                repeat = finder.find()
        except OSError as error:
            raise CheckpointError(
                f"cannot check the ids of {table.spec}: {error}; set TMPDIR to a folder with room for 8 bytes each"
            ) from error
        if repeat is not None:
            raise CheckpointError(f"{str(self.folder)!r} is damaged: {table.spec} has id {repeat} twice")

    def files(
        self, table: SavedTable, listing: Sequence[File], *, for_training: bool = False
    ) -> Iterator[Records]:
        """As `records`, but each file is checked only by itself."""
        of_waiting_ids = set(table.waiting)

        def read(file: File) -> Records:
            try:
                records = read_row_file(self.folder / file.file, file.checksum)
                check_records(table.spec, records)
                if len(records["ids"]) != file.rows:
                    raise ValueError(f"it has {len(records['ids'])} rows, expected {file.rows}")
                if ("counts" in records) != (file in of_waiting_ids):
                    raise ValueError("it is in the wrong one of the lists of rows and of waiting ids")
                if for_training:
                    self._check_contents(table.spec, records)
                if table.spec.height is not None:
                    check_range(records["ids"], table.spec.height)
                if "touched" in records:
                    check_range(records["touched"], table.steps + 1, "touched")
            except ValueError as error:
                raise CheckpointError(f"{file.file}: {error}") from None
            return records

        return read_ahead(read, listing)

    def _check_contents(self, spec: TableSpec, records: Records) -> None:
        wanted = records if self.optimizer_state else without_state(records)
        try:
            check_contents(spec, wanted, finite=not self.allow_non_finite)
        except ValueError as error:
            if "counts" in records:
                raise
            raise ValueError(f"{error}; allow_non_finite=True (--allow-non-finite) loads it anyway") from None
