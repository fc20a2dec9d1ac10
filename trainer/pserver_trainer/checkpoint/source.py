"""Reads a checkpoint's files, checking each."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from pserver_kernels.arrays import check_range
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import check_records, read_ahead, read_checked, read_row_file
from pserver_proto.wire.payload import Records

from ..protocol.session import fingerprint_of
from .folders import progress
from .manifest import File, SavedTable, read_manifest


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
        self._verified = False

    def _read(self, file: File) -> bytes:
        try:
            return read_checked(self.folder / file.file, file.checksum)
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def verify(self) -> None:
        if not self._verified:
            with progress("verifying", sum(table.rows for table in self.tables)) as bar:
                for table in self.tables:
                    for records in self.records(table, [*table.row_files, *table.waiting]):
                        bar.update(len(records.get("values", ())))
            self._verified = True

    def records(self, table: SavedTable, listing: Sequence[File]) -> Iterator[Records]:
        """Each row file's records, checked."""

        def read(file: File) -> Records:
            try:
                records = read_row_file(self.folder / file.file, file.checksum)
                check_records(table.spec, records)
                if len(records["ids"]) != file.rows:
                    raise ValueError(f"it has {len(records['ids'])} rows, expected {file.rows}")
                if table.spec.height is not None:
                    check_range(records["ids"], table.spec.height)
                if "touched" in records:
                    check_range(records["touched"], table.steps + 1, "touched")
            except ValueError as error:
                raise CheckpointError(f"{file.file}: {error}") from None
            return records

        return read_ahead(read, listing)
