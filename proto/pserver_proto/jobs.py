"""Readings of a Job message that shards and clients must share."""

import hashlib
import struct
from collections.abc import Sequence

from . import shard_pb2 as pb

_ATTEMPT_BITS = 40


def incarnation(attempt: int) -> int:
    """Which of a rank's successive processes made an attempt."""
    return attempt >> _ATTEMPT_BITS


def first_attempt_after(fence: int) -> int:
    return (incarnation(fence) + 1) << _ATTEMPT_BITS


def digest_of(attempts: Sequence[int]) -> bytes:
    return hashlib.blake2b(struct.pack(f"<{len(attempts)}Q", *attempts), digest_size=16).digest()


def is_ended(job: pb.Job) -> bool:
    """Whether the job has been stopped for good, and not just to go on with other ranks."""
    return job.retired and not job.resizing


def is_running(job: pb.Job) -> bool:
    return bool(job.members) and not is_ended(job) and any(not member.left for member in job.members)


def remaining_ranks(job: pb.Job) -> list[int]:
    """The ranks whose parts make a round. A finished job goes on only with all of them."""
    return [rank for rank, member in enumerate(job.members) if not member.left] or list(
        range(len(job.members))
    )


def describe_job(job: pb.Job) -> str:
    name = f"job {job.name!r}" if job.name else "an unnamed job"
    return f"{name} (world size {len(job.members)}, step {job.step})"
