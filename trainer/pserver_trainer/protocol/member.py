"""One rank of a synchronous job: joining, recovering, rounds and leaving."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from typing import Any

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    ClusterMismatch,
    JobConflict,
    Moved,
    OutcomeUnknown,
    OutOfSpace,
    PServerError,
    StepTimeout,
)
from pserver_proto.jobs import describe_job, first_attempt_after, is_ended, is_running

from . import resizing
from .recut import recut
from .shards import (
    Answers,
    Messages,
    Op,
    Shards,
    before_this_call,
    decided,
    following,
    infos_of,
    random_id,
    rounds_of,
)

logger = logging.getLogger("pserver")

_JOIN_TRIES = 8


class Member:
    """This process's place in a synchronous job. docs/protocol.md explains its attempts and fences."""

    def __init__(self, shards: Shards, name: str | None, rank: int, world_size: int, client: int = 0) -> None:
        self.shards = shards
        self._name = name or ""
        self.rank = rank
        self._world_size = world_size
        self._client = client or random_id()
        self._attempt = 0
        """Rises with each part and each recovery. A Join makes it the fence."""
        self.job = pb.Job()
        """The job as the shards described it at the last recovery."""
        self.round = 0
        self.step = 0
        self.pending: Messages = {}
        """The parts of a round whose end this rank has not seen."""
        self._pending_round = self._pending_step = 0
        self.postponed: Messages = {}
        """An open write whose round lacked space. The other ranks will push again; this caller was told not to."""
        self._why_postponed = ""
        self._left_open = False
        """Whether the call that made the pending parts has ended."""
        self._in_doubt = False
        """Whether a shard may have one of the pending parts."""
        self._lacked_space = False
        """Whether the last round was refused for lack of space."""
        self._probes = 0
        self._left = False
        self._repeats: list[pb.Marks] = []
        """The fingerprints of the assigns and loads that the job has made, which this process is to skip."""

    def identity(self) -> pb.Poll:
        return pb.Poll(run=self.job.run, round=self.round, rank=self.rank, client=self._client)

    def join(self, *, takeover: bool = False, resize: bool = False) -> Op[None]:
        for _ in range(_JOIN_TRIES):
            try:
                yield from self._choose_job(takeover, resize)
            except resizing.Overtaken:
                continue
            # Of two jobs that start at once, shard 0 picks one. The last Join of a killed process may also come
            # between the look and this one, so a conflict calls for another look.
            with contextlib.suppress(JobConflict):
                yield from following(self, self._join_first_shard)
                break
        else:
            raise JobConflict(f"other processes keep joining as rank {self.rank}, or starting other jobs")
        yield from following(self, self._recover)
        self._repeats = [*self.job.setup, *self.job.recent]

    def follow(self, shards: Shards) -> Op[None]:
        """A move takes the job along, but not the parts of a round that was undecided, so those are sent again."""
        if shards is not self.shards:
            pending = yield from recut(shards, self.pending)
            postponed = yield from recut(shards, self.postponed)
            self.shards, self.pending, self.postponed = shards, pending, postponed

    def _join_first_shard(self) -> Op[None]:
        answers = yield from self.shards.ask(self.shards.each([0], join=self._join()))
        # Another rank may have started this run at another step, and the other shards must get the same one.
        self.job = answers[0].reply.info.job

    def _choose_job(self, takeover: bool, resize: bool) -> Op[None]:
        shards, started = self.shards, self.shards.clock()
        while True:
            yield from shards.settle()
            answers = yield from shards.ask(shards.each(describe=pb.Describe()))
            jobs, running = _newest(answers)
            job = jobs[0]
            if not takeover:
                resizing.check_whole(job)
            same = (job.name, len(job.members)) == (self._name, self._world_size)
            is_ours = bool(self._name) and job.name == self._name and not takeover
            if is_ours and resizing.needs_new_run(jobs, same=same, resize=resize):
                resizing.check_shards_resize(shards, infos_of(answers), job)
                self._choose_new_run((yield from resizing.continuation(shards, job, self._world_size)))
                return
            seats = [each.members[self.rank] for each in jobs if self.rank < len(each.members)]
            if takeover or not running or (same and (self._name or not _has_left(seats, shards.count))):
                break
            if not _has_left(seats, shards.count):
                or_resize = "with its name and resize=True to change that size, " if job.name else ""
                raise JobConflict(
                    f"the shards are serving {describe_job(job)}, which has not finished; "
                    f"connect with its name and world size to resume it, {or_resize}or with takeover=True to replace it"
                )
            # This rank has closed that job and is early for the next.
            yield from self._pause(job, started)
        resume = same and not any(each.retired for each in jobs) and bool(running or self._name)
        if resume and not (takeover and any(seat.fence for seat in seats)):
            self.job = job
            self._attempt = first_attempt_after(max(seat.fence for seat in seats))
        else:
            self._choose_new_run((yield from successor(shards, job)))

    def _choose_new_run(self, job: pb.Job) -> None:
        """Fill in a job that no shard has yet."""
        self.job = job
        self._attempt = first_attempt_after(0)
        self.job.name = self._name
        self.job.members.extend(pb.Member() for _ in range(self._world_size))

    def _join(self) -> pb.Join:
        return pb.Join(job=self.job, rank=self.rank, client=self._client, fence=self._attempt)

    def _pause(self, job: pb.Job, started: float) -> Op[None]:
        """Wait a moment for a job that this rank has left to finish."""
        shards = self.shards
        if shards.clock() - started > shards.step_timeout:
            raise StepTimeout(
                f"rank {self.rank} has left {describe_job(job)}, but other ranks are still in it"
            )
        yield from shards.ask(shards.each([0], poll=pb.Poll(run=job.run, round=job.round)))

    def _recover(self) -> Op[None]:
        """Fence out this rank's earlier attempts, then finish their round or take back their part."""
        shards = self.shards
        self._attempt += 1
        answers = yield from shards.ask(shards.each(join=self._join()))
        while True:
            jobs = [info.job for info in infos_of(answers)]
            if any(job.run != self.job.run for job in jobs):
                raise JobConflict("this client's job has been replaced by another, or by a load or a resize")
            seats = [job.members[self.rank] for job in jobs]
            holding = [seat.HasField("holding") for seat in seats]
            self._left = _has_left(seats, shards.count)
            # The others may go on for ever without a rank that has left, so that one does not look again.
            if self._finish_decided(answers) and not (self._left and not any(holding)):
                answers = yield from shards.ask(shards.each(describe=pb.Describe()))
                continue
            if self._left or not any(holding):
                break
            # A shard that lacks the part will never take it now, so the round cannot be decided with it. Until
            # there is such a shard, only one that has not offered a commit may let the part go.
            identity = {
                "run": self.job.run,
                "round": jobs[0].round,
                "rank": self.rank,
                "client": self._client,
            }
            withdraw = pb.Withdraw(**identity, fence=self._attempt, force=not all(holding))
            answers = yield from shards.ask(shards.each(withdraw=withdraw))
        self.job = max(jobs, key=lambda job: job.round)
        self.round, self.step = self.job.round, self.job.step

    def _finish_decided(self, answers: Answers) -> bool:
        if (commit := decided(rounds_of(answers))) is not None:
            self.shards.owe(commit)
        return commit is not None

    def earlier(self, fingerprint: int) -> pb.Marks | None:
        """The round in which the job made this assign or load before this process joined, if it did."""
        return next((noted for noted in self._repeats if fingerprint in noted.marks), None)

    def is_repeat(self, fingerprint: int) -> bool:
        """Whether the job has made this assign or load already. Each earlier round answers for one call."""
        if (noted := self.earlier(fingerprint)) is not None:
            self._repeats.remove(noted)
        return noted is not None

    def is_repeated_load(self, fingerprint: int, tables: Collection[str], saved: Sequence[list[int]]) -> bool:
        """As `is_repeat`. A rank that skips a load must forget what the ranks that made it have forgotten."""
        # Before the job's first step, the list does not say which assigns came before the load.
        if (noted := self.earlier(fingerprint)) is not None and self.job.trained:
            self.forget_undone(tables, saved, before=self._repeats.index(noted))
        return self.is_repeat(fingerprint)

    def forget_undone(
        self, tables: Collection[str], saved: Sequence[list[int]], before: int | None = None
    ) -> None:
        """A load undoes the assigns and deletes of its tables, so they are due again, unless it has `saved` them."""
        unmatched, kept = list(saved), []
        for noted in self._repeats[:before]:
            # The checkpoint may be from before a resize.
            wanted = resizing.exact(noted.marks, noted.table)
            if found := [marks for marks in unmatched if resizing.exact(marks, noted.table) == wanted]:
                unmatched.remove(found[0])
            elif noted.table in tables:
                continue
            kept.append(noted)
        self._repeats[:before] = kept

    @property
    def next_step(self) -> int:
        """Where the caller is to go on. A push that was left open counts, since it will be finished."""
        if self.pending and self._left_open and self.pending[0].request.part.kind == pb.Part.PUSH:
            return self._pending_step + 1
        return self.step + bool(self.postponed and self.postponed[0].request.part.kind == pb.Part.PUSH)

    def settle(self) -> Op[None]:
        """Finish the round that an earlier call left open. An error from here is true of the present call too."""
        if not (messages := self.pending):
            return
        part = messages[0].request.part
        try:
            if self._in_doubt:
                yield from self._recover()
                self._in_doubt = False
            is_over = self.round > self._pending_round
            commit = self.job.last if is_over else (yield from self._run(messages))
        except PServerError as error:
            if isinstance(error, OutOfSpace) and not self._in_doubt:
                self._postpone(messages, str(error))
                return
            self.pending = messages
            raise before_this_call(error) from error
        if commit.out_of_space and _is_write(part):
            self._pass(commit)
            self._postpone(messages, f"step {self.step} was refused: {commit.refusal}")
            return
        self._end_round(commit, part)
        if commit.refusal:
            logger.warning("the write that was left open has been refused: %s", commit.refusal)
        elif part.kind == pb.Part.LOADED:
            self._repeats.append(pb.Marks(marks=[part.mark]))  # A load that has failed is called again.

    def _postpone(self, messages: Messages, reason: str) -> None:
        self._why_postponed = reason
        self.postponed, self.pending = messages, {}

    def _take_up_postponed(self) -> None:
        self._pending_round, self._pending_step, self._in_doubt = self.round, self.step, False
        self.pending, self.postponed = self.postponed, {}

    def catch_up(self) -> Op[None]:
        """Settle, and send a postponed write again. This takes one round at most, as each other rank's push does."""
        if self.postponed:
            yield from self.settle()  # A load may have left its round open meanwhile.
            self._take_up_postponed()
        yield from self.settle()
        if self.postponed:
            raise before_this_call(OutOfSpace(self._why_postponed))

    def _wait_out_job(self) -> Op[None]:
        """A rank that has left can take part again once all the others have left too."""
        started = self.shards.clock()
        while self._left:
            yield from self.shards.settle()
            yield from self._recover()
            if not is_running(self.job):
                self._left = False
            elif self._left:
                yield from self._pause(self.job, started)

    def run_round(self, messages: Messages) -> Op[pb.Commit]:
        """Send each shard its Part, and wait until the round is decided. Call `settle` first."""
        if self._left:
            yield from self._wait_out_job()
        self._left_open = False
        try:
            try:
                commit = yield from self._run(messages)
            except Moved:
                if not self.pending:
                    raise
                commit = yield from following(self, self._resume)
            self._end_round(commit, messages[0].request.part)
        except PServerError as error:
            # After those two errors, the round can never be finished.
            if self.pending and not isinstance(error, JobConflict | ClusterMismatch):
                raise OutcomeUnknown(
                    f"{error} (step {self._pending_step} is open; the next write finishes it first)"
                ) from error
            raise
        finally:
            self._left_open = True
            for message in self.pending.values():
                message.payload = message.payload.copy()  # Its buffer may be lent to the next operation.
        return commit

    def _run(self, messages: Messages) -> Op[pb.Commit]:
        if self._lacked_space and _is_write(messages[0].request.part):
            yield from self._check_disks()
        return (yield from self._send(messages))

    def _resume(self) -> Op[pb.Commit]:
        """Go on with a round that a move has interrupted. If it was decided, the mover has finished it."""
        yield from self._recover()
        return self.job.last if self.round > self._pending_round else (yield from self._send(self.pending))

    def _send(self, messages: Messages) -> Op[pb.Commit]:
        part = messages[0].request.part
        self._pending_round = self.round
        self._pending_step = self.step
        self._in_doubt = True
        self.pending = messages
        try:
            return (yield from self._await(self._stamp(messages)))
        except OutOfSpace as error:
            # A shard would not even read the part, so it holds no veto in its place.
            veto = self.shards.each(part=pb.Part(kind=part.kind, veto=str(error), out_of_space=True))
        yield from self._recover()
        if self.round > self._pending_round:
            return self.job.last
        return (yield from self._await(self._stamp(veto)))

    def _check_disks(self) -> Op[None]:
        """Even a refused round is logged. So while a disk is quite full, every rank gives up without one."""
        shards = self.shards
        answers = yield from shards.ask(shards.each(probe_disk=pb.ProbeDisk(number=self._probes + 1)))
        self._probes += 1
        others_wait = any(state.waiting_for or state.HasField("ready") for state in rounds_of(answers))
        full = [shard for shard, (reply, _) in sorted(answers.items()) if reply.disk_full]
        if full and not others_wait:
            raise OutOfSpace(f"step {self.step} was refused: {shards.name(full[0])}: its disk is full")

    def run_bare_round(self, **fields: Any) -> Op[pb.Commit]:
        """A round in which this rank's Part has no rows, and so is the same for every shard."""
        return (yield from self.run_round(self.shards.each(part=pb.Part(**fields))))

    def _pass(self, commit: pb.Commit) -> None:
        self.shards.owe(commit)
        self.round = commit.round + 1
        self.step = commit.step
        self._lacked_space = commit.out_of_space
        self._probes = 0

    def _end_round(self, commit: pb.Commit, part: pb.Part) -> None:
        self._pass(commit)
        if part.kind == pb.Part.LOADED and part.HasField("step") and not commit.refusal:
            self.postponed = {}  # It belongs to a step that has been rewound.
        self.pending = {}
        if part.kind == pb.Part.PUSH:
            self._repeats = []

    def _stamp(self, messages: Messages) -> Messages:
        self._attempt += 1
        for message in messages.values():
            part = message.request.part
            part.run = self.job.run
            part.round = self.round
            part.rank = self.rank
            part.client, part.attempt = self._client, self._attempt
        return messages

    def _await(self, messages: Messages) -> Op[pb.Commit]:
        shards, number = self.shards, self.round
        started = shards.clock()
        while True:
            answers = yield from shards.ask(messages)
            if waited := max([reply.waited_seconds for reply, _ in answers.values()]):
                shards.waits += messages[0].request.HasField("part")
                shards.waited_seconds += waited
            rounds = rounds_of(answers)
            ahead = [state.last for state in rounds if state.number > number]
            if (commit := ahead[0] if ahead else decided(rounds)) is not None:
                return commit
            if shards.clock() - started > shards.step_timeout:
                # If no rank is named, a shard has lost this one's part, as in a power cut without --fsync.
                missing = sorted({rank for state in rounds for rank in state.waiting_for}) or [self.rank]
                yield from self._recover()
                if self.round > number:
                    return self.job.last
                self.pending = {}
                raise StepTimeout(
                    f"step {self.step} is waiting for {_ranks(missing)}, and has been for {shards.step_timeout:g} s"
                )
            messages = shards.each(poll=self.identity())

    def hand_over(self) -> Op[None]:
        """Put an open write on every shard, where it counts once the other ranks' parts are there too."""
        messages = self.pending or self.postponed
        if _is_write(messages[0].request.part):
            yield from self._recover()
            if not self.pending:
                self._take_up_postponed()
            self._in_doubt = True
            if self.round == self._pending_round:
                yield from self.shards.ask(self._stamp(messages))
                yield from self.shards.settle()

    def leave(self) -> Op[None]:
        """Send a leaving part. It takes effect with the others' next round, which this does not wait for."""
        try:
            yield from self._send_leave()
        except Moved:
            yield from following(self, self._leave_again)
        yield from self.shards.settle()

    def _send_leave(self) -> Op[None]:
        if not self._left:
            yield from self.shards.ask(self._stamp(self.shards.each(part=pb.Part(kind=pb.Part.LEAVE))))
            self._left = True

    def _leave_again(self) -> Op[None]:
        """The new shards have the leaving part if all the old ones had it."""
        yield from self._recover()
        yield from self._send_leave()


def successor(shards: Shards, job: pb.Job) -> Op[pb.Job]:
    """Stop `job` at a decided step, and describe the job that follows it. After a load, that starts at its step."""
    if not job.members:
        return pb.Job(run=job.run + 1, step=job.step, setup=job.setup)
    yield from shards.ask(shards.each(retire=pb.Retire(run=job.run)))
    yield from shards.settle()
    return pb.Job(run=job.run + 1)


def _newest(answers: Answers) -> tuple[list[pb.Job], bool]:
    """The newest job, as each shard that has it sees it, and whether it is running."""
    run = max(state.run for state in rounds_of(answers))
    jobs = [info.job for info in infos_of(answers) if info.job.run == run]
    active = any(is_running(job) or any(seat.HasField("holding") for seat in job.members) for job in jobs)
    ended = any(map(is_ended, jobs)) and not any(job.resizing for job in jobs)
    return jobs, active and not ended


def newest_job(shards: Shards, *, only: str = "") -> Op[tuple[pb.Job, bool]]:
    """The job, and whether it is running. With `only`, the shards describe no other table along with it."""
    jobs, running = _newest((yield from shards.ask(shards.each(describe=pb.Describe(only=only)))))
    return jobs[0], running


def _is_write(part: pb.Part) -> bool:
    return part.kind in (pb.Part.PUSH, pb.Part.ASSIGN) and not part.veto


def _has_left(seats: Sequence[pb.Member], shards: int) -> bool:
    """Whether every shard has this rank's leaving part, held or applied."""
    gone = [seat.holding == pb.Part.LEAVE if seat.HasField("holding") else seat.left for seat in seats]
    return len(seats) == shards and all(gone)


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
