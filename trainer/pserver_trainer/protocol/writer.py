"""Asynchronous writes: numbered, one in flight, and sent until every shard has them."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutcomeUnknown, PServerError, ShardUnavailable, StepRefused, StepTimeout

from .shards import Messages, Op, Shards, random_id

_ROOM_FACTOR = 64
"""A write is tried out first if a shard's room is less than this many times what the write could take. The
margin is for other writers, and for a figure that is one reply old."""
_MAY_PASS = (pb.Failure.OUT_OF_SPACE, pb.Failure.JOB_CONFLICT)


class Writer:
    """A client's asynchronous writes. Each has a number, by which a shard knows a repeat."""

    def __init__(self, shards: Shards, step: int = 0) -> None:
        self._shards = shards
        self._id = random_id()
        self._number = 0
        self.step = step
        self.registered = False
        self.pending: Messages = {}
        """The messages of the last write that some shards have not acknowledged."""
        self._applied: list[int] = []
        """The shards that have acknowledged the last write."""
        self._stray_register = False
        """Whether a copy of a Register may still be on its way."""

    def write(self, messages: Messages, need: int) -> Op[None]:
        """Send a Write to each shard. `need` bounds the bytes that it can take on any. Call `settle` first."""
        shards = self._shards
        if not self.registered:
            yield from self._register(list(range(shards.count)))
            self.registered = True
        self._number_anew(messages)
        if shards.count > 1 and min(shards.room) < _ROOM_FACTOR * need:
            yield from self._try_out(messages)
        try:
            self._applied = []
            self.pending = messages
            yield from self.settle()
        finally:
            for message in self.pending.values():
                message.payload = message.payload.copy()  # Its buffer may be lent to the next operation.

    def _register(self, shards: list[int]) -> Op[None]:
        messages = self._shards.each(shards, register=pb.Register(writer=self._id))
        try:
            yield from self._shards.ask(messages)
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
        for shard, answer in sorted((yield from self._shards.ask(messages, check=False)).items()):
            if answer.reply.HasField("failure") and answer.reply.failure.code != pb.Failure.WRITER_EXPIRED:
                raise self._shards.error(shard, answer)
            messages[shard].request.write.check_only = False
            messages[shard].in_doubt = False

    def settle(self) -> Op[None]:
        """Deliver what is pending."""
        try:
            while self.pending:
                yield from self._deliver()
        except (ShardUnavailable, StepTimeout) as error:
            if not self.pending or isinstance(error, OutcomeUnknown):
                raise
            raise OutcomeUnknown(
                f"{error} (the write may be applied in part; the next one finishes it first)"
            ) from None

    def _deliver(self) -> Op[None]:
        shards, sent = self._shards, self.pending
        answers = yield from shards.ask(sent, check=False)
        failed = {
            shard: answer for shard, answer in sorted(answers.items()) if answer.reply.HasField("failure")
        }
        self._applied += [shard for shard in answers if shard not in failed]
        self.pending = {shard: sent[shard] for shard in failed}
        if not failed:
            self.step += not next(iter(sent.values())).request.write.assign
            return
        expired = [
            shard
            for shard, answer in failed.items()
            if answer.reply.failure.code == pb.Failure.WRITER_EXPIRED
        ]
        if lost := [shard for shard in expired if sent[shard].in_doubt]:
            self.pending = {}
            raise OutcomeUnknown(
                f"{shards.name(lost[0])} no longer remembers whether it applied the last write"
            )
        if expired:
            yield from self._register(expired)
            return
        shard, answer = next(iter(failed.items()))
        if self._applied and all(each.reply.failure.code in _MAY_PASS for each in failed.values()):
            self._number_anew(self.pending)
            raise OutcomeUnknown(
                f"{shards.error(shard, answer)} (shards {sorted(self._applied)} have applied the write; "
                "the next one finishes it first)"
            )
        self.pending = {}
        error = shards.error(shard, answer)
        if self._applied and isinstance(error, StepRefused):
            # As when a table is dropped meanwhile. A refusal would say that nothing has changed.
            raise PServerError(f"{error} (but shards {sorted(self._applied)} have applied the write)")
        raise error

    def leave(self) -> Op[None]:
        """Have the shards forget this writer, unless a late Register could then let in a late copy of a write."""
        if not self._stray_register:
            yield from self._shards.ask(self._shards.each(forget=pb.Forget(writers=[self._id])), check=False)
