"""The shards as one cluster: checking that they are one, and reading them at a single step."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    ClusterMismatch,
    LeaseLost,
    Moved,
    OutOfSpace,
    PServerError,
    ShardUnavailable,
    StepTimeout,
    from_failure,
)
from pserver_proto.wire.payload import EMPTY, Payload

if TYPE_CHECKING:
    from pserver_proto.tables.spec import TableSpec

T = TypeVar("T")

LEASE_SECONDS = 30
_MAX_WAIT_SECONDS = 1.0
_UNPINNED_READS = 3
_PINNED_TRIES = 5


@dataclass
class Message:
    """A request for one shard, with its payload."""

    request: pb.Request
    payload: Payload = field(default_factory=lambda: EMPTY)
    in_doubt: bool = False
    """The driver sets this when a copy may have reached the shard and got no answer."""
    awaited: bool = True
    """If not, the driver may drop the message, and gives neither an answer nor an error."""
    route: Sequence[str] = ()
    """The addresses of its cluster, which are the same throughout an exchange. Empty: those of the last one."""
    specs: Sequence["TableSpec"] = ()
    """For a write: its tables as the sender knows them, in case it must be cut again after a move."""


class Answer(NamedTuple):
    """A shard's reply, with its payload."""

    reply: pb.Reply
    payload: Payload


Messages: TypeAlias = dict[int, Message]
Answers: TypeAlias = dict[int, Answer]
Op: TypeAlias = Generator[Messages, Answers, T]
Lend: TypeAlias = Callable[[int, int], Payload]
"""Gives a buffer of some size for the next message to a shard, which may be shared with that shard."""


def unshared(shard: int, size: int) -> Payload:
    return aligned_bytes(size)


def random_id() -> int:
    return secrets.randbits(63) + 1


def shard_name(shard: int, address: str) -> str:
    return f"shard {shard} ({address})"


def says_moved(reply: pb.Reply) -> bool:
    """Once one shard has said so, the others' answers are of no use, and a driver need not wait for them."""
    return reply.HasField("failure") and reply.failure.move.stage == pb.Move.LEFT


def before_this_call(error: PServerError) -> PServerError:
    """The error of a call that was never sent, because an earlier write could not be finished first."""
    cause = "an earlier write must be finished first"
    if isinstance(error, OutOfSpace):
        cause += ", so this client cannot make room by pushing"
    return type(error)(f"{error} (this call has changed nothing: {cause})")


def at_stage(move: pb.Move, stage: "pb.Move.Stage") -> pb.Move:
    staged = pb.Move()
    staged.CopyFrom(move)
    staged.stage = stage
    return staged


def rounds_of(answers: Answers) -> list[pb.Round]:
    return [answers[shard].reply.round for shard in sorted(answers)]


def infos_of(answers: Answers) -> list[pb.ShardInfo]:
    return [answers[shard].reply.info for shard in sorted(answers)]


def decided(rounds: Sequence[pb.Round]) -> pb.Commit | None:
    """The commit that some shard has yet to apply, given every shard's round in order."""
    first = rounds[0]
    if any(state.run != first.run for state in rounds):
        return None
    if any(state.number != first.number for state in rounds):
        return max(rounds, key=lambda state: state.number).last
    if not all(state.HasField("ready") and _same_parts(state.ready, first.ready) for state in rounds):
        return None
    offer = next((state.ready for state in rounds if state.ready.refusal), first.ready)
    if not offer.seal:
        return offer
    proven = pb.Commit(evidence=[state.ready for state in rounds])
    proven.MergeFrom(offer)
    return proven


def _same_parts(one: pb.Commit, other: pb.Commit) -> bool:
    return one.digest == other.digest and one.attempts == other.attempts


class Shards:
    """What a client knows of its cluster, and the exchanges that every mode needs."""

    def __init__(
        self, addresses: Sequence[str], clock: Callable[[], float], timeout: float, step_timeout: float
    ) -> None:
        self.addresses = list(addresses)
        self.count = len(addresses)
        self.clock, self._timeout, self.step_timeout = clock, timeout, step_timeout
        self.lineages = [0] * self.count
        self.room = [0] * self.count
        self.mismatch = ""
        """Why only a load may go on, if the shards no longer hold one set of tables."""
        self._wait_ms = int(1000 * min(_MAX_WAIT_SECONDS, timeout / 4, step_timeout / 4)) + 1
        self.abandoned_leases: list[int] = []
        """Those of operations that were cut off. Until they are released, they hold up writes."""
        self.waits = 0
        self.waited_seconds = 0.0
        """How often and for how long this rank has waited for the others."""
        self._brief = False
        self._take_deletes = False
        self._commit: pb.Commit | None = None
        self._has_commit: list[pb.Commit | None] = [None] * self.count
        self.despite_move = 0
        """The number of a move for which these shards need not turn this client away."""
        self.successor: Shards | None = None
        self.departure = pb.Move()
        """Once the cluster is known to have moved: its new shards, and the record of that move."""
        self.resizes = 0
        """How many of the moves that have led this client here have changed the number of shards."""
        self._departing = threading.Lock()

    @property
    def newest(self) -> "Shards":
        """Where the cluster is, as far as this client has heard."""
        shards = self
        while shards.successor:
            shards = shards.successor
        return shards

    def name(self, shard: int) -> str:
        return shard_name(shard, self.addresses[shard])

    def error(self, shard: int, answer: Answer) -> PServerError:
        return from_failure(answer.reply.failure, self.name(shard))

    def owe(self, commit: pb.Commit) -> None:
        """Send the commit of a decided round along with the next message to each shard."""
        if self._commit is None or (commit.run, commit.round) > (self._commit.run, self._commit.round):
            self._commit = commit

    def hasten_commit(self) -> Op[None]:
        """Let the shards apply the owed round while the trainer goes on. It still rides on the next message."""
        yield {
            shard: Message(
                pb.Request(commit=self._commit, lineage=lineage, despite_move=self.despite_move),
                awaited=False,
                route=self.addresses,
            )
            for shard, lineage in enumerate(self.lineages)
        }

    @contextlib.contextmanager
    def despite_mismatch(self) -> Iterator[None]:
        """A block in which shards that are not one cluster can be asked."""
        mismatch, self.mismatch = self.mismatch, ""
        try:
            yield
        finally:
            self.mismatch = mismatch

    def forget_commit(self) -> None:
        self._commit = None

    def ask(self, messages: Messages, *, check: bool = True) -> Op[Answers]:
        """Exchange messages, asking again while a shard is busy. With `check`, the first failure is raised.

        Moved is raised in any case. The messages that some shard may have acted on are then `in_doubt`.
        """
        if self.mismatch:
            raise ClusterMismatch(self.mismatch)
        answers: Answers = {}
        started, brief, sent = self.clock(), self._brief, messages
        while messages:
            commit, despite, busy, moves = self._commit, self.despite_move, {}, {}
            for shard, message in messages.items():
                message.route = self.addresses
                request = message.request
                request.lineage = self.lineages[shard]
                request.wait_ms = self._wait_ms
                if brief:
                    request.brief = True
                if despite:
                    request.despite_move = despite
                if commit is not None and self._has_commit[shard] is not commit:
                    request.commit.CopyFrom(commit)
            for shard, answer in (yield messages).items():
                answers[shard] = answer
                reply = answer.reply
                self.room[shard] = reply.room
                if not reply.HasField("failure"):
                    self._has_commit[shard] = commit
                    continue
                if reply.failure.HasField("move"):
                    moves[shard] = reply.failure.move
                if reply.failure.code == pb.Failure.BUSY:
                    busy[shard] = messages[shard]
                    if self.clock() - started > self.step_timeout:
                        raise StepTimeout(
                            f"{self.error(shard, answer)}, and has been for {self.step_timeout:g} s"
                        )
            if moves and (departure := (yield from self._outcome_of(moves))):
                for shard, answer in answers.items():
                    sent[shard].in_doubt |= not answer.reply.HasField("failure")
                raise self._depart(departure)
            messages = busy
        for shard in sorted(answers) if check else ():
            if answers[shard].reply.HasField("failure"):
                raise self.error(shard, answers[shard])
        return answers

    def _outcome_of(self, moves: dict[int, pb.Move]) -> Op[pb.Move | None]:
        """Find out about the move for which these shards have turned a request away. Returns it if it is decided."""
        move = max(moves.values(), key=lambda each: (each.number, each.stage))
        if move.stage == pb.Move.LEFT:
            return move
        if 0 in moves:
            return None
        # Shard 0 is paused before the others, so if it serves now, this move can never be decided.
        probe = pb.Request(lineage=move.sources[0], wait_ms=self._wait_ms)
        answer = (yield {0: Message(probe, route=self.addresses)})[0]
        if says_moved(answer.reply):
            return answer.reply.failure.move
        if not answer.reply.HasField("failure"):
            yield from self._go_on_despite(move, moves)
        elif answer.reply.failure.code == pb.Failure.CLUSTER_MISMATCH:
            raise ClusterMismatch(
                f"{self.name(0)} has come back without its data, and only it knew whether the cluster has moved to "
                f"{','.join(move.addresses)}; use those shards if `pserver status` shows them serving, and "
                "otherwise start all the shards again with no data, and load a checkpoint"
            )
        elif answer.reply.failure.code != pb.Failure.BUSY:
            raise self.error(0, answer)
        return None

    def _go_on_despite(self, move: pb.Move, paused: Iterable[int]) -> Op[None]:
        """Telling the shards spares other clients the question, but a read-only token may not."""
        self.despite_move = max(self.despite_move, move.number)
        given_up = at_stage(move, pb.Move.STAYED)
        yield {
            shard: Message(pb.Request(move=given_up), awaited=False, route=self.addresses) for shard in paused
        }

    def _depart(self, move: pb.Move) -> Moved:
        successor = Shards(move.addresses, self.clock, self._timeout, self.step_timeout)
        successor.lineages = list(move.targets)
        successor.despite_move = move.number  # The mover may not have told them yet.
        successor.resizes = self.resizes + (successor.count != self.count)
        successor.waits, successor.waited_seconds = self.waits, self.waited_seconds
        successor._brief = successor._take_deletes = True
        with self._departing:
            if not self.successor:
                self.departure = move
                self.successor = successor
        return Moved(f"the cluster has moved to {','.join(move.addresses)}")

    def each(self, shards: Iterable[int] | None = None, /, **fields: Any) -> Messages:
        """The same request for some shards, or for all."""
        return {
            shard: Message(pb.Request(**fields))
            for shard in (range(self.count) if shards is None else shards)
        }

    def describe(self, count: str = "", only: str = "") -> Op[list[pb.ShardInfo]]:
        return infos_of((yield from self.ask(self.each(describe=pb.Describe(count=count, only=only)))))

    def too_old_to_delete(self, table: str) -> Op[list[int]]:
        """The shards that would refuse a delete. They are asked again, as they may have been upgraded since."""
        if self._take_deletes:
            return []
        old = [info.index for info in (yield from self.describe(only=table)) if not info.takes_deletes]
        self._take_deletes = not old
        return old

    def settle(self) -> Op[list[pb.Round]]:
        """Finish the round that is decided now, if there is one."""
        rounds = rounds_of((yield from self.ask(self.each())))
        if (commit := decided(rounds)) is not None:
            self.owe(commit)
            rounds = rounds_of((yield from self.ask(self.each())))
        return rounds

    def open(self, *, bind: bool) -> Op[None]:
        """Learn who the shards are. A wrong list raises; lost tables only set `mismatch`, so that `load` works."""
        self.forget_commit()  # If it is still owed, it is found again below.
        self.mismatch = ""
        self._brief = False
        known = self.lineages
        self.lineages = [0] * self.count
        try:
            infos = yield from self.describe()
            for shard, info in enumerate(infos):
                if (info.index, info.shards) != (shard, self.count):
                    raise ClusterMismatch(
                        f"{self.addresses[shard]} is shard {info.index} of {info.shards}, but is listed as shard "
                        f"{shard} of {self.count}; list every shard once, in order"
                    )
            known = [info.lineage for info in infos]
            self._brief = all(info.takes_digests for info in infos)
            self._take_deletes = all(info.takes_deletes for info in infos)
        finally:
            self.lineages = known
        self.mismatch = self._strangers(infos)
        if self.mismatch:
            return
        if bind:
            unbound = [info.index for info in infos if not info.cluster]
            yield from self.ask(self.each(unbound, bind=pb.Bind(cluster=known)))
        try:
            yield from self._check_runs((yield from self.settle()))
        except ClusterMismatch as error:
            self.forget_commit()
            self.mismatch = str(error)

    def _check_runs(self, rounds: Sequence[pb.Round]) -> Op[None]:
        """Notice a shard that has missed a whole job. One that has finished a round must have reached them all."""
        run = max((state.run for state in rounds if state.number), default=0)
        behind = [shard for shard, state in enumerate(rounds) if state.run < run]
        for shard, (reply, _) in sorted((yield from self.ask(self.each(behind))).items()):
            if reply.round.run < run:
                raise ClusterMismatch(
                    f"{self.name(shard)} has no record of a job that other shards have run, as with an old copy "
                    "of its data directory; run `pserver load`"
                )

    def _strangers(self, infos: Sequence[pb.ShardInfo]) -> str:
        for info in infos:
            for shard, lineage in enumerate(info.cluster):
                if lineage != self.lineages[shard]:
                    return (
                        f"{self.name(shard)} is not the shard that {self.name(info.index)} was started with: it has "
                        "come back without its tables, or belongs to another cluster; load a checkpoint, and use "
                        "--data-dir so that a shard survives restarts"
                    )
        return ""

    def pinned(self, work: Callable[[int, pb.Round], Op[T]], tries: int = _PINNED_TRIES) -> Op[T]:
        """Run `work(lease, round)` while a lease keeps all shards at one decided step. Start again if it is lost."""
        for _ in range(tries - 1):
            with contextlib.suppress(LeaseLost):
                return (yield from self._pinned_once(work))
        return (yield from self._pinned_once(work))

    def _pinned_once(self, work: Callable[[int, pb.Round], Op[T]]) -> Op[T]:
        lease = random_id()
        try:
            yield from self.ask(self.each(pin=pb.Pin(lease=lease, seconds=LEASE_SECONDS)))
            result = yield from work(lease, (yield from self.settle())[0])
            # One shard that restarts after its own last answer is enough to let a step reach the others.
            yield from self.ask(self.each(lease=lease))
        except BaseException as error:
            self.abandoned_leases.append(lease)
            # After an interrupt nothing may wait, and waiting again for a silent shard would double the deadline.
            if isinstance(error, Exception) and not isinstance(error, ShardUnavailable):
                yield from self.release_leases()
            raise
        self.abandoned_leases.append(lease)
        yield from self.release_leases()
        return result

    def release_leases(self) -> Op[None]:
        for lease in list(self.abandoned_leases):
            with contextlib.suppress(Moved):  # A lease does not move with the cluster.
                yield from self.ask(self.each(pin=pb.Pin(lease=lease)), check=False)
            with contextlib.suppress(ValueError):  # Another thread has been quicker.
                self.abandoned_leases.remove(lease)

    def read(self, messages: Messages) -> Op[Answers]:
        """Answers from a single step, which is no older than the newest that was decided at the call."""
        for attempt in range(_UNPINNED_READS):
            answers = yield from self.ask(messages)
            rounds = [answer.reply.round for answer in answers.values()]
            behind = not attempt and bool(rounds) and all(state.HasField("ready") for state in rounds)
            if not behind and len({(state.run, state.number, state.load) for state in rounds}) <= 1:
                return answers
            if len(rounds) == self.count and (commit := decided(rounds_of(answers))) is not None:
                self.owe(commit)
            else:
                yield from self.settle()
        return (yield from self.pinned(lambda *_: self.ask(messages)))


class Traveller(Protocol):
    """A writer, a member or a session: something that has state of its own to take along when the cluster moves."""

    shards: Shards

    def follow(self, shards: Shards) -> Op[None]:
        """Go over to these later shards. If this raises, it may be called again."""


def following(traveller: Traveller, start: Callable[[], Op[T]]) -> Op[T]:
    """Run an operation on the newest shards, and from its start again whenever it raises Moved."""
    while True:
        try:
            if traveller.shards.successor:
                yield from traveller.follow(traveller.shards.newest)
            return (yield from start())
        except Moved:
            if not traveller.shards.successor:
                raise


def on_newest(shards: Shards, start: Callable[[Shards], Op[T]]) -> Op[T]:
    """As `following`, for an operation that keeps no state, such as a read."""
    while True:
        shards = shards.newest
        try:
            return (yield from start(shards))
        except Moved:
            if not shards.successor:
                raise
