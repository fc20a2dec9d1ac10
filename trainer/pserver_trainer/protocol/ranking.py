"""Has the shards rank a frozen view piece by piece, and merges what they find."""

import functools

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError, TableConflict
from pserver_proto.limits import queries_at_once
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records, encode_records

from .shards import Lend, Message, Op, Shards
from .views import Reader, Wanted, records_of


class _Batch:
    """As many queries as fit in one request, with the best rows that have been found for them."""

    def __init__(self, queries: HostArray, k: int) -> None:
        self._queries, self._k = queries, k
        self._floors = np.full(len(queries), -np.inf)
        """For each query, a score that `k` rows are known to reach."""
        self._found = [(np.empty(0, np.int16), np.empty(0, np.int64), np.empty(0))]
        """The places of queries, ids and scores."""
        self._unmerged = 0

    def message(self, key: int, piece: int, shard: int, lend: Lend) -> Message:
        arrays = {"queries": self._queries, "floors": self._floors}
        located, payload = encode_records(arrays, functools.partial(lend, shard))
        (count, width), (queries_at, floors_at) = self._queries.shape, (each.at for each in located.columns)
        wanted = pb.RankView(
            key=key,
            piece=piece,
            k=self._k,
            count=count,
            width=width,
            queries_at=queries_at,
            floors_at=floors_at,
        )
        return Message(pb.Request(rank_view=wanted), payload)

    def add(self, records: Records) -> None:
        places = np.arange(len(self._queries), dtype=np.int16).repeat(records["counts"])
        self._found.append((places, records["ids"], records["scores"]))
        self._unmerged += len(places)
        # A merge sorts all that is kept, so it waits until as much again has come.
        if self._unmerged >= len(self._queries) * self._k:
            self.merge()

    def merge(self) -> tuple[Indices, HostArray]:
        """Keep each query's best, and return them in order."""
        places, ids, scores = map(np.concatenate, zip(*self._found, strict=True))
        order = np.lexsort((ids, -scores, places))  # NaN comes last.
        counts = np.bincount(places, minlength=len(self._queries))
        # All queries have met the same rows, so they have equally many unless each has at least `k`.
        best = order[(np.cumsum(counts) - counts)[:, None] + np.arange(min(self._k, counts.min()))]
        kept = best.ravel()
        self._found, self._unmerged = [(places[kept], ids[kept], scores[kept])], 0
        if best.shape[1] == self._k:
            self._floors = np.fmax(scores[best[:, -1]], -np.inf)
        return ids[best], scores[best]


def rank(
    shards: Shards, reader: Reader, spec: TableSpec, queries: HostArray, k: int, lend: Lend
) -> Op[tuple[Indices, HostArray]]:
    """`queries` is a matrix of float64 components. Raises ViewLost if a shard ends the view."""
    view = yield from reader.freeze_on(shards, Wanted([spec.name], values_only=True, count=not len(queries)))
    if not view:
        # A shard that knows the operation refuses an empty one.
        answers = yield from shards.ask(shards.each(rank_view=pb.RankView()), check=False)
        old = [shard for shard, (reply, _) in answers.items() if not reply.HasField("failure")]
        raise _too_old(spec, shards.name(min(old)) if old else "some shard")
    table = view.tables[spec.name]
    if table.spec.spec_hash(shards.count) != spec.spec_hash(shards.count):
        raise TableConflict(f"{spec} has been made again with another spec; attach to it again")
    k = min(k, (spec.height or 0) if spec.is_dense else table.rows)
    if not (k and len(queries)):
        return np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
    step = queries_at_once(queries.shape[1], k)
    batches = [_Batch(queries[start : start + step], k) for start in range(0, len(queries), step)]
    unread, piece = dict(enumerate(view.keys)), 0
    while unread:
        piece += 1
        # A view gives its latest piece again, so every batch meets the same rows.
        asked = dict(unread)
        for batch in batches:
            answers = yield from shards.ask(
                {s: batch.message(key, piece, s, lend) for s, key in asked.items()}
            )
            for shard, answer in answers.items():
                if not answer.reply.HasField("piece"):
                    raise _too_old(spec, shards.name(shard))
                if answer.reply.piece.last:
                    unread.pop(shard, None)
                if answer.reply.piece.table:
                    batch.add(records_of(answer))
            # While any shard has rows, all are asked, since a shard ends the view of a reader that is silent.
            if not any(answer.reply.piece.table for answer in answers.values()):
                break
    ids, scores = zip(*(batch.merge() for batch in batches), strict=True)
    return np.concatenate(ids), np.concatenate(scores)


def _too_old(spec: TableSpec, shard: str) -> PServerError:
    return PServerError(f"{spec}: {shard} is too old for top_k(); upgrade it")
