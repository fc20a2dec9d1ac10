"""A client's conversation with the shards, in any mode."""

import hashlib
import logging
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    ClusterMismatch,
    InvalidType,
    InvalidValue,
    JobConflict,
    OutOfSpace,
    PServerError,
    StepRefused,
)
from pserver_proto.wire.payload import Payload

from .member import Member
from .shards import Message, Op, Shards
from .tables import sections_of
from .writer import Writer

Mode: TypeAlias = Literal["async", "sync", "read"]
logger = logging.getLogger("pserver")

_WORTH_A_MESSAGE = 256 << 10
"""The bytes for each shard from which applying a step takes longer than a message does."""


class ShardedWrite(NamedTuple):
    """A write, cut by shard."""

    rows: list[list[pb.Rows]]
    payloads: list[Payload]
    need: int = 0
    """The most bytes of memory or disk that it can take on one shard."""
    fingerprint: int = 0
    """Identifies an assign."""


class Seat(NamedTuple):
    """A place in a synchronous job."""

    job: str | None
    rank: int
    world_size: int


def fingerprint_of(*pieces: bytes | memoryview) -> int:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8], "little") | 1


class Session:
    """Writes must run one at a time. Reads go straight to `shards`, from any number of threads."""

    def __init__(
        self, shards: Shards, mode: Mode, seat: Seat | None = None, *, takeover: bool = False
    ) -> None:
        self.shards, self.mode, self.seat, self.takeover = shards, mode, seat, takeover
        self.writer = Writer(shards)
        self.member: Member | None = None
        self._made_anew: set[str] = set()

    @property
    def step(self) -> int:
        if self.shards.mismatch:
            raise ClusterMismatch(self.shards.mismatch)
        return self.member.step if self.member else self.writer.step

    def open(self) -> Op[None]:
        yield from self.shards.open(bind=self.mode != "read")
        if not self.shards.mismatch:
            yield from self._start_over(takeover=self.takeover)

    def reopen(self) -> Op[bool]:
        """Look at the shards afresh. Unless they are the ones that this session knows, only `mend` may follow."""
        shards, lineages, mismatch = self.shards, self.shards.lineages, self.shards.mismatch
        try:
            yield from shards.open(bind=True)
        finally:
            changed = (
                "the shards have been replaced; load a checkpoint" if lineages != shards.lineages else ""
            )
            shards.mismatch = shards.mismatch or mismatch or changed
        if not shards.mismatch:
            yield from self.settle()
        return not shards.mismatch

    def mend(self) -> Op[None]:
        """Make one cluster again of shards that have lost their tables. A load must follow."""
        shards, mismatch = self.shards, self.shards.mismatch
        shards.mismatch = ""
        try:
            infos = yield from shards.describe()
            binds = [pb.Bind(cluster=shards.lineages, reset=True, replaces=info.cluster) for info in infos]
            yield from shards.ask({shard: Message(pb.Request(bind=bind)) for shard, bind in enumerate(binds)})
            yield from self._start_over()
        except BaseException:
            shards.mismatch = mismatch
            raise

    def _start_over(self, *, takeover: bool = False) -> Op[None]:
        """Take a new place among shards that have just been opened."""
        self.writer = Writer(self.shards)
        if self.seat:
            self.member = Member(self.shards, *self.seat)
            yield from self.member.join(takeover=takeover)

    def check_writable(self) -> None:
        if self.mode == "read":
            raise InvalidValue("this client is read-only; connect with mode='async' or 'sync' to write")
        if self.shards.mismatch:
            raise ClusterMismatch(self.shards.mismatch)

    def settle(self) -> Op[None]:
        yield from (self.member or self.writer).settle()

    def write(self, build: Callable[[], ShardedWrite], *, assign: bool = False) -> Op[None]:
        """One step or one assign. `build` checks and cuts it; what it raises becomes this rank's veto."""
        self.check_writable()
        yield from self.settle()
        kind = pb.Part.ASSIGN if assign else pb.Part.PUSH
        try:
            parts = build()
        except (ValueError, TypeError) as error:
            if self.member:
                yield from self.member.run_round(
                    self.shards.each(part=pb.Part(kind=kind, veto=veto_text(error)))
                )
            raise (InvalidValue if isinstance(error, ValueError) else InvalidType)(str(error)) from error
        cut = enumerate(zip(parts.rows, parts.payloads, strict=True))
        if not self.member:
            messages = {
                s: Message(pb.Request(write=pb.Write(rows=r, assign=assign)), data) for s, (r, data) in cut
            }
            yield from self.writer.write(messages, parts.need)
        elif assign and (yield from self._is_repeat(self.member, parts)):
            logger.info("skipping an assign that the job made before this rank was restarted")
        else:
            messages = {
                s: Message(pb.Request(part=pb.Part(kind=kind, rows=r, mark=parts.fingerprint)), data)
                for s, (r, data) in cut
            }
            step, commit = self.member.step, (yield from self.member.run_round(messages))
            if commit.refusal:
                refused: type[PServerError] = OutOfSpace if commit.out_of_space else StepRefused
                raise refused(f"{'an assign' if assign else f'step {step}'} was refused: {commit.refusal}")
            # Every rank knows of the commit at about the same time, so one is enough to send it.
            if not self.member.rank and sum(map(len, parts.payloads)) >= _WORTH_A_MESSAGE * self.shards.count:
                yield from self.shards.hasten_commit()

    def _is_repeat(self, member: Member, parts: ShardedWrite) -> Op[bool]:
        """An assign is not one that the job has made if its table has been made anew since this rank joined."""
        name = parts.rows[0][0].table
        if name in self._made_anew or member.earlier(parts.fingerprint) is None:
            return False
        if not any(
            table.written for table in sections_of((yield from self.shards.describe()), name).values()
        ):
            self._made_anew.add(name)
        # The fingerprint is used up last, so that it is still there for a retry if a shard has not answered.
        return name not in self._made_anew and member.is_repeat(parts.fingerprint)

    def leave(self) -> Op[None]:
        """The network's share of a clean close. A rank with a round still open stays in the job."""
        if self.shards.mismatch:
            return
        if self.member is None:
            yield from self.writer.settle()
        elif not self.member.pending:
            try:
                yield from self.member.leave()
            except JobConflict:
                return  # There is no job left to leave.


def veto_text(error: BaseException) -> str:
    return (str(error) or type(error).__name__)[:1000].encode(errors="replace").decode()
