"""Fills the tables of a load that has begun. Shards read what they can themselves, and the client sends the rest."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pserver_proto import shard_pb2 as pb
from pserver_proto.formats.saved_rows import adapted, in_storage_of, only
from pserver_proto.limits import MAX_ROOT_FILES
from pserver_proto.tables.placement import Placement
from pserver_proto.wire.payload import Records, encode_chosen

from ...protocol.shards import Lend, Message, Op
from ..progress import progress
from .verifying import TablePlan, Verified, Verifier


def restore_rows(verifier: Verifier, load: int, lend: Lend) -> Op[None]:
    plans = verifier.plans
    rows = sum(int(plan.rows.sum()) for plan in plans)
    with progress("loading", rows) as bar:
        for plan in plans:
            yield from _TableFiller(verifier, plan, load, lend, bar.update).fill()


class _TableFiller:
    """The restoring of one table. Every shard hears of each exchange, or it would take the load for abandoned."""

    def __init__(
        self, verifier: Verifier, plan: TablePlan, load: int, lend: Lend, count_rows: Callable[[int], object]
    ) -> None:
        self._source, self._roots, self._shards = verifier.source, verifier.roots, verifier.roots.shards
        self._plan, self._load, self._lend, self._count_rows = plan, load, lend, count_rows
        self._placement = Placement(plan.target, self._shards.count)

    def fill(self) -> Op[None]:
        files = self._plan.files
        lacking = [set(file.shares) for file in files]
        yield from self._let_shards_read(files, lacking)
        left = [(file, shards) for file, shards in zip(files, lacking, strict=True) if shards]
        contents = self._source.read(self._plan.table, [file.stored for file, _ in left])
        for (file, shards), records in zip(left, contents, strict=True):
            yield from self._send(only(file.kept, records), shards)
        for records in self._plan.first_rows:
            yield from self._send(records, range(self._shards.count))

    def _let_shards_read(self, files: Sequence[Verified], lacking: Sequence[set[int]]) -> Op[None]:
        """Takes each shard out of `lacking` for the files from which it has restored its rows."""
        queues: list[deque[tuple[int, str]]] = [deque() for _ in range(self._shards.count)]
        for i, file in enumerate(files):
            if file.below_roots and (paths := self._roots.paths(file.stored.folder, file.stored.file.file)):
                for shard in file.shares:
                    queues[shard].append((i, paths[shard]))
        head = pb.RestoreFiles(
            load=self._load,
            spec=self._plan.target.to_message(),
            optimizer_state=self._source.optimizer_state,
            allow_non_finite=self._source.allow_non_finite,
        )
        while any(queues):
            asked = [[queue.popleft() for _ in range(min(len(queue), MAX_ROOT_FILES))] for queue in queues]
            messages = self._shards.each(restore_files=head)
            for shard, message in messages.items():
                for i, path in asked[shard]:
                    listed = files[i].stored.listed(path)
                    listed.kept = files[i].kept_bits
                    message.request.restore_files.files.append(listed)
            for shard, answer in (yield from self._shards.ask(messages)).items():
                reports = self._roots.reports(shard, answer, len(asked[shard]))
                for (i, _), report in zip(asked[shard], reports, strict=True):
                    if report.problem:
                        self._roots.warn(report.problem)
                        continue
                    lacking[i].remove(shard)
                    self._count_rows(files[i].shares[shard] if files[i].stored.content == pb.Scan.ROWS else 0)

    def _send(self, records: Records, lacking: Collection[int]) -> Op[None]:
        target = self._plan.target
        wanted = in_storage_of(target, adapted(records, target, self._source.optimizer_state))
        _, order, counts = self._placement.route(wanted["ids"])
        messages = {}
        for shard, own in enumerate(np.split(order, np.cumsum(counts[:-1]))):
            chosen = own if shard in lacking else own[:0]
            columns, payload = encode_chosen(wanted, chosen, functools.partial(self._lend, shard))
            restore = pb.Restore(
                load=self._load,
                table=target.name,
                records=columns,
                allow_non_finite=self._source.allow_non_finite,
            )
            messages[shard] = Message(pb.Request(restore=restore), payload)
            self._count_rows(len(chosen) if "values" in wanted else 0)
        yield from self._shards.ask(messages)
