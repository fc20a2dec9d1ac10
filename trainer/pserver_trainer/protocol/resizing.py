"""Going on with a named job in a new run, which may have another world size. docs/protocol.md has the argument."""

import hashlib
from collections.abc import Iterable, Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import JobConflict, PServerError
from pserver_proto.jobs import describe_job, remaining_ranks

from .shards import Op, Shards, random_id


class Overtaken(JobConflict):
    """Another process has started a run while this one looked at the shards, so it must look again."""


def needs_new_run(jobs: Sequence[pb.Job], *, same: bool, resize: bool) -> bool:
    """Whether a rank of this job is to take it into a new run. That also mends a resize that was cut off.

    `jobs` are the shards' views of the newest run, and `same` says whether that has the rank's world size.
    """
    if resize:
        return not same or any(job.retired for job in jobs)
    return same and any(job.resizing for job in jobs)


def check_whole(job: pb.Job) -> None:
    """A shard that retires a run that it never had knows only its number. Shard 0 has the rest."""
    if job.resizing and not job.members:
        raise Overtaken


def check_shards_resize(shards: Shards, infos: Sequence[pb.ShardInfo], job: pb.Job) -> None:
    for info in infos:
        if not info.takes_resizes:
            raise PServerError(
                f"{shards.name(info.index)} is too old for resize=True; upgrade it, "
                f"or resume {describe_job(job)} with its own world size"
            )


def continuation(shards: Shards, job: pb.Job, world_size: int) -> Op[pb.Job]:
    """Stop `job` at its last decided step, and describe the run that goes on from there, without its members."""
    yield from shards.ask(shards.each(retire=pb.Retire(run=job.run, resizing=True)))
    stopped = yield from _last_state(shards)
    following = pb.Job(run=job.run + 1, step=stopped.step, trained=stopped.trained, loading=stopped.loading)
    following.setup.extend(_lasting_setup(stopped))
    following.recent.extend(stopped.recent)
    if world_size != len(stopped.members):
        _loosen(following, had_several=len(remaining_ranks(stopped)) > 1)
    return following


def _last_state(shards: Shards) -> Op[pb.Job]:
    """Every shard has retired the job, so a round that is not decided now never will be."""
    yield from shards.settle()
    answers = yield from shards.ask(shards.each([0], describe=pb.Describe()))
    # If another process has started the next run meanwhile, shard 0 will keep that one.
    stopped = answers[0].reply.info.job
    check_whole(stopped)
    return stopped


def _lasting_setup(job: pb.Job) -> list[pb.Marks]:
    """The set-up assigns that the next run skips.

    A job that has done nothing else makes them again: they may have been cut off, and the new ranks may divide the
    ids in another way, which would leave some rows unset.
    """
    if job.step or job.trained or job.loading or job.recent:
        return list(job.setup)
    return [noted for noted in job.setup if not noted.table]  # These came with a checkpoint.


def _loosen(job: pb.Job, *, had_several: bool) -> None:
    """Let an assign whose ids may depend on the rank or the world size be known by its table alone."""
    for noted in [*job.setup, *(noted for noted in job.recent if noted.table)]:
        same_on_every_rank = had_several and len(noted.marks) == 1
        if not same_on_every_rank and all(map(_is_of_ids, noted.marks)):
            noted.marks.append(any_ids(noted.table))


def _is_of_ids(fingerprint: int) -> bool:
    """Those of `fingerprint_of` are odd. Those of `any_ids` and `unique_fingerprint` are even."""
    return bool(fingerprint & 1)


def unique_fingerprint() -> int:
    """For an assign that is never skipped, and is never a reason to skip another."""
    return random_id() & ~1


def known_as(fingerprint: int, table: str) -> list[int]:
    """The fingerprints under which the job may have made this assign, with the closest first."""
    return [fingerprint, any_ids(table), any_ids("")] if _is_of_ids(fingerprint) else [fingerprint]


def any_ids(table: str) -> int:
    """The fingerprint that stands for any assign or delete in a table, or with no name, in any table.

    Checkpoints keep it, so it must never change.
    """
    return int.from_bytes(hashlib.sha256(table.encode()).digest()[:8], "little") & ~1


def exact(marks: Iterable[int], table: str) -> list[int]:
    """A round's fingerprints as they were before any resize."""
    loose = any_ids(table), any_ids("")
    return [mark for mark in marks if mark not in loose]
