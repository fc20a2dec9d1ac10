"""Saving, in three phases: write new row files, switch the manifest to them, delete the old ones."""

import contextlib
import functools
import logging
import os
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, LeaseLost
from pserver_proto.formats import atomic_files
from pserver_proto.formats.row_files import check_contents, write_row_file
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records

from ..protocol.session import Session
from ..protocol.shards import Lend, Op, unshared
from .folders import as_path, locked, progress
from .manifest import NAME, File, Manifest, SavedTable, check_replaceable, is_rows_folder, read_manifest
from .scanning import scan, whole_tables

logger = logging.getLogger("pserver")

_WRITERS = 2


def save(
    session: Session, path: str | os.PathLike[str], extra: bytes | None, lend: Lend = unshared
) -> Op[None]:
    folder = as_path(path)
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise TypeError(f"extra is a {type(extra).__name__}, expected bytes")
    yield from session.settle_if_there_is_room()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, session.shards.step_timeout, shared=False):
            check_replaceable(folder)
            try:
                manifest = yield from session.shards.pinned(functools.partial(_fetch, session, folder, lend))
                _switch(folder, manifest, None if extra is None else bytes(extra))
            finally:
                _remove_unused(folder)
    except LeaseLost as error:
        raise CheckpointError(f"cannot save to {str(folder)!r}: time after time, {error}") from None
    except OSError as error:
        raise CheckpointError(f"cannot save to {str(folder)!r}: {error}") from error


def _fetch(session: Session, folder: Path, lend: Lend, lease: int, state: pb.Round) -> Op[Manifest]:
    # A save that was killed, or cut short by a restart, must not take this one's space.
    _remove_unused(folder)
    infos = yield from session.shards.describe()
    tables = whole_tables(infos).values()
    manifest = Manifest(secrets.token_hex(8), session.writer.applied_step or state.step)
    manifest.setup = [[f"{mark:016x}" for mark in marks.marks] for marks in infos[0].job.setup]
    manifest.tables = [
        SavedTable(TableSpec.from_message(sections[0].spec), max(section.steps for section in sections))
        for sections in tables
    ]
    rows = sum(section.rows for sections in tables for section in sections)
    with ThreadPoolExecutor(_WRITERS) as pool, progress("saving", rows) as bar:
        writer = _RowFileWriter(folder / manifest.rows_folder, pool, bar.update)
        for table in manifest.tables:
            for content, listing in ((pb.Scan.ROWS, table.row_files), (pb.Scan.WAITING, table.waiting)):
                take = functools.partial(writer.add, table.spec, listing)
                yield from scan(session.shards, lend, lease, table.spec.name, content, take)
        writer.wait(0)
    if writer.flaw:
        logger.warning("%s, so loading %r will take allow_non_finite=True", writer.flaw, str(folder))
    return manifest


def _switch(folder: Path, manifest: Manifest, extra: bytes | None) -> None:
    if extra is not None:
        manifest.extra = File(f"{manifest.rows_folder}/extra.bin", xxhash.xxh3_64_hexdigest(extra))
        atomic_files.write_synced(folder / manifest.extra.file, [extra])
    atomic_files.sync_folder(folder / manifest.rows_folder)
    atomic_files.sync_folder(folder)
    atomic_files.sync_parent(folder)
    manifest.write(folder)


def _remove_unused(folder: Path) -> None:
    """Remove the row files that the manifest does not name, if that is certain. Otherwise the next save does."""
    with contextlib.suppress(OSError, CheckpointError):
        used = read_manifest(folder).rows_folder if (folder / NAME).exists() else None
        if unused := [path for path in folder.iterdir() if is_rows_folder(path) and path.name != used]:
            atomic_files.sync_folder(folder)  # A power cut must not bring back the manifest that names them.
            for path in unused:
                atomic_files.remove(path)


class _RowFileWriter:
    """A queue of row files, of which a few are written in the background while the next are fetched."""

    def __init__(self, folder: Path, pool: ThreadPoolExecutor, count_rows: Callable[[int], object]) -> None:
        folder.mkdir()
        self._folder = folder
        self._pool = pool
        self._count_rows = count_rows
        self._count = 0
        self.flaw = ""
        """Names a number that is not finite, if there is one."""
        self._running: deque[tuple[Future[File], list[File]]] = deque()

    def add(self, spec: TableSpec, listing: list[File], records: Records) -> None:
        self.wait(_WRITERS)
        self._running.append((self._pool.submit(self._write, self._count, spec, records), listing))
        self._count += 1
        self._count_rows(len(records.get("values", ())))

    def _write(self, number: int, spec: TableSpec, records: Records) -> File:
        try:
            check_contents(spec, records)
        except ValueError as error:
            self.flaw = str(error)
        path = self._folder / f"{number:06d}.safetensors"
        return File(f"{self._folder.name}/{path.name}", write_row_file(path, records), len(records["ids"]))

    def wait(self, at_most: int) -> None:
        while len(self._running) > at_most:
            future, listing = self._running.popleft()
            listing.append(future.result())
