"""Ranks a piece of a frozen view. Only taking the piece needs the core, so a server does the rest in another thread."""

import numpy as np

from pserver_kernels.arrays import HostArray
from pserver_kernels.cpu.ranking import best_rows
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue
from pserver_proto.limits import queries_at_once
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, Records, view

from .freezing import Taken, take_piece
from .reads import answer_with
from .shard import ShardCore

_FLOAT64 = np.dtype("<f8")


def rank_view(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    wanted = request.rank_view
    screen(wanted, payload)
    piece, records = rank(take_piece(shard, wanted.key, wanted.piece, shard.now), wanted, payload)
    reply.piece.CopyFrom(piece)
    return answer_with(records, request, reply, allocate) if records else EMPTY


def screen(wanted: pb.RankView, payload: Payload) -> None:
    """Refuse a request that is past the limits, or whose arrays do not lie in its payload."""
    if not (wanted.k and wanted.count and wanted.width):
        raise InvalidValue(
            f"a ranking has k={wanted.k} and {wanted.count} queries of {wanted.width} components, "
            "expected at least 1 of each"
        )
    if wanted.count > (limit := queries_at_once(wanted.width, wanted.k)):
        raise InvalidValue(
            f"a ranking has {wanted.count} queries, over the limit of {limit} for {wanted.width} components "
            f"and k={wanted.k}; send fewer at a time"
        )
    _arrays(wanted, payload)


def _arrays(wanted: pb.RankView, payload: Payload) -> tuple[HostArray, HostArray]:
    return (
        view(payload, wanted.queries_at, (wanted.count, wanted.width), _FLOAT64),
        view(payload, wanted.floors_at, (wanted.count,), _FLOAT64),
    )


def rank(taken: Taken, wanted: pb.RankView, payload: Payload) -> tuple[pb.Piece, Records]:
    """The answer to a request that has passed `screen`."""
    queries, floors = _arrays(wanted, payload)
    if not np.isfinite(queries).all() or np.isnan(floors).any():
        raise InvalidValue("a ranking has a query that is not finite, or a floor that is NaN")
    piece = taken.piece
    if not (piece and piece.batches) or piece.removed:
        return pb.Piece(last=taken.last), {}
    if piece.content != pb.Scan.VALUES:
        raise InvalidValue(
            f"table {piece.table!r}: a ranking needs a view that was frozen with `values_only`"
        )
    rows = piece.joined()
    if (width := rows["values"].shape[1]) != wanted.width:
        raise InvalidValue(
            f"table {piece.table!r}: the queries have {wanted.width} components, expected {width}"
        )
    best = best_rows(rows["ids"], rows["values"], queries, floors, wanted.k)
    return pb.Piece(table=piece.table, last=taken.last), best._asdict()
