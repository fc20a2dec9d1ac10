"""One shard's view of a synchronous job. No socket, clock or file is in here.

Each `check_` method says whether a message changes anything, or raises. The caller then logs the message, and
only after that calls the method that acts on it, which cannot fail.
"""

from dataclasses import dataclass, field

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch, JobConflict
from pserver_proto.jobs import describe_job, incarnation, is_running, remaining_ranks
from pserver_proto.limits import MAX_WORLD_SIZE, check_name
from pserver_proto.wire.payload import EMPTY, Payload

from . import updates as changes
from .updates import Change

_VERBS = {pb.Part.PUSH: "pushes", pb.Part.ASSIGN: "assigns", pb.Part.LOAD: "loads", pb.Part.LOADED: "loads"}


@dataclass(frozen=True)
class HeldPart:
    part: pb.Part
    payload: Payload = field(default_factory=lambda: EMPTY)
    changes: tuple[Change, ...] = ()


class Rounds:
    def __init__(self, job: pb.Job | None = None) -> None:
        self.job = job or pb.Job()
        self.held: dict[int, HeldPart] = {}
        self.ready: pb.Commit | None = None
        """The commit that this shard offers, while it holds a part from every member."""
        self._ranks = remaining_ranks(self.job)

    @property
    def running(self) -> bool:
        return is_running(self.job) or (bool(self.held) and not self.job.retired)

    def waiting_for(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self.held] if self.held else []

    def describe(self, job: pb.Job) -> None:
        job.CopyFrom(self.job)
        for rank, held in self.held.items():
            job.members[rank].holding = held.part.kind

    def check_member(self, claim: pb.Part | pb.Poll | pb.Withdraw) -> pb.Member:
        if claim.run != self.job.run or self.job.retired:
            raise JobConflict("this client's job has been replaced by another, or by a load")
        if claim.rank >= len(self.job.members):
            raise ValueError(f"rank is {claim.rank}, but the job has {len(self.job.members)} ranks")
        member = self.job.members[claim.rank]
        if member.client != claim.client or not member.fence:
            raise JobConflict(
                f"another process has joined as rank {claim.rank}; does each trainer have its own RANK?"
            )
        return member

    def check_replaceable(self, job: pb.Job) -> None:
        if job.run <= self.job.run or (self.job.members and not self.job.retired):
            raise JobConflict(f"the shard is serving {describe_job(self.job)}")
        if len(job.members) > MAX_WORLD_SIZE:
            raise ValueError(f"the world size is {len(job.members)}, over the limit of {MAX_WORLD_SIZE}")
        if job.round:
            raise ClusterMismatch(f"the shard has no record of {describe_job(job)}")
        if job.name:
            check_name(job.name, "the job's name")

    def replace(self, job: pb.Job) -> None:
        members = [pb.Member() for _ in job.members]
        self.job = pb.Job(run=job.run, name=job.name, members=members, step=job.step, setup=job.setup)
        self.held, self.ready, self._ranks = {}, None, remaining_ranks(self.job)

    def check_retire(self, retire: pb.Retire) -> bool:
        return retire.run > self.job.run or (retire.run == self.job.run and not self.job.retired)

    def retire(self, retire: pb.Retire) -> None:
        if retire.run > self.job.run:
            # The job's Join may still be on its way, and must not start it here once it has ended elsewhere.
            self.replace(pb.Job(run=retire.run))
        self.job.retired = True

    def check_join(self, join: pb.Join) -> bool:
        if join.rank >= len(join.job.members) or not join.fence:
            raise ValueError(
                f"rank is {join.rank}, expected a fence and a rank below {len(join.job.members)}"
            )
        if join.job.run != self.job.run:
            self.check_replaceable(join.job)
            return True
        if (join.job.name, len(join.job.members)) != (
            self.job.name,
            len(self.job.members),
        ) or self.job.retired:
            raise JobConflict(f"the shard is serving {describe_job(self.job)}")
        member = self.job.members[join.rank]
        if member.client != join.client and incarnation(join.fence) <= incarnation(member.fence):
            raise JobConflict(
                f"another process has joined as rank {join.rank}; does each trainer have its own RANK?"
            )
        return join.fence > member.fence

    def join(self, join: pb.Join) -> None:
        if join.job.run != self.job.run:
            self.replace(join.job)
        member = self.job.members[join.rank]
        member.client, member.fence = join.client, join.fence

    def check_part(self, part: pb.Part) -> bool:
        if part.attempt < self.check_member(part).fence:
            raise JobConflict(f"rank {part.rank} has given up this attempt")
        if part.round > self.job.round:
            raise ClusterMismatch(f"the shard is at round {self.job.round}, but the job at {part.round}")
        if part.round < self.job.round:
            return False
        if part.kind not in pb.Part.Kind.values():
            raise ValueError(f"part kind {part.kind} is unknown")
        if part.rank not in self._ranks:
            raise JobConflict(f"rank {part.rank} has left {describe_job(self.job)}")
        if part.rank in self.held and self.held[part.rank].part.attempt != part.attempt:
            raise ValueError(f"rank {part.rank} must withdraw its part before it sends another")
        return part.rank not in self.held

    def hold(self, held: HeldPart) -> None:
        self.held[held.part.rank] = held
        if len(self.held) == len(self._ranks):
            self.ready = self._offer()

    def _offer(self) -> pb.Commit:
        parts = [held.part for held in self._staying()]
        vetoes = [part for part in parts if part.veto]
        offer = pb.Commit(
            run=self.job.run,
            round=self.job.round,
            attempts=[self.held[rank].part.attempt for rank in self._ranks],
            refusal=f"rank {vetoes[0].rank}: {vetoes[0].veto}" if vetoes else self._objection(),
            out_of_space=bool(vetoes) and all(part.out_of_space for part in vetoes),
            step=self.job.step,
        )
        # A bad batch uses up its step, so that a restarted rank resumes where the others are.
        if {part.kind for part in parts} == {pb.Part.PUSH} and not offer.out_of_space:
            offer.step += 1
        elif parts and parts[0].HasField("step") and not offer.refusal:
            offer.step = parts[0].step
        return offer

    def _staying(self) -> list[HeldPart]:
        return [self.held[rank] for rank in self._ranks if self.held[rank].part.kind != pb.Part.LEAVE]

    def _objection(self) -> str:
        """Why the parts do not make one round. It depends on them alone, so it is the same after a restart."""
        staying = self._staying()
        for held in staying[1:]:
            one, other = staying[0].part, held.part
            if one.kind != other.kind:
                return f"rank {one.rank} {_VERBS[one.kind]} while rank {other.rank} {_VERBS[other.kind]}"
            if one.kind == pb.Part.LOAD and one.mark != other.mark:
                return f"ranks {one.rank} and {other.rank} load different checkpoints or tables"
        try:
            changes.check_together((change for held in staying for change in held.changes), len(staying))
        except ValueError as error:
            return str(error)
        return ""

    def check_withdraw(self, withdraw: pb.Withdraw) -> bool:
        self.check_member(withdraw)
        held = self.held.get(withdraw.rank)
        if withdraw.round != self.job.round or held is None or held.part.attempt >= withdraw.fence:
            return False
        return withdraw.force or self.ready is None

    def withdraw(self, rank: int) -> None:
        del self.held[rank]
        self.ready = None

    def check_commit(self, commit: pb.Commit) -> bool:
        if (commit.run, commit.round) < (self.job.run, self.job.round):
            return False
        ready = self.ready
        if not ready or (commit.run, commit.round, commit.attempts) != (
            ready.run,
            ready.round,
            ready.attempts,
        ):
            raise ClusterMismatch(
                f"it lacks round {commit.round}, which other shards have, as after a power cut without --fsync or "
                "with an old copy of its data directory; run `pserver load`"
            )
        if ready.refusal and not commit.refusal:
            raise ValueError(f"round {commit.round} cannot be applied: {ready.refusal}")
        return True

    def commit(self, commit: pb.Commit) -> list[Change]:
        """End the round. Returns the changes that it made."""
        job, staying = self.job, self._staying()
        applied = [] if commit.refusal else [change for held in staying for change in held.changes]
        changes.apply(applied, len(staying))
        self._note(staying, commit)
        if len(staying) < len(self._ranks) or not is_running(job):
            for rank, held in self.held.items():
                job.members[rank].left = held.part.kind == pb.Part.LEAVE
            self._ranks = remaining_ranks(job)
        job.round, job.step = job.round + 1, commit.step
        job.last.CopyFrom(commit)
        self.held, self.ready = {}, None
        return applied

    def forget_assigns(self, table: str) -> None:
        for noted in (self.job.setup, self.job.recent):
            for position in reversed(range(len(noted))):
                if noted[position].table == table:
                    del noted[position]

    def _note(self, staying: list[HeldPart], commit: pb.Commit) -> None:
        """Keep track of the assigns and loads that a restarted rank must not repeat."""
        job, kinds = self.job, {held.part.kind for held in staying}
        if kinds <= {pb.Part.PUSH}:
            if commit.step != job.step:
                job.trained = True
                del job.recent[:]
            return
        if kinds == {pb.Part.LOADED}:
            job.loading = 0
        if commit.refusal:
            return
        marks = pb.Marks(marks=sorted({held.part.mark for held in staying}))
        marks.table = next((rows.table for held in staying for rows in held.part.rows), "")
        if kinds == {pb.Part.LOAD}:
            job.loading = marks.marks[0]
        else:
            (job.setup if kinds == {pb.Part.ASSIGN} and not job.trained else job.recent).append(marks)
