"""Answers the requests for files below the checkpoint root. Threads do the I/O, so the core never waits for it."""

import asyncio
import contextlib
import functools
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, InvalidValue, to_failure
from pserver_proto.limits import MAX_CHECKED_IDS, MAX_COUNT, MAX_ROOT_FILES
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, Records

from ..core.operations import operation_of
from ..core.reads import answer_with
from ..storage import own_rows
from ..storage.checkpoint_root import CheckpointRoot
from .jobs import Jobs
from .runner import Runner, patience

T = TypeVar("T")

_THREADS = 4
_PIECES_AT_ONCE = 8 * MAX_ROOT_FILES
"""Many pieces of an increment are empty, and make no file."""
_BUSY_WAIT_MS = 1000


class _Outcome(NamedTuple):
    """What a job adds to the core's reply."""

    reply: pb.Reply
    ids: Records | None = None


class RootRequests:
    """A shard's checkpoint root, if it has one, and the work that is going on there."""

    def __init__(self, runner: Runner, root: CheckpointRoot | None) -> None:
        self._runner, self._root = runner, root
        self._shard, self._shards = runner.core.catalog.shard, runner.core.catalog.shards
        self._pool = ThreadPoolExecutor(_THREADS, "pserver-files")
        self._jobs = Jobs[_Outcome]("reading or writing files below its checkpoint root")

    def describe(self, info: pb.ShardInfo) -> None:
        info.checkpoint_root = self._root.name if self._root else ""

    async def complete(self, request: pb.Request, reply: pb.Reply, allocate: Allocate) -> Payload:
        """Do the work of a request that the core has admitted, and add the outcome to the core's reply."""
        operation = operation_of(request)
        try:
            message = getattr(request, operation.name).SerializeToString(deterministic=True)
            outcome = await self._jobs.outcome(
                operation.name.encode() + hashlib.sha256(message).digest(),
                self._work_for(request),
                patience(request),
                once=request.HasField("save_view"),
            )
        except REFUSALS as refusal:
            reply.failure.CopyFrom(to_failure(refusal))
            return EMPTY
        reply.MergeFrom(outcome.reply)
        return answer_with(outcome.ids, request, reply, allocate) if outcome.ids else EMPTY

    def _work_for(self, request: pb.Request) -> Callable[[], Coroutine[Any, Any, _Outcome]]:
        """Refuses a bad path, or a request past a limit, before any file is touched."""
        if not (root := self._root):
            raise InvalidValue("the shard has no --checkpoint-root")
        if request.HasField("save_view"):
            root.file(f"{request.save_view.folder}/{own_rows.new_name(self._shard, 0)}")
            return functools.partial(self._save, root, request.save_view)
        if request.HasField("find_file"):
            _screen(root, [request.find_file.file])
            return functools.partial(self._find, root, request.find_file.file)
        if request.HasField("check_files"):
            _screen(root, request.check_files.files)
            return functools.partial(self._check, root, request.check_files)
        _screen(root, request.restore_files.files)
        return functools.partial(self._restore, root, request.restore_files)

    def _start(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)

    async def _each(
        self, work: Callable[[pb.ListedFile], T], files: Iterable[pb.ListedFile]
    ) -> AsyncGenerator[T, None]:
        """`work` of each file in turn, with the next few under way."""
        running: deque[asyncio.Future[T]] = deque()
        try:
            for file in files:
                running.append(self._start(work, file))
                if len(running) == _THREADS:
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            await asyncio.gather(*running, return_exceptions=True)

    async def _save(self, root: CheckpointRoot, wanted: pb.SaveView) -> _Outcome:
        writes: list[asyncio.Future[pb.SavedFile]] = []
        try:
            for number in range(wanted.piece, wanted.piece + _PIECES_AT_ONCE):
                if len(writes) >= _THREADS:
                    await writes[-_THREADS]
                piece, spec, last = await self._runner.take_piece(wanted.key, number)
                if piece and piece.batches:
                    name = own_rows.new_name(self._shard, number)
                    writes.append(self._start(own_rows.write, root, wanted.folder, name, piece, spec))
                if last or len(writes) == MAX_ROOT_FILES:
                    break
        finally:
            # A client that hears of a failure removes the folder, so nothing may be written there afterwards.
            await asyncio.gather(*writes, return_exceptions=True)
        saved = [write.result() for write in writes]
        return _Outcome(pb.Reply(saved=saved, piece=pb.Piece(last=last), cursor=0 if last else number + 1))

    async def _find(self, root: CheckpointRoot, file: pb.ListedFile) -> _Outcome:
        return _Outcome(pb.Reply(reports=[await self._start(own_rows.find, root, file)]))

    async def _check(self, root: CheckpointRoot, wanted: pb.CheckFiles) -> _Outcome:
        if wanted.table.steps > MAX_COUNT:
            raise InvalidValue(
                f"a table's count of steps is {wanted.table.steps}, over the limit of {MAX_COUNT}"
            )
        check = functools.partial(own_rows.check, root, wanted, TableSpec.from_message(wanted.table.spec))
        checked = [each async for each in self._each(check, wanted.files)]
        ids = {str(place): each.ids for place, each in enumerate(checked) if each.ids is not None}
        return _Outcome(pb.Reply(reports=[each.report for each in checked]), ids)

    async def _restore(self, root: CheckpointRoot, wanted: pb.RestoreFiles) -> _Outcome:
        spec, reports = TableSpec.from_message(wanted.spec), []
        prepare = functools.partial(own_rows.prepare, root, wanted, spec, self._shard, self._shards)
        async with contextlib.aclosing(self._each(prepare, wanted.files)) as prepared:
            async for report, restore, payload in prepared:
                reports.append(report)
                if restore and (failure := await self._apply(restore, payload)):
                    return _Outcome(pb.Reply(failure=failure))
        return _Outcome(pb.Reply(reports=reports))

    async def _apply(self, restore: pb.Restore, payload: Payload) -> pb.Failure | None:
        """A Restore is BUSY only while a snapshot runs, so this wait ends."""
        while True:
            reply, _ = await self._runner.execute(pb.Request(restore=restore, wait_ms=_BUSY_WAIT_MS), payload)
            if reply.failure.code != pb.Failure.BUSY:
                return reply.failure if reply.HasField("failure") else None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _screen(root: CheckpointRoot, files: Sequence[pb.ListedFile]) -> None:
    if len(files) > MAX_ROOT_FILES:
        raise InvalidValue(f"a request lists {len(files)} files, over the limit of {MAX_ROOT_FILES}")
    if (rows := sum(file.rows for file in files)) > MAX_CHECKED_IDS:
        raise InvalidValue(f"a request's files have {rows} ids, over the limit of {MAX_CHECKED_IDS}")
    for file in files:
        root.file(file.path)
        if len(file.kept) not in (0, -(-file.rows // 8)):
            raise InvalidValue(f"{file.path!r}: `kept` has {len(file.kept)} bytes, expected one bit per row")
