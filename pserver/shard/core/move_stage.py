"""Where a shard stands in a move of its cluster to other shards. docs/protocol.md explains the stages."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch

PAUSE_SECONDS = 5.0
"""Shard 0 gives up a move whose mover has been silent for this long in the pause."""

_NEXT = {
    pb.Move.COPYING: (pb.Move.PAUSED, pb.Move.STAYED),
    pb.Move.PAUSED: (pb.Move.STAYED, pb.Move.LEFT),
    pb.Move.ARRIVING: (pb.Move.ARRIVED,),
}


class MoveStage:
    """The last move that a shard has heard of."""

    def __init__(self) -> None:
        self.take(pb.Move(), 0.0)

    def take(self, move: pb.Move, now: float) -> None:
        self.record = pb.Move()
        self.record.CopyFrom(move)
        self.is_closed = move.stage in (pb.Move.PAUSED, pb.Move.LEFT, pb.Move.ARRIVING)
        self.mover_seen = now

    def is_step(self, move: pb.Move) -> bool:
        """Whether `move` is a stage that may follow the present one."""
        present = self.record
        if move.number == present.number:
            return move.stage in _NEXT.get(present.stage, ())
        if move.number < present.number or present.stage == pb.Move.LEFT:
            return False
        if present.stage == pb.Move.ARRIVING and (move.stage, move.sources) != (
            present.stage,
            present.sources,
        ):
            raise ClusterMismatch(
                "another move has begun to fill it; finish that one, or start the shard again with no data"
            )
        return move.stage in (pb.Move.COPYING, pb.Move.ARRIVING)

    def is_abandoned(self, now: float) -> bool:
        return self.record.stage == pb.Move.PAUSED and now - self.mover_seen > PAUSE_SECONDS

    def shows_arrival(self, request: pb.Request) -> bool:
        """Whether its sender has been told that the move is decided. A mover's check for room shows nothing."""
        is_for_this_move = (
            self.record.stage == pb.Move.ARRIVING and request.despite_move == self.record.number
        )
        return is_for_this_move and not request.begin_load.check_only

    def refusal(self, despite: int, now: float) -> pb.Failure | None:
        """The answer of a shard that `is_closed`, unless the sender knows better."""
        move = self.record
        if move.stage == pb.Move.LEFT:
            message = f"its cluster has moved to {','.join(move.addresses)}"
            return pb.Failure(code=pb.Failure.CLUSTER_MISMATCH, message=message, move=move)
        if despite == move.number:
            self.mover_seen = now
            return None
        if move.stage == pb.Move.PAUSED:
            return pb.Failure(code=pb.Failure.BUSY, message="it is paused for a move", move=move)
        return pb.Failure(
            code=pb.Failure.CLUSTER_MISMATCH,
            message="a move is filling it; if that has stopped, run the same `pserver move` again",
        )
