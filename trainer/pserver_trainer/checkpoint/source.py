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

    def __init__(self, folder: Path, names: Sequence[str] | None, optimizer_state: bool) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.optimizer_state = optimizer_state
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

    def verify(self, placements: Sequence[Placement]) -> list[Shares]:
        """Read everything once, and refuse whatever a shard would. Counts each table's ids by shard."""
        with progress("verifying", sum(table.rows for table in self.tables)) as bar:
            return [self._verify(*pair, bar.update) for pair in zip(self.tables, placements, strict=True)]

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
        with RepeatFinder(sum(file.rows for file in listing)) as finder:
            for records in self.files(table, listing, for_training=for_training):
                finder.add(records["ids"])
                yield records
            if (repeat := finder.find()) is not None:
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
                    check_contents(table.spec, records if self.optimizer_state else without_state(records))
                if table.spec.height is not None:
                    check_range(records["ids"], table.spec.height)
                if "touched" in records:
                    check_range(records["touched"], table.steps + 1, "touched")
            except ValueError as error:
                raise CheckpointError(f"{file.file}: {error}") from None
            return records

        return read_ahead(read, listing)
