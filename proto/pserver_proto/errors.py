"""The errors that users catch, and how they cross the wire."""

from pserver_kernels.errors import BadInput

from .limits import MAX_MESSAGE_LENGTH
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


class StepSkipped(StepRefused):
    """Another rank has called `skip_step`, so this rank's push changed nothing."""


class DiskError(StepRefused):
    """A shard could not read or write rows of the disk tier, or found them damaged."""


class TableNotFound(StepRefused, ValueError):
    """The shards have no table of this name."""


class TableConflict(PServerError, ValueError):
    """A table exists with another spec."""


class ClusterMismatch(PServerError):
    """The shards do not form the cluster that holds the tables."""


class JobConflict(PServerError):
    """Another job, or another process with this rank, has the shards."""


class CheckpointError(PServerError):
    """A checkpoint cannot be written, or is not whole."""


class CursorExpired(PServerError):
    """The shards cannot give all the changes since a cursor. Read the whole table again, with `since=None`."""


class AccessDenied(PServerError):
    """The token is missing or wrong, or is read-only and was used for a change."""


class InvalidValue(StepRefused, ValueError):
    """A write or a request was refused because of a bad value."""


class InvalidType(StepRefused, TypeError):
    """A write was refused because an argument has the wrong type."""


class Busy(PServerError):
    """A shard cannot take a request yet. The client sends it again, so users never see this."""


class WriterExpired(PServerError):
    """A shard does not know an asynchronous writer. The client registers again."""


class LeaseLost(PServerError):
    """A shard has not stood still for a save or an export, which then starts again."""


class ViewLost(PServerError):
    """A shard has ended a frozen view before its reader did, which then starts again or raises its own error."""


class NotPrimary(PServerError):
    """This copy of a shard does not serve, so its client tries the other one."""


class Moved(PServerError):
    """The cluster has moved to other shards. A client follows it by itself."""


REFUSALS = (PServerError, BadInput, MemoryError)
"""What a shard's checks raise to turn a request down. Any other error is a bug in pserver."""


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
    Failure.VIEW_LOST: ViewLost,
    Failure.DENIED: AccessDenied,
    Failure.CHECKPOINT: CheckpointError,
    Failure.DISK: DiskError,
    Failure.NOT_PRIMARY: NotPrimary,
}


def to_failure(error: Exception) -> Failure:
    """A refusal as it travels. One with no code of its own counts as invalid input."""
    codes = (code for code, kind in _BY_CODE.items() if isinstance(error, kind))
    code = Failure.OUT_OF_SPACE if isinstance(error, MemoryError) else next(codes, Failure.INVALID)
    return Failure(code=code, message=str(error)[:MAX_MESSAGE_LENGTH] or "out of memory")


def from_failure(failure: Failure, shard: str) -> PServerError:
    return _BY_CODE.get(failure.code, PServerError)(f"{shard}: {failure.message}")
