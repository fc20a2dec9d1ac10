"""Saving, in three phases: write new parts, switch the manifest to them, delete the old ones."""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from pserver_proto import files
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, LeaseLost
from pserver_proto.parts import write_part
from pserver_proto.payload import Records, decode_records
from pserver_proto.table_spec import TableSpec

from ..protocol.session import Session
from ..protocol.shards import Message, Op, Shards
from ..protocol.tables import sections_of
from .folders import locked, progress
from .manifest import File, Manifest, SavedTable, check_replaceable, is_parts_folder

_TRIES = 5
_WRITERS = 2


def save(session: Session, folder: Path, extra: bytes | None) -> Op[None]:
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise TypeError(f"extra is a {type(extra).__name__}, expected bytes")
    if (session.member or session.writer).pending:
        yield from session.settle()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, session.shards.step_timeout, shared=False):
            check_replaceable(folder)
            for attempt in range(1, _TRIES + 1):
                try:
                    return (yield from _save_once(session, folder, extra))
                except LeaseLost as error:
                    # A shard has restarted, so steps may have gone on. The parts so far are of no use.
                    if attempt == _TRIES:
                        raise CheckpointError(f"the save was cut short {_TRIES} times: {error}") from None
    except OSError as error:
        raise CheckpointError(f"cannot save to {str(folder)!r}: {error}") from error


def _save_once(session: Session, folder: Path, extra: bytes | None) -> Op[None]:
    manifest = Manifest(secrets.token_hex(8), 0)
    parts = folder / f"parts-{manifest.id}"
    parts.mkdir()
    try:
        with ThreadPoolExecutor(_WRITERS) as pool:
            writer = _PartWriter(parts, pool)

            def fetch(lease: int, state: pb.Round) -> Op[None]:
                manifest.step = session.writer.step or state.step
                yield from _fetch(session.shards, lease, manifest, writer)

            yield from session.shards.pinned(fetch)
            writer.wait(0)
        if extra is not None:
            files.write_synced(parts / "extra.bin", [bytes(extra)])
            manifest.extra = File(f"{parts.name}/extra.bin", xxhash.xxh3_64_hexdigest(bytes(extra)))
        files.sync_folder(parts)
        files.sync_folder(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            files.remove(parts)
        raise
    manifest.write(folder)
    files.sync_folder(folder.resolve().parent)
    for old in folder.iterdir():
        if is_parts_folder(old) and old != parts:
            with contextlib.suppress(OSError):  # The checkpoint is whole, and the next save tries again.
                files.remove(old)


class _PartWriter:
    """Writes a few parts in the background while the next are fetched."""

    def __init__(self, folder: Path, pool: ThreadPoolExecutor) -> None:
        self._folder, self._pool, self._count = folder, pool, 0
        self._running: deque[tuple[Future[str], Callable[[str], None]]] = deque()

    def add(self, records: Records, listing: list[File]) -> None:
        self.wait(_WRITERS)
        name, rows = f"{self._count:06d}.safetensors", len(records["ids"])
        self._count += 1
        future = self._pool.submit(write_part, self._folder / name, records)
        self._running.append(
            (future, lambda checksum: listing.append(File(f"{self._folder.name}/{name}", checksum, rows)))
        )

    def wait(self, at_most: int) -> None:
        while len(self._running) > at_most:
            future, done = self._running.popleft()
            done(future.result())


def _fetch(shards: Shards, lease: int, manifest: Manifest, writer: _PartWriter) -> Op[None]:
    infos = yield from shards.describe()
    manifest.setup = [[f"{mark:016x}" for mark in marks.marks] for marks in infos[0].job.setup]
    rows = 0
    for name in sorted({table.spec.name for info in infos for table in info.tables}):
        found = sections_of(infos, name)
        if len(found) == shards.count:
            manifest.tables.append(
                SavedTable(TableSpec.from_message(found[0].spec), max(t.steps for t in found.values()))
            )
            rows += sum(table.rows for table in found.values())
        elif any(table.written for table in found.values()):
            raise CheckpointError(f"table {name!r} is on only some shards; drop it, or load a checkpoint")
    with progress("saving", rows) as bar:
        for table in manifest.tables:
            for content, listing in ((pb.Scan.ROWS, table.parts), (pb.Scan.WAITING, table.waiting)):
                cursors = dict.fromkeys(range(shards.count), 0)
                while cursors:
                    # Every shard hears from the lease, also one that has nothing more to send.
                    messages = shards.each(lease=lease)
                    for shard, cursor in list(cursors.items())[: 2 * _WRITERS]:
                        scan = pb.Scan(table=table.spec.name, content=content, cursor=cursor)
                        messages[shard] = Message(pb.Request(lease=lease, scan=scan))
                    for shard, (reply, payload) in (yield from shards.ask(messages)).items():
                        if messages[shard].request.HasField("scan"):
                            records = decode_records(reply.records, payload)
                            if len(records.get("ids", ())):
                                writer.add(records, listing)
                                bar.update(len(records.get("values", ())))
                            cursors[shard] = reply.cursor
                            if not reply.cursor:
                                del cursors[shard]
    if infos[0].needs_load:
        raise CheckpointError("the shards have lost their tables, so there is nothing to save")
