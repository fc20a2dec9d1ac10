"""Asynchronous writes: numbered, one in flight, and sent until every shard has them."""

import logging
from collections.abc import Collection

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    ClusterMismatch,
    Moved,
    OutcomeUnknown,
    PServerError,
    StepRefused,
)

from .recut import recut
from .shards import Answers, Messages, Op, Shards, before_this_call, following, random_id

logger = logging.getLogger("pserver")

_ROOM_FACTOR = 64
"""A write is tried out first if a shard's room is less than this many times what the write could take. Disk cannot
be reserved, so the margin is for other writers, and for a figure that is one reply old."""
_TRUST_SECONDS = 20.0
"""How long a reservation is relied on. The shards keep it three times as long."""
_MAY_PASS = (pb.Failure.OUT_OF_SPACE, pb.Failure.JOB_CONFLICT, pb.Failure.DISK)
"""Refusals that may not last. The same number would be refused again, so the write gets a new one."""
_NO_VERDICT = (pb.Failure.INTERNAL, pb.Failure.DENIED)
"""Failures that do not say whether an earlier copy of the write was applied."""


class Writer:
    """A client's asynchronous writes. Each has a number, by which a shard knows a repeat."""

    def __init__(self, shards: Shards, step: int = 0) -> None:
        self.shards = shards
        self._id = random_id()
        self._number = 0
        self.step = step
        self.registered = False
        self.pending: Messages = {}
        """The messages of the last write that some shards have not acknowledged."""
        self._applied: list[int] = []
        """The shards that have acknowledged the last write."""
        self._was_cut = False
        """Whether shards that the cluster has left had applied some of it."""
        self._left_open = False
        """Whether the call that made the pending write has ended. The write then counts, and must not be lost."""
        self._counted = False
        """Whether `step` counts the write that was left open."""
        self._stray_register = False
        """Whether a copy of a Register may still be on its way."""
        self._reserved = 0
        """The memory that every shard has reserved for the next write."""
        self._reserved_at = 0.0

    def write(self, messages: Messages, need: int, growth: int = 0) -> Op[None]:
        """Send a Write to each shard. Call `settle` first.

        On any shard it takes at most `need` bytes of memory or disk, and adds at most `growth` to the tables.
        """
        shards = self.shards
        if not self.registered:
            yield from self._register(list(range(shards.count)))
            self.registered = True
        self._number_anew(messages)
        if shards.count > 1:
            yield from self._make_sure_of_room(messages, need, growth)
        steps = not messages[0].request.write.assign
        try:
            self._applied = []
            self._left_open = self._was_cut = False
            self.pending = messages
            try:
                while self.pending:
                    yield from self._deliver()
            except Moved:
                yield from following(self, self._deliver_all)
        except PServerError as error:
            if not self.pending:
                self.step += steps and isinstance(error, OutcomeUnknown)
                raise
            state = (
                f"shards {sorted(self._applied)} have applied the write"
                if self._applied
                else "the write is open"
            )
            raise OutcomeUnknown(f"{error} ({state}; the next one finishes it first)") from error
        finally:
            if self.pending:
                self._left_open, self._counted = True, steps
                self.step += steps
            for message in self.pending.values():
                message.payload = message.payload.copy()  # Its buffer may be lent to the next operation.

    def _make_sure_of_room(self, messages: Messages, need: int, growth: int) -> Op[None]:
        """Have every shard agree to the write, so that it is not refused by only some."""
        shards, now = self.shards, self.shards.clock()
        reserved = self._reserved if now - self._reserved_at < _TRUST_SECONDS else 0
        is_near_limit = min(shards.room) < _ROOM_FACTOR * need
        if growth > reserved and not is_near_limit:
            reserved = yield from self._reserve(growth)
        if growth > reserved or is_near_limit:
            yield from self._try_out(messages)
        self._reserved = 0
        self._reserved_at = now
        for message in messages.values() if growth else ():
            message.request.write.promised = True
            message.request.write.reserve = 2 * growth

    def _reserve(self, size: int) -> Op[int]:
        """Ask for memory without sending the rows. Returns what all shards have reserved."""
        write = pb.Write(writer=self._id, number=self._number, check_only=True, reserve=size)
        return _reserved_in((yield from self.shards.ask(self.shards.each(write=write), check=False)))

    def _register(self, shards: list[int]) -> Op[None]:
        messages = self.shards.each(shards, register=pb.Register(writer=self._id))
        try:
            yield from self.shards.ask(messages)
        finally:
            self._stray_register |= any(message.in_doubt for message in messages.values())

    def _number_anew(self, messages: Messages) -> None:
        self._number += 1
        for message in messages.values():
            message.request.write.writer = self._id
            message.request.write.number = self._number
            message.in_doubt = False

    def _try_out(self, messages: Messages) -> Op[None]:
        for message in messages.values():
            message.request.write.check_only = True
        self._reserved = 0
        answers = yield from self.shards.ask(messages, check=False)
        if expired := _failed(answers, pb.Failure.WRITER_EXPIRED):
            yield from self._register(expired)
            answers = yield from self.shards.ask(messages, check=False)
        if failed := _failed(answers):
            yield from self._reserve(0)
            raise self.shards.error(failed[0], answers[failed[0]])
        for message in messages.values():
            message.request.write.check_only = False
            message.in_doubt = False

    def settle(self) -> Op[None]:
        """Finish the write that an earlier call left open. An error from here is true of the present call too."""
        try:
            if self.pending:
                yield from self._deliver_all()
        except PServerError as error:
            if self.pending or isinstance(error, ClusterMismatch):
                raise before_this_call(error) from error
            logger.warning("the write that was left open has been given up: %s", error)

    def follow(self, shards: Shards) -> Op[None]:
        """The new shards get the rows of the open write that the old ones had not applied, under the same number."""
        if shards is self.shards:
            return
        self._reserved = 0
        if not self.pending:
            self.shards = shards
            return
        move, write = self.shards.departure, next(iter(self.pending.values())).request.write
        rest = self._not_applied(move, write.number)
        messages = yield from recut(shards, rest)
        for message in messages.values():
            message.request.write.promised = False
            for rows in message.request.write.rows:
                rows.counted |= move.counters.get(rows.table, 0) not in rest
        was_cut = self._was_cut or len(rest) < self.shards.count
        steps = not (rest or self._left_open or write.assign)
        # No call comes between these lines, so no Ctrl-C can.
        self.shards, self.pending = shards, messages
        self._applied, self._was_cut = [], was_cut
        self.step += steps

    def _not_applied(self, move: pb.Move, number: int) -> Messages:
        """If all the old shards had applied the write, the new ones know its number, and take it for a repeat."""
        if self._id not in move.torn:
            return self.pending
        last = move.torn[self._id].by_shard
        return {shard: message for shard, message in self.pending.items() if last[shard] < number}

    @property
    def applied_step(self) -> int:
        """As `step`, but without an open push that every shard has refused so far."""
        return self.step - bool(self.pending and self._counted and not (self._applied or self._was_cut))

    def rewind(self, step: int) -> None:
        self.step, self._counted = step, False

    def give_up(self, tables: Collection[str]) -> None:
        """Take the rows of these tables out of the open write."""
        for shard, message in list(self.pending.items()):
            rows = message.request.write.rows
            for place in reversed(range(len(rows))):
                if rows[place].table in tables:
                    del rows[place]
            if not rows:
                del self.pending[shard]

    def _deliver_all(self) -> Op[None]:
        while self.pending:
            yield from self._deliver()

    def _deliver(self) -> Op[None]:
        """Send what is pending once. If this raises, `pending` holds whatever may yet be applied."""
        shards, sent = self.shards, self.pending
        answers = yield from shards.ask(sent, check=False)
        failed = _failed(answers)
        self._applied += [shard for shard in answers if shard not in failed]
        if not failed:
            self._reserved = _reserved_in(answers) if len(answers) == shards.count else 0
            steps = not (self._left_open or next(iter(sent.values())).request.write.assign)
            # No call comes between these two lines, so no Ctrl-C can.
            self.pending = {}
            self.step += steps
            return
        self.pending = {shard: sent[shard] for shard in failed}
        expired = _failed(answers, pb.Failure.WRITER_EXPIRED)
        if lost := [shard for shard in expired if sent[shard].in_doubt]:
            self.pending = {}
            raise OutcomeUnknown(
                f"{shards.name(lost[0])} no longer remembers whether it applied the last write"
            )
        if expired:
            yield from self._register(expired)
            return
        error = shards.error(failed[0], answers[failed[0]])
        must_finish = self._applied or self._was_cut or self._left_open
        if must_finish and failed == _failed(answers, *_MAY_PASS):
            self._number_anew(self.pending)
            raise error
        if (unsure := _failed(answers, *_NO_VERDICT)) and (
            must_finish or any(sent[s].in_doubt for s in unsure)
        ):
            raise shards.error(unsure[0], answers[unsure[0]])
        self.pending = {}
        if self._applied and isinstance(error, StepRefused):
            # As when a table is dropped meanwhile. A refusal would say that nothing has changed.
            raise PServerError(f"{error} (but shards {sorted(self._applied)} have applied the write)")
        if self._was_cut and isinstance(error, StepRefused):
            raise PServerError(f"{error} (but some of the write was applied before the cluster moved)")
        raise error

    def leave(self) -> Op[None]:
        """Have the shards forget this writer, unless a late Register could then let in a late copy of a write."""
        if not self._stray_register:
            yield from self.shards.ask(self.shards.each(forget=pb.Forget(writers=[self._id])), check=False)


def _failed(answers: Answers, *codes: int) -> list[int]:
    """The shards that have answered with one of these failures, or with any."""
    return [
        shard
        for shard, (reply, _) in sorted(answers.items())
        if reply.HasField("failure") and (not codes or reply.failure.code in codes)
    ]


def _reserved_in(answers: Answers) -> int:
    return min([reply.reserved for reply, _ in answers.values()])
