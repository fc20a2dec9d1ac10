"""One shard's view of a synchronous job: its members, and the parts of the open round.

Each `check_` method says whether a message changes anything, or raises a refusal. The method that follows it
makes the change once the message has been logged, and cannot fail. docs/protocol.md defines the terms.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from pserver_kernels.errors import BadInput
from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import check_name
from pserver_proto.errors import ClusterMismatch, InvalidValue, JobConflict
from pserver_proto.jobs import describe_job, digest_of, incarnation, is_ended, is_running, remaining_ranks
from pserver_proto.limits import MAX_MESSAGE_LENGTH, MAX_WORLD_SIZE
from pserver_proto.wire.payload import EMPTY, Payload

from .updates import Update, check_together

_KINDS = frozenset(pb.Part.Kind.values())
_VERBS = {pb.Part.PUSH: "pushes", pb.Part.ASSIGN: "assigns", pb.Part.LOAD: "loads", pb.Part.LOADED: "loads"}


class AcceptedPart(NamedTuple):
    """One rank's message for the open round, checked and logged, with the updates that a commit would apply."""

    part: pb.Part
    payload: Payload = EMPTY
    updates: Sequence[Update] = ()


class Rounds:
    """The synchronous job that a shard is serving, as a sequence of rounds of which one is open."""

    def __init__(self, job: pb.Job | None = None) -> None:
        self._start(job or pb.Job())

    def _start(self, job: pb.Job) -> None:
        self.job = job
        self._ranks = remaining_ranks(job)
        self.fingerprint_bytes = fingerprint_bytes(job)
        self._open_round()

    def _open_round(self) -> None:
        self.parts: dict[int, AcceptedPart] = {}
        """The open round's parts, by rank."""
        self.payload_bytes = 0
        self._missing = OrderedDict.fromkeys(self._ranks)
        """The members that have no part in it."""
        self.ready: pb.Commit | None = None
        """The commit that this shard offers, while it has a part from every member."""
        self._brief_ready = pb.Commit()
        self._brief_last = _brief(self.job.last)

    @property
    def running(self) -> bool:
        return is_running(self.job) or (bool(self.parts) and not is_ended(self.job))

    def staying(self) -> list[AcceptedPart]:
        """The parts of a round that is ready, in rank order, less those of ranks that are leaving."""
        return [self.parts[rank] for rank in self._ranks if self.parts[rank].part.kind != pb.Part.LEAVE]

    def deserts_load(self, part: pb.Part) -> bool:
        """Whether the part is the leaving part of the rank that is to send the rows of a load."""
        return bool(self.job.loading) and part.kind == pb.Part.LEAVE and part.rank == self._ranks[0]

    def updates(self) -> list[Update]:
        """The updates of the parts that have arrived, in rank order."""
        return [update for rank in sorted(self.parts) for update in self.parts[rank].updates]

    def is_missing(self, rank: int) -> bool:
        return rank in self._missing

    def is_last_missing(self, rank: int) -> bool:
        return len(self._missing) == 1 and rank in self._missing

    def holds(self, part: pb.Part) -> bool:
        """Whether this very part is in the open round, and its sender has not been fenced out."""
        held = self.parts.get(part.rank)
        return (
            held is not None
            and (held.part.run, held.part.round, held.part.attempt) == (part.run, part.round, part.attempt)
            and not self.job.retired
            and self.job.members[part.rank].fence <= part.attempt
        )

    def report(self, state: pb.Round, *, brief: bool = False, all_missing: bool = True) -> None:
        job = self.job
        state.run = job.run
        state.number = job.round
        state.step = job.step
        if self.ready:
            state.ready.CopyFrom(self._brief_ready if brief else self.ready)
        elif self.parts:
            state.waiting_for[:] = sorted(self._missing) if all_missing else list(islice(self._missing, 1))
        if job.round:
            state.last.CopyFrom(self._brief_last if brief else job.last)

    def describe(self, job: pb.Job) -> None:
        job.CopyFrom(self.job)
        for rank, accepted in self.parts.items():
            job.members[rank].holding = accepted.part.kind

    def check_member(self, identity: pb.Part | pb.Poll | pb.Withdraw) -> pb.Member:
        """Refuse a sender that is not the newest process of its rank in this run."""
        if identity.run != self.job.run or self.job.retired:
            raise JobConflict("this client's job has been replaced by another, or by a load or a resize")
        if identity.rank >= len(self.job.members):
            raise InvalidValue(f"rank is {identity.rank}, but the job has {len(self.job.members)} ranks")
        member = self.job.members[identity.rank]
        if member.client != identity.client or not member.fence:
            raise _replaced(identity.rank)
        return member

    def check_replaceable(self, job: pb.Job) -> None:
        if job.run <= self.job.run or (self.job.members and not self.job.retired):
            raise JobConflict(f"the shard is serving {describe_job(self.job)}")
        if len(job.members) > MAX_WORLD_SIZE:
            raise InvalidValue(f"the world size is {len(job.members)}, over the limit of {MAX_WORLD_SIZE}")
        if job.round:
            raise ClusterMismatch(f"the shard has no record of {describe_job(job)}")
        if job.name:
            check_name(job.name, "the job's name")

    def replace(self, job: pb.Job) -> None:
        members = [pb.Member() for _ in job.members]
        started = pb.Job(run=job.run, name=job.name, members=members, step=job.step, setup=job.setup)
        # Only a resize brings these. In any other job they are set by rounds, and it has had none.
        started.trained = job.trained
        started.loading = job.loading
        started.recent.extend(job.recent)
        self._start(started)

    def check_retire(self, retire: pb.Retire) -> bool:
        job = self.job
        if retire.run != job.run:
            return retire.run > job.run
        return not job.retired or (retire.resizing and not job.resizing)

    def retire(self, retire: pb.Retire) -> None:
        if retire.run > self.job.run:
            # The job's Join may still be on its way, and must not start it here once it has ended elsewhere.
            self.replace(pb.Job(run=retire.run))
        self.job.retired = True
        self.job.resizing = retire.resizing

    def check_join(self, join: pb.Join) -> bool:
        wanted, job = join.job, self.job
        if join.rank >= len(wanted.members) or not join.fence:
            raise InvalidValue(
                f"rank is {join.rank}, expected a fence and a rank below {len(wanted.members)}"
            )
        if wanted.run != job.run:
            self.check_replaceable(wanted)
            return True
        if job.retired or wanted.name != job.name or len(wanted.members) != len(job.members):
            raise JobConflict(f"the shard is serving {describe_job(job)}")
        member = job.members[join.rank]
        if member.client != join.client and incarnation(join.fence) <= incarnation(member.fence):
            raise _replaced(join.rank)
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
        if part.kind not in _KINDS:
            raise InvalidValue(f"part kind {part.kind} is unknown")
        if part.rank not in self._missing and part.rank not in self.parts:
            raise JobConflict(f"rank {part.rank} has left {describe_job(self.job)}")
        if part.rank in self.parts and self.parts[part.rank].part.attempt != part.attempt:
            raise InvalidValue(f"rank {part.rank} must withdraw its part before it sends another")
        return part.rank not in self.parts

    def accept(self, accepted: AcceptedPart) -> None:
        self.parts[accepted.part.rank] = accepted
        self.payload_bytes += len(accepted.payload)
        # A pull may `report` from another thread meanwhile, and must find a missing rank or a whole offer.
        if len(self._missing) == 1:
            offer = self._offer()
            self._brief_ready = _brief(offer)
            self.ready = offer
        del self._missing[accepted.part.rank]

    def _offer(self) -> pb.Commit:
        parts = [accepted.part for accepted in self.staying()]
        attempts = [self.parts[rank].part.attempt for rank in self._ranks]
        offer = pb.Commit(run=self.job.run, round=self.job.round, attempts=attempts, step=self.job.step)
        # A leaving part's veto counts if it ends a load, or if the shard found the round too large when it came.
        heard = [
            part
            for part in (self.parts[rank].part for rank in self._ranks)
            if part.kind != pb.Part.LEAVE or part.out_of_space or self.deserts_load(part)
        ]
        if vetoes := [part for part in heard if part.veto]:
            offer.refusal = f"rank {vetoes[0].rank}: {vetoes[0].veto}"
            offer.out_of_space = all(part.out_of_space for part in vetoes)
        else:
            offer.refusal = self._objection(parts)[:MAX_MESSAGE_LENGTH]
        # A bad batch uses up its step, so that a restarted rank resumes where the others are.
        if {part.kind for part in parts} == {pb.Part.PUSH} and not offer.out_of_space:
            offer.step = next_count(offer.step)
            offer.skipped = bool(vetoes) and vetoes[0].skip
        elif parts and parts[0].HasField("step") and not offer.refusal:
            offer.step = parts[0].step
        return offer

    def _objection(self, parts: list[pb.Part]) -> str:
        """Why the parts do not make one round. It depends on them alone, so it is the same after a restart."""
        for other in parts[1:]:
            one = parts[0]
            if one.kind != other.kind or (one.kind == pb.Part.ASSIGN and _verb(one) != _verb(other)):
                return f"rank {one.rank} {_verb(one)} while rank {other.rank} {_verb(other)}"
            if one.kind == pb.Part.LOAD and one.mark != other.mark:
                return f"ranks {one.rank} and {other.rank} load different checkpoints or tables"
        try:
            check_together(self.updates(), len(parts))
        except (InvalidValue, BadInput) as error:
            return str(error)
        return ""

    def check_withdraw(self, withdraw: pb.Withdraw) -> bool:
        self.check_member(withdraw)
        accepted = self.parts.get(withdraw.rank)
        if withdraw.round != self.job.round or accepted is None or accepted.part.attempt >= withdraw.fence:
            return False
        return withdraw.force or self.ready is None

    def withdraw(self, rank: int) -> None:
        self.payload_bytes -= len(self.parts.pop(rank).payload)
        self._missing[rank] = None
        self.ready = None

    def check_commit(self, commit: pb.Commit) -> bool:
        """A commit that names the parts by their digest gets the attempts in its place."""
        this_round = self.job.run, self.job.round
        if (commit.run, commit.round) < this_round:
            return False
        ready = self.ready
        if ready and commit.digest and commit.digest == self._brief_ready.digest:
            commit.attempts[:] = ready.attempts
        commit.ClearField("digest")
        if not ready or (commit.run, commit.round) != this_round or commit.attempts != ready.attempts:
            raise ClusterMismatch(
                f"it lacks round {commit.round}, which other shards have, as after a power cut without --fsync or "
                "with an old copy of its data directory; run `pserver load`"
            )
        if ready.refusal and not commit.refusal:
            raise InvalidValue(f"round {commit.round} cannot be applied: {ready.refusal}")
        return True

    def end(self, commit: pb.Commit) -> None:
        """Close the round, whose updates the caller has applied, and open the next."""
        job, staying = self.job, self.staying()
        self._note([accepted.part for accepted in staying], commit)
        if len(staying) < len(self._ranks) or not is_running(job):
            for rank, accepted in self.parts.items():
                job.members[rank].left = accepted.part.kind == pb.Part.LEAVE
            self._ranks = remaining_ranks(job)
        job.round += 1
        job.step = commit.step
        job.last.CopyFrom(commit)
        job.last.refusal = commit.refusal[:MAX_MESSAGE_LENGTH]  # A log of release 1 may hold any length.
        self._open_round()

    def forget_assigns(self, table: str) -> None:
        for noted in (self.job.setup, self.job.recent):
            for position in reversed(range(len(noted))):
                if noted[position].table == table:
                    del noted[position]
        self.fingerprint_bytes = fingerprint_bytes(self.job)

    def _note(self, parts: list[pb.Part], commit: pb.Commit) -> None:
        """Keep the fingerprints of the assigns and loads that a restarted rank must not repeat."""
        job, kinds = self.job, {part.kind for part in parts}
        if kinds <= {pb.Part.PUSH}:
            if commit.step != job.step:
                job.trained = True
                self.fingerprint_bytes -= sum(map(_stored_size, job.recent))
                del job.recent[:]
            return
        if kinds == {pb.Part.LOADED}:
            job.loading = 0
        if commit.refusal:
            return
        fingerprints = sorted({part.mark for part in parts})
        if kinds == {pb.Part.LOAD}:
            job.loading = fingerprints[0]
            return
        if kinds == {pb.Part.ASSIGN} and all(part.HasField("step") for part in parts):
            self._note_newest(fingerprints, {rows.table for part in parts for rows in part.rows})
            return
        table = next((rows.table for part in parts for rows in part.rows), "")
        noted = job.setup if kinds == {pb.Part.ASSIGN} and not job.trained else job.recent
        self.fingerprint_bytes += _stored_size(noted.add(marks=fingerprints, table=table))

    def _note_newest(self, fingerprints: list[int], tables: set[str]) -> None:
        """Assigns that set the step may go on for ever with no push, so only each table's last one is kept."""
        recent = self.job.recent
        for position in reversed(range(len(recent))):
            if recent[position].table in tables or not recent[position].table:
                del recent[position]
        for table in sorted(tables):
            recent.add(marks=fingerprints, table=table)
        self.fingerprint_bytes = fingerprint_bytes(self.job)


def _verb(part: pb.Part) -> str:
    return "deletes" if any(rows.delete for rows in part.rows) else _VERBS[part.kind]


def _brief(commit: pb.Commit) -> pb.Commit:
    brief = pb.Commit()
    brief.CopyFrom(commit)
    brief.digest = digest_of(commit.attempts)
    del brief.attempts[:]
    return brief


def next_count(count: int) -> int:
    """One more, short of overflow. Only a log of release 1 can have set a count so high."""
    return min(count + 1, 2**64 - 1)


def fingerprint_bytes(job: pb.Job) -> int:
    return sum(map(_stored_size, [*job.setup, *job.recent]))


def _stored_size(noted: pb.Marks) -> int:
    return noted.ByteSize() + 4  # Its tag and its length.


def _replaced(rank: int) -> JobConflict:
    return JobConflict(f"another process has joined as rank {rank}; does each trainer have its own RANK?")
