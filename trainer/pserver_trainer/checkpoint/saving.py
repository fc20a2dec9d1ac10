"""Saving, in three phases: write new row files, switch the manifest to them, delete the old ones."""

import contextlib
import functools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, LeaseLost, ViewLost
from pserver_proto.formats.row_files import checksum_of, encode_row_file
from pserver_proto.formats.saved_rows import flaw_in, in_storage_of
from pserver_proto.tables.spec import TableSpec

from ..copies import Copy
from ..protocol.shards import Lend, Op
from ..protocol.views import FrozenView, Piece, View, Wanted
from .folders.folder import Destination
from .manifest import File, Manifest, SavedTable
from .places import remove_file
from .progress import progress
from .roots import Roots

logger = logging.getLogger("pserver")

_WRITERS = 2


@contextlib.contextmanager
def saving(
    folder: Destination, extra: bytes | None, names: Sequence[str] | None, seconds: float
) -> Iterator[Copy[Manifest, None]]:
    """Open `folder` for a save, waiting for up to `seconds` for another that is using it."""
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise TypeError(f"extra is a {type(extra).__name__}, expected bytes")
    if names is not None and not names:
        raise ValueError(
            "tables is empty, so the checkpoint would hold none; name some, or pass None for all"
        )
    finish = functools.partial(_finish, folder, None if extra is None else bytes(extra))
    try:
        with folder.saving(seconds) as since:
            wanted = Wanted(names, track=since is not None, since=since or {})
            yield Copy(wanted, functools.partial(_write_rows, folder, wanted.track), finish)
    except (LeaseLost, ViewLost, OSError) as error:
        raise CheckpointError(f"cannot save to {str(folder.place)!r}: {error}") from error


def _write_rows(folder: Destination, in_series: bool, view: View, lend: Lend) -> Op[Manifest]:
    # A series tells its checkpoints apart by step, and an onlooker of asynchronous training has none of its own.
    step = view.step or max((table.steps for table in view.tables.values() if in_series), default=0)
    manifest = folder.begin(step)
    manifest.setup = [[f"{mark:016x}" for mark in marks.marks] for marks in view.infos[0].job.setup]
    tables = {
        name: SavedTable(
            table.spec,
            table.steps,
            changes_only=table.changes_only,
            cursor=table.cursor if in_series else "",
            written_only=table.written_only,
        )
        for name, table in view.tables.items()
    }
    manifest.tables = list(tables.values())
    rows = sum(table.rows for table in view.tables.values() if not table.changes_only)
    shard_folders = yield from _folders_on_shards(folder, manifest, view)
    with progress("saving", rows) as bar:
        if shard_folders and isinstance(view, FrozenView):
            try:
                flaw = yield from _let_shards_write(view, shard_folders, manifest, bar.update)
            except CheckpointError as error:
                raise CheckpointError(f"cannot save to {str(folder.place)!r}: {error}") from None
        else:
            with ThreadPoolExecutor(_WRITERS) as pool:
                writer = _RowFileWriter(folder, manifest.rows_folder, pool, bar.update)
                while not view.is_read:
                    for piece in (yield from view.read(lend)):
                        writer.add(tables[piece.table], piece)
                writer.wait(0)
            flaw = writer.flaw
    if flaw:
        logger.warning("%s, so loading %r will take allow_non_finite=True", flaw, str(folder.place))
    return manifest


def _folders_on_shards(folder: Destination, manifest: Manifest, view: View) -> Op[list[str]]:
    """Each shard's path for the new folder of rows, if all of them find the marker that is put there for a moment."""
    roots, marker = Roots(view.shards, view.infos), f"{manifest.rows_folder}/marker"
    if not (isinstance(view, FrozenView) and (paths := roots.paths(folder.begun, marker))):
        return []
    contents = [secrets.token_bytes(16)]
    folder.write(marker, contents)
    problem = yield from roots.find(paths, checksum_of(contents))
    remove_file(folder.begun / marker)
    if problem:
        roots.warn(problem)
    return [] if problem else [path.rpartition("/")[0] for path in paths]


def _let_shards_write(
    view: FrozenView, shard_folders: Sequence[str], manifest: Manifest, count_rows: Callable[[int], object]
) -> Op[str]:
    """Lists their files in the manifest. Names a number that is not finite, if there is one."""
    tables, flaw = {table.spec.name: table for table in manifest.tables}, ""
    while not view.is_read:
        for saved in (yield from view.save(shard_folders)):
            file, flaw = saved.file, flaw or saved.flaw
            listing = tables[saved.table].listing(file.content, removed=file.removed)
            listing.append(File(f"{manifest.rows_folder}/{file.path}", file.checksum, file.rows))
            count_rows(file.rows if file.content == pb.Scan.ROWS and not file.removed else 0)
    return flaw


def _finish(folder: Destination, extra: bytes | None, manifest: Manifest) -> None:
    if extra is not None:
        manifest.extra = File(f"{manifest.rows_folder}/extra.bin", checksum_of([extra]))
        folder.write(manifest.extra.file, [extra])
    folder.commit(manifest)


class _RowFileWriter:
    """A queue of row files, of which a few are written in the background while the next are fetched."""

    def __init__(
        self,
        folder: Destination,
        rows_folder: str,
        pool: ThreadPoolExecutor,
        count_rows: Callable[[int], object],
    ) -> None:
        self._folder = folder
        self._rows_folder = rows_folder
        self._pool = pool
        self._count_rows = count_rows
        self._count = 0
        self.flaw = ""
        """Names a number that is not finite, if there is one."""
        self._running: deque[tuple[Future[File], list[File]]] = deque()

    def add(self, table: SavedTable, piece: Piece) -> None:
        self.wait(_WRITERS)
        written = self._pool.submit(self._write, self._count, table.spec, piece)
        self._running.append((written, table.listing(piece.content, removed=piece.removed)))
        self._count += 1
        self._count_rows(len(piece.records.get("values", ())))

    def _write(self, number: int, spec: TableSpec, piece: Piece) -> File:
        # A scan, or a view of values alone, has widened 16-bit values. Narrowing them again is exact.
        records = in_storage_of(spec, piece.records)
        if not piece.removed and (flaw := flaw_in(spec, records)):
            self.flaw = flaw
        pieces, checksum = encode_row_file(records)
        file = File(f"{self._rows_folder}/{number:06d}.safetensors", checksum, len(piece.records["ids"]))
        self._folder.write(file.file, pieces)
        return file

    def wait(self, at_most: int) -> None:
        while len(self._running) > at_most:
            future, listing = self._running.popleft()
            listing.append(future.result())
