"""One attempt at a move: copy, catch up, pause, and ask old shard 0 to decide it."""

import math
from collections.abc import Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, ClusterMismatch, JobConflict, PServerError, ViewLost

from ..protocol.shards import Answers, Op, Shards, at_stage, infos_of
from ..protocol.views import Reader, View
from .brake import Brake
from .copier import Copier
from .handover import counters, last_writes, merged_job
from .progress import Progress

RANDOM_BITS = 24
"""A move's number counts attempts in its high bits and is random in these, so that of two at once, one wins."""
SHORT_PASS_SECONDS = 0.2
SMALL_PASS_BYTES = 4 << 20
"""After a pass that is this short or this small, the next is made in the pause."""
MAX_PASSES = 30
"""After this many, the writers are paused however long that will take."""
_LOST_VIEWS = 10
_DROP_SECONDS = 5.0
_ALIVE_SECONDS = 0.5


class Setback(PServerError):
    """The attempt cannot go on, but another may succeed."""


class Attempt:
    """The work that is done under one move's number. The new shards lose it if another attempt begins."""

    def __init__(self, old: Shards, new: Shards, number: int, progress: Progress) -> None:
        self._old, self._new, self._progress = old, new, progress
        self._move = pb.Move(
            number=number, sources=old.lineages, targets=new.lineages, addresses=new.addresses
        )
        self._copier = Copier(new, number, progress.count_rows)
        self._reader: Reader | None = None
        self._last_sign_of_life = -math.inf

    def run(self) -> Op[pb.Move]:
        """Returns the record by which old shard 0 has left."""
        yield from self._take_old_shards_to(pb.Move.COPYING)
        # No earlier attempt can be decided now, so no client uses what the new shards may hold.
        yield from self._take(self._new, range(self._new.count), pb.Move.ARRIVING)
        yield from self._catch_up()
        self._progress.pausing()
        paused = yield from self._take_old_shards_to(pb.Move.PAUSED)
        yield from self._copy_the_rest(paused)
        yield from self._take(self._old, [0], pb.Move.LEFT)
        return at_stage(self._move, pb.Move.LEFT)

    def give_up(self) -> Op[None]:
        """Let the old shards serve as before, unless the move turns out to be decided."""
        old, stayed = self._old, at_stage(self._move, pb.Move.STAYED)
        (first,) = infos_of((yield from old.ask(old.each([0], move=stayed))))
        if first.move.stage != pb.Move.LEFT:
            yield from old.ask(old.each(range(1, old.count), move=stayed))
            yield from old.release_leases()
            yield from self.close_view()

    def close_view(self) -> Op[None]:
        reader, self._reader = self._reader, None
        if reader:
            yield from reader.close()

    def _take_old_shards_to(self, stage: "pb.Move.Stage") -> Op[Answers]:
        """Shard 0 goes first: a client that finds another shard paused asks that one whether the move is still on."""
        first = yield from self._take(self._old, [0], stage)
        return first | (yield from self._take(self._old, range(1, self._old.count), stage))

    def _take(self, shards: Shards, some: Sequence[int], stage: "pb.Move.Stage") -> Op[Answers]:
        answers = yield from shards.ask(shards.each(some, move=at_stage(self._move, stage)))
        for info in infos_of(answers):
            found, name = info.move, shards.name(info.index)
            if found.stage != pb.Move.LEFT and found.number >> RANDOM_BITS > self._move.number >> RANDOM_BITS:
                raise JobConflict(f"{name}: another move has begun since this one")
            if found.number != self._move.number:
                raise Setback(f"{name} has heard of another move")
            if found.stage != stage:
                raise Setback(f"{name} has stopped waiting for the move")
        return answers

    def _freeze(self) -> Op[View]:
        yield from self.close_view()
        self._reader = Reader(self._old)
        view = yield from self._reader.freeze(self._copier.wanted)
        if view is None:
            raise PServerError("--from: some shard has been replaced by one that is too old for pserver move")
        return view

    def _catch_up(self) -> Op[None]:
        """Make passes, each of what has changed during the one before, until little is left."""
        old, brake = self._old, Brake(self._old)
        last_size = math.inf
        for _ in range(MAX_PASSES):
            started = old.clock()
            view, size = yield from self._make_pass(brake)
            self._progress.end_pass(size, seconds := old.clock() - started)
            if any(info.job.loading for info in view.infos):
                yield from self._wait_for_load()
            elif seconds <= SHORT_PASS_SECONDS or size <= SMALL_PASS_BYTES:
                break
            if size > last_size / 2:
                brake.tighten()
            last_size = size
        yield from brake.let_go()

    def _make_pass(self, brake: Brake) -> Op[tuple[View, int]]:
        """Returns the view that has been carried, and its bytes."""
        views_left = _LOST_VIEWS
        while True:
            view = yield from self._freeze_between_drops()
            self._progress.begin_pass(view)
            try:
                return view, (yield from self._copier.copy(view, brake.work))
            except ViewLost as error:
                if not (views_left := views_left - 1):
                    raise PServerError(
                        f"--from: the move lost its view {_LOST_VIEWS} times: {error}"
                    ) from None
                brake.tighten()  # Fewer writes leave a view fewer rows to keep.

    def _freeze_between_drops(self) -> Op[View]:
        """A table that is being dropped is on only some shards for a moment."""
        old, started = self._old, self._old.clock()
        while True:
            try:
                return (yield from self._freeze())
            except CheckpointError as error:
                if old.clock() - started > _DROP_SECONDS:
                    raise ClusterMismatch(f"--from: {error}") from None
                yield from old.release_leases()

    def _wait_for_load(self) -> Op[None]:
        old, started = self._old, self._old.clock()
        yield from old.release_leases()
        while True:
            yield from old.settle()
            job = (yield from old.describe())[0].job
            if not job.loading:
                return
            if old.clock() - started > old.step_timeout:
                raise JobConflict("--from: the job is in the middle of a load; move it once that has ended")
            yield from old.ask(old.each([0], poll=pb.Poll(run=job.run, round=job.round)))

    def _copy_the_rest(self, paused: Answers) -> Op[None]:
        old, move = self._old, self._move
        old.despite_move = move.number
        _check_no_load(infos_of(paused))
        yield from old.settle()
        try:
            view = yield from self._freeze()
            _check_no_load(view.infos)
            _check_little_is_left(view)
            move.counters.update(counters(view))
            yield from self._copier.copy(view, self._show_life)
        except (ViewLost, CheckpointError) as error:
            raise Setback(str(error)) from None
        writes = last_writes([paused[shard].reply.snapshot.writers for shard in range(old.count)])
        for writer, numbers in writes.items():
            if len(set(numbers)) > 1:
                move.torn[writer].by_shard[:] = numbers
        job = merged_job([info.job for info in view.infos])
        # With the lowest number, the new shards take the rest of a write that only some old ones had.
        writers = {writer: min(numbers) for writer, numbers in writes.items()}
        yield from self._copier.give_state(pb.Carry.State(job=job, writers=writers))

    def _show_life(self) -> Op[None]:
        """Shard 0 gives up on a mover that it does not hear from in the pause."""
        if (now := self._old.clock()) - self._last_sign_of_life > _ALIVE_SECONDS:
            self._last_sign_of_life = now
            yield from self._old.ask(self._old.each([0]))


def _check_no_load(infos: Sequence[pb.ShardInfo]) -> None:
    """A loader could not go on with other shards."""
    if any(info.job.loading or info.needs_load or any(table.load for table in info.tables) for info in infos):
        raise Setback("a checkpoint is being loaded")


def _check_little_is_left(view: View) -> None:
    whole = [table for table in view.tables.values() if not table.changes_only]
    if sum(table.rows * table.spec.row_format.row_bytes for table in whole) > 16 * SMALL_PASS_BYTES:
        raise Setback(f"{whole[0].spec} is new, or its shards no longer know what has changed in it")
