"""The errors that users catch, and how they cross the wire."""

from .shard_pb2 import Failure


class PServerError(Exception):
    """The base of every error that is not simply a bad argument."""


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


class TableNotFound(StepRefused, ValueError):
    pass


class TableConflict(PServerError, ValueError):
    """A table exists with another spec."""


class ClusterMismatch(PServerError):
    """The shards do not form the cluster that holds the tables."""


class JobConflict(PServerError):
    """Another job, or another process with this rank, has the shards."""


class CheckpointError(PServerError):
    """A checkpoint cannot be written, or is not whole."""


class AccessDenied(PServerError):
    """The token is missing or wrong, or is read-only and was used for a change."""


class InvalidValue(StepRefused, ValueError):
    pass


class InvalidType(StepRefused, TypeError):
    pass


class Busy(PServerError):
    pass


class WriterExpired(PServerError):
    pass


class LeaseLost(PServerError):
    pass


_BY_CODE: dict["Failure.Code", type[PServerError]] = {
    Failure.INVALID: InvalidValue,
    Failure.TABLE_NOT_FOUND: TableNotFound,
    Failure.TABLE_CONFLICT: TableConflict,
    Failure.OUT_OF_SPACE: OutOfSpace,
    Failure.BUSY: Busy,
    Failure.CLUSTER_MISMATCH: ClusterMismatch,
    Failure.JOB_CONFLICT: JobConflict,
    Failure.WRITER_EXPIRED: WriterExpired,
    Failure.LEASE_LOST: LeaseLost,
    Failure.DENIED: AccessDenied,
}


def to_failure(error: Exception) -> Failure:
    if isinstance(error, PServerError):
        codes = (code for code, kind in _BY_CODE.items() if isinstance(error, kind))
        return Failure(code=next(codes, Failure.INTERNAL), message=str(error))
    code = Failure.OUT_OF_SPACE if isinstance(error, MemoryError) else Failure.INVALID
    return Failure(code=code, message=str(error) or "out of memory")


def from_failure(failure: Failure, shard: str) -> PServerError:
    return _BY_CODE.get(failure.code, PServerError)(f"{shard}: {failure.message}")
