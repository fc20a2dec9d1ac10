"""Answers the requests to rank a view. One thread does the arithmetic, outside the core, so training goes on."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import xxhash

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, to_failure
from pserver_proto.wire.payload import EMPTY, Allocate, Payload, Records

from ..core import ranking
from ..core.reads import answer_with
from ..core.views import MAX_VIEWS
from .jobs import Jobs
from .runner import Runner, patience


class Rankings:
    """The pieces that a shard is ranking, or that wait their turn. It does in steps what `ranking.rank_view` does."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._pool = ThreadPoolExecutor(1, "pserver-ranking", _limit_blas)
        self._jobs = Jobs[tuple[pb.Piece, Records]]("ranking rows", MAX_VIEWS)

    async def execute(
        self, request: pb.Request, payload: Payload, allocate: Allocate
    ) -> tuple[pb.Reply, Payload]:
        # The core sees to all that rides on the request, such as its lineage and a commit.
        rest, wanted = pb.Request(), request.rank_view
        rest.CopyFrom(request)
        rest.ClearField("rank_view")
        reply, _ = await self._runner.execute(rest, EMPTY)
        if reply.HasField("failure"):
            return reply, EMPTY
        try:
            ranking.screen(wanted, payload)
            piece, records = await self._jobs.outcome(
                wanted.SerializeToString(deterministic=True) + xxhash.xxh3_128_digest(payload.data),
                functools.partial(self._rank, wanted, payload),
                patience(request),
                once=False,
            )
            result = answer_with(records, request, reply, allocate) if records else EMPTY
        except REFUSALS as refusal:
            reply.failure.CopyFrom(to_failure(refusal))
            return reply, EMPTY
        reply.piece.CopyFrom(piece)
        return reply, result

    async def _rank(self, wanted: pb.RankView, payload: Payload) -> tuple[pb.Piece, Records]:
        taken = await self._runner.take_piece(wanted.key, wanted.piece)
        return await asyncio.get_running_loop().run_in_executor(
            self._pool, ranking.rank, taken, wanted, payload
        )

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _limit_blas() -> None:
    """It runs in the thread that multiplies, since OpenMP's limit is per thread."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")
