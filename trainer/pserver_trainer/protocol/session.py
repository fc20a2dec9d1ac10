"""A client's conversation with the shards, in any mode."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from pserver_kernels.errors import BadInput, BadType
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    ClusterMismatch,
    InvalidType,
    InvalidValue,
    JobConflict,
    Moved,
    OutOfSpace,
    PServerError,
    StepRefused,
    StepSkipped,
)
from pserver_proto.jobs import describe_job
from pserver_proto.limits import MAX_REASON_LENGTH
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Payload

from .member import Member, newest_job
from .resizing import known_as
from .shards import Message, Op, Shards
from .tables import drop_table, sections_of
from .writer import Writer

Mode: TypeAlias = Literal["async", "sync", "read"]
logger = logging.getLogger("pserver")

_WORTH_A_MESSAGE = 256 << 10
"""With this many bytes per shard, applying a step takes longer than sending its commit at once does."""


class ShardedWrite(NamedTuple):
    """A push, an assign or a delete, cut into the rows and the payload that each shard is to get."""

    rows: list[list[pb.Rows]]
    payloads: list[Payload]
    need: int = 0
    """The most bytes of memory or disk that it can take on one shard."""
    fingerprint: int = 0
    """Identifies an assign or a delete."""
    growth: int = 0
    """The most that it can add to the memory of one shard's tables."""
    row_count: int = 0
    specs: Sequence[TableSpec] = ()


class Seat(NamedTuple):
    """A place in a synchronous job."""

    job: str | None
    rank: int
    world_size: int
    client: int = 0
    """The id by which the shards know this process, if it is to stay the same from one join to the next."""


def fingerprint_of(*pieces: bytes | memoryview) -> int:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8], "little") | 1


class Session:
    """A client's side of the protocol: an asynchronous writer, or a member of a job, over one set of shards.

    Writes must run one at a time. Reads go straight to `shards`, from any number of threads.

    Run each write through `following`. If it raises Moved, the call has changed nothing, and may be made again.
    """

    def __init__(
        self,
        shards: Shards,
        mode: Mode,
        seat: Seat | None = None,
        *,
        takeover: bool = False,
        resize: bool = False,
    ) -> None:
        self.shards = shards
        self.mode = mode
        self.seat = seat
        self.takeover = takeover
        self.resize = resize
        self.writer = Writer(shards)
        self.member: Member | None = None
        self._made_anew: set[str] = set()

    @property
    def step(self) -> int:
        if self.shards.mismatch:
            raise ClusterMismatch(self.shards.mismatch)
        return self.member.next_step if self.member else self.writer.step

    def open(self) -> Op[None]:
        yield from self.shards.open(bind=self.mode != "read")
        if not self.shards.mismatch:
            yield from self._start_over(takeover=self.takeover, resize=self.resize)

    def follow(self, shards: Shards) -> Op[None]:
        yield from self.writer.follow(shards)
        if self.member:
            yield from self.member.follow(shards)
        self.shards = shards

    def reopen(self) -> Op[bool]:
        """Look at the shards afresh. Unless they are the ones that this session knows, only `mend` may follow."""
        shards = self.shards
        lineages, mismatch = shards.lineages, shards.mismatch
        try:
            yield from shards.open(bind=True)
        finally:
            changed = (
                "the shards have been replaced; load a checkpoint" if lineages != shards.lineages else ""
            )
            shards.mismatch = shards.mismatch or mismatch or changed
        if not shards.mismatch:
            yield from self.settle_if_there_is_room()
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

    def _start_over(self, *, takeover: bool = False, resize: bool = False) -> Op[None]:
        """Take a new place among shards that have just been opened."""
        self.writer = Writer(self.shards)
        if self.seat:
            self.member = Member(self.shards, *self.seat)
            yield from self.member.join(takeover=takeover, resize=resize)

    def check_writable(self) -> None:
        if self.mode == "read":
            raise InvalidValue("this client is read-only; connect with mode='async' or 'sync' to write")
        if self.shards.mismatch:
            raise ClusterMismatch(self.shards.mismatch)

    def drop_table(self, name: str) -> Op[None]:
        """A drop does not name its sender, so the shards cannot refuse one from outside their job."""
        if not (self.member or self.takeover):
            job, running = yield from newest_job(self.shards, only=name)
            if running:
                raise JobConflict(
                    f"the shards are serving {describe_job(job)}; drop table {name!r} from one of its ranks, "
                    "or connect with takeover=True"
                )
        yield from drop_table(self.shards, name)

    def settle(self) -> Op[None]:
        """Finish what earlier calls have left open."""
        yield from self.shards.release_leases()
        yield from self.member.catch_up() if self.member else self.writer.settle()

    def settle_if_there_is_room(self) -> Op[None]:
        """For saves and loads, which are how a cluster that is out of space is rescued."""
        yield from self.shards.release_leases()
        try:
            yield from (self.member or self.writer).settle()
        except OutOfSpace as error:
            logger.warning("some or all of the write that was left open is still missing: %s", error)

    def write(self, write: ShardedWrite, *, assign: bool = False) -> Op[None]:
        """One step or one assign. A delete is an assign whose rows say so."""
        yield from self._take_turn()
        by_shard = enumerate(zip(write.rows, write.payloads, strict=True))
        if not self.member:
            messages = {}
            for shard, (rows, payload) in by_shard:
                request = pb.Request()  # Filled in place, since every message that is made has its own arena.
                request.write.assign = assign
                request.write.rows.extend(rows)
                messages[shard] = Message(request, payload, specs=write.specs)
            yield from self.writer.write(messages, write.need, write.growth)
            return
        if assign and (yield from self._is_repeat(self.member, write)):
            logger.info("skipping %s that the job made before this rank was restarted", _assign_name(write))
            return
        kind = pb.Part.ASSIGN if assign else pb.Part.PUSH
        messages = {}
        for shard, (rows, payload) in by_shard:
            part = pb.Part(kind=kind, rows=rows, mark=write.fingerprint)
            messages[shard] = Message(pb.Request(part=part), payload, specs=write.specs)
        step = self.member.step
        commit = yield from self.member.run_round(messages)
        if commit.refusal:
            raise _refusal(commit, _assign_name(write) if assign else f"step {step}")
        # Every rank knows of the commit at about the same time, so one is enough to send it.
        if self.seat and not self.seat.rank:
            likely_size = self.seat.world_size * sum(map(len, write.payloads))
            if likely_size >= _WORTH_A_MESSAGE * self.shards.count:
                yield from self.member.shards.hasten_commit()

    def assign_step(self, write: ShardedWrite, step: int) -> Op[None]:
        """One round that sets and deletes rows of any tables, and takes the job to `step`. It is never skipped."""
        assert self.member
        yield from self._take_turn()
        messages = {}
        for shard, (rows, payload) in enumerate(zip(write.rows, write.payloads, strict=True)):
            part = pb.Part(kind=pb.Part.ASSIGN, rows=rows, mark=write.fingerprint, step=step)
            messages[shard] = Message(pb.Request(part=part), payload)
        commit = yield from self.member.run_round(messages)
        with contextlib.suppress(Moved):
            # Otherwise the next reader would have to wait while it is applied.
            yield from self.member.shards.settle()
        if commit.refusal:
            raise _refusal(commit, f"step {step}")

    def refuse(self, error: BadInput, *, assign: bool = False) -> Op[None]:
        """Raise the error of a write that cannot be sent. In a job, first veto the round that waits for it."""
        yield from self._take_turn()
        if self.member:
            yield from self.member.run_bare_round(
                kind=pb.Part.ASSIGN if assign else pb.Part.PUSH, veto=veto_text(error)
            )
        raise (InvalidValue if isinstance(error, ValueError) else InvalidType)(str(error)) from error

    def skip_step(self, reason: str) -> Op[None]:
        if not isinstance(reason, str):
            yield from self.refuse(BadType(f"skip_step: the reason is {reason!r}, expected a string"))
        yield from self._take_turn()
        if not self.member:
            self.writer.step += 1
            return
        step = self.member.step
        veto = veto_text(reason or "no reason was given")
        commit = yield from self.member.run_bare_round(kind=pb.Part.PUSH, veto=veto, skip=True)
        if commit.step == step:
            raise StepRefused(
                f"step {step} was not skipped, since another rank deletes, assigns or loads in its place"
            )

    def _take_turn(self) -> Op[None]:
        """Every write starts here: it must be allowed, and must come after any that was interrupted."""
        self.check_writable()
        yield from self.settle()

    def _is_repeat(self, member: Member, write: ShardedWrite) -> Op[bool]:
        """Whether the job made this assign before this rank joined. Not so if its table has been made anew since."""
        name = write.rows[0][0].table
        known = [mark for mark in known_as(write.fingerprint, name) if member.earlier(mark)]
        if name in self._made_anew or not known:
            return False
        sections = sections_of((yield from self.shards.describe(only=name)), name)
        if not any(section.written for section in sections.values()):
            self._made_anew.add(name)
            return False
        if known[0] != write.fingerprint:
            logger.warning(
                "table %r: skipping %s, which is taken for one that the job made with other ids before its resize",
                name,
                _assign_name(write),
            )
        # The fingerprint is used up last, so that it is still there for a retry if a shard has not answered.
        return member.is_repeat(known[0])

    def leave(self) -> Op[None]:
        """What a clean close tells the shards. A rank with a round still open stays in the job."""
        if self.shards.mismatch:
            return
        if not (member := self.member):
            yield from self.writer.settle()
            return
        if member.pending or member.postponed:
            try:
                yield from member.hand_over()
            except Moved:
                raise
            except JobConflict:
                return  # To connect again would fence out the process that has replaced this one.
            except PServerError as error:
                logger.warning("the write that was left open may not have reached every shard: %s", error)
            logger.warning(
                "rank %d stays in its job, since it has not seen its last write end; "
                "connect again and go on from client.step",
                member.rank,
            )
        else:
            with contextlib.suppress(JobConflict):  # There is no job left to leave.
                yield from member.leave()


def _assign_name(write: ShardedWrite) -> str:
    return "a delete" if write.rows[0][0].delete else "an assign"


def _refusal(commit: pb.Commit, subject: str) -> StepRefused:
    if commit.skipped:
        return StepSkipped(f"{subject} was skipped by {commit.refusal}")
    return (OutOfSpace if commit.out_of_space else StepRefused)(f"{subject} was refused: {commit.refusal}")


def veto_text(cause: BaseException | str) -> str:
    """Text that is fit for the wire: not empty, not too long, and valid UTF-8."""
    return (str(cause) or type(cause).__name__)[:MAX_REASON_LENGTH].encode(errors="replace").decode()
