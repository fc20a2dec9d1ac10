"""A whole move: look at both clusters, make attempts until one is decided, and tell every shard the outcome."""

import secrets

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, Moved, PServerError, ShardUnavailable

from ..protocol.shards import Op, Shards, at_stage, infos_of
from .attempt import RANDOM_BITS, Attempt, Setback
from .progress import Progress
from .target import check_empty, check_room

_ATTEMPTS = 5


class Mover:
    """The taker of one cluster to new shards. It stores nothing, so it may be killed at any moment."""

    def __init__(self, old: Shards, new: Shards, progress: Progress) -> None:
        self._old, self._new, self._progress = old, new, progress
        self._attempt: Attempt | None = None

    def run(self) -> Op[list[str]]:
        """Make the move, or finish it if it has been decided. After an error, call `give_up`.

        Returns the addresses that clients are told.
        """
        try:
            move = yield from self._decide()
        except Moved:
            if not self._old.successor:
                raise
            move = self._old.departure
            self._check_is_ours(move)
        self._attempt = None
        try:
            yield from self._announce(move)
        except ShardUnavailable as error:
            raise ShardUnavailable(
                f"{error} (the cluster has moved, but not every shard knows; run the same command again)"
            ) from None
        return list(move.addresses)

    def give_up(self) -> Op[None]:
        """End the pause now, rather than when old shard 0 misses the mover."""
        attempt, self._attempt = self._attempt, None
        if attempt:
            yield from attempt.give_up()

    def _decide(self) -> Op[pb.Move]:
        attempts_left = _ATTEMPTS
        while True:
            try:
                self._attempt = Attempt(self._old, self._new, (yield from self._prepare()), self._progress)
                return (yield from self._attempt.run())
            except Setback as setback:
                yield from self.give_up()
                if not (attempts_left := attempts_left - 1):
                    raise PServerError(f"the move was given up {_ATTEMPTS} times: {setback}") from None
                self._progress.starting_again(str(setback))

    def _prepare(self) -> Op[int]:
        """Check all that can be checked beforehand, and choose a number above any that a shard has heard of."""
        old, new = self._old, self._new
        old.despite_move = 0
        # In this order, tables that another mover has just handed over are not taken for a stranger's.
        new_infos = yield from _look(new, "--to")
        yield from old.open(bind=True)
        old_infos = yield from _look(old, "--from")
        check_empty(new, new_infos, old.lineages)
        try:
            yield from check_room(new, new_infos, old_infos)
        except ClusterMismatch as error:  # Another mover's message has come since the look.
            raise Setback(str(error)) from None
        attempts = max(info.move.number for info in [*old_infos, *new_infos]) >> RANDOM_BITS
        return (attempts + 1) << RANDOM_BITS | secrets.randbits(RANDOM_BITS)

    def _check_is_ours(self, move: pb.Move) -> None:
        if (self._new.lineages, self._old.count) != (list(move.targets), len(move.sources)):
            raise ClusterMismatch(
                f"--from: the cluster has already moved from {len(move.sources)} shards to "
                f"{','.join(move.addresses)}; to move it again, pass those as --from"
            )

    def _announce(self, move: pb.Move) -> Op[None]:
        """Each shard syncs its log before it answers. Clients do not wait for that, as old shard 0 tells them."""
        old, new = self._old, self._new
        self._progress.handed_over()
        yield from new.ask(new.each(move=at_stage(move, pb.Move.ARRIVED)))
        old.lineages = list(move.sources)
        old.despite_move = 0
        # An old shard that has been replaced since needs no telling, and refuses.
        yield from old.ask(old.each(move=move), check=False)


def _look(shards: Shards, flag: str) -> Op[list[pb.ShardInfo]]:
    """Describe shards whatever stage they are at, and learn their lineages."""
    infos = infos_of((yield from shards.ask(shards.each(move=pb.Move()))))
    for shard, info in enumerate(infos):
        if not info.HasField("move"):
            raise PServerError(f"{flag}: {shards.name(shard)} is too old for pserver move; upgrade it")
        if (info.index, info.shards) != (shard, shards.count):
            raise ClusterMismatch(
                f"{flag}: {shards.addresses[shard]} is shard {info.index} of {info.shards}, but is listed as shard "
                f"{shard} of {shards.count}; list every shard once, in order"
            )
    shards.lineages = [info.lineage for info in infos]
    return infos
