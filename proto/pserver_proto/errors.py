"""The errors that users catch, and how they cross the wire."""

from typing import ClassVar

from .shard_pb2 import Failure


class PServerError(Exception):
    """The base of every error that is not simply a bad argument."""

    code: ClassVar["Failure.Code"] = Failure.INTERNAL


class ShardUnavailable(PServerError):
    """A shard did not answer in time."""


class OutcomeUnknown(ShardUnavailable):
    """A write may or may not have been applied. The client settles it before it makes another."""


class StepTimeout(PServerError):
    """Other ranks did not arrive in time. The step was not applied."""


class StepRefused(PServerError):
    """A write was refused and changed nothing. The client may go on."""


class OutOfSpace(StepRefused):
    """A shard has too little memory or disk."""

    code = Failure.OUT_OF_SPACE


class TableNotFound(StepRefused, ValueError):
    code = Failure.TABLE_NOT_FOUND


class TableConflict(PServerError, ValueError):
    """A table exists with another spec."""

    code = Failure.TABLE_CONFLICT


class ClusterMismatch(PServerError):
    """The shards do not form the cluster that holds the tables."""

    code = Failure.CLUSTER_MISMATCH


class JobConflict(PServerError):
    """Another job, or another process with this rank, has the shards."""

    code = Failure.JOB_CONFLICT


class CheckpointError(PServerError):
    """A checkpoint cannot be written, or is not whole."""


class AccessDenied(PServerError):
    """The token is missing or wrong, or is read-only and was used for a change."""

    code = Failure.DENIED


class InvalidValue(StepRefused, ValueError):
    code = Failure.INVALID


class InvalidType(StepRefused, TypeError):
    pass


class Busy(PServerError):
    code = Failure.BUSY


class WriterExpired(PServerError):
    code = Failure.WRITER_EXPIRED


class LeaseLost(PServerError):
    code = Failure.LEASE_LOST


_BY_CODE = {
    kind.code: kind
    for kind in (
        InvalidValue,
        TableNotFound,
        TableConflict,
        OutOfSpace,
        Busy,
        ClusterMismatch,
        JobConflict,
        WriterExpired,
        LeaseLost,
        AccessDenied,
    )
}


def to_failure(error: Exception) -> Failure:
    if isinstance(error, PServerError):
        return Failure(code=error.code, message=str(error))
    code = Failure.OUT_OF_SPACE if isinstance(error, MemoryError) else Failure.INVALID
    return Failure(code=code, message=str(error) or "out of memory")


def from_failure(failure: Failure, shard: str) -> PServerError:
    return _BY_CODE.get(failure.code, PServerError)(f"{shard}: {failure.message}")
