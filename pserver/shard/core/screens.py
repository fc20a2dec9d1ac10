"""The limits on what a request may set, so that nothing that a shard accepts can later stop it.

A replay does not run these. A record was accepted under the limits of its day, and must still be applied.
"""

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import check_name
from pserver_proto.errors import InvalidValue
from pserver_proto.formats.row_files import check_contents, check_records
from pserver_proto.limits import (
    MAX_COUNT,
    MAX_FINGERPRINT_BYTES,
    MAX_MESSAGE_LENGTH,
    MAX_SHARDS,
    MAX_WORLD_SIZE,
    MAX_WRITERS,
    size_text,
)
from pserver_proto.tables.optimizers import Optimizer
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Payload, decode_records

from .rounds import fingerprint_bytes
from .shard import ShardCore

_STRIDE = 1 << 25
"""How far a client moves a count at once. A load's number takes the longest steps."""
_FENCE_STRIDE = 1 << 41
_ROUND_BYTES = 1 << 20
"""The most that one round's fingerprints take."""


def _check_count(subject: str, value: int, present: int = 0, stride: int = _STRIDE) -> None:
    """A count may jump to the limit. From there it may still go on in ordinary steps, which cannot overflow."""
    if value > max(MAX_COUNT, present + stride):
        raise InvalidValue(f"{subject} is {value}, over the limit of {MAX_COUNT}")


def _check_job(shard: ShardCore, job: pb.Job) -> None:
    _check_count("the run", job.run, shard.rounds.job.run)
    _check_count("the step", job.step, shard.rounds.job.step)
    if fingerprint_bytes(job) > MAX_FINGERPRINT_BYTES + _ROUND_BYTES:
        raise InvalidValue(f"the job's fingerprints are over the limit of {size_text(MAX_FINGERPRINT_BYTES)}")


def _check_stable(optimizer: Optimizer, lr: float, subject: object) -> None:
    """Refuse settings under which rows grow without bound, whatever their gradients."""
    if lr * optimizer.decay > 2:
        raise InvalidValue(
            f"{subject}: lr * decay is {lr * optimizer.decay:g}, so every step would enlarge the rows; "
            "expected at most 2"
        )


def write(shard: ShardCore, message: pb.Write | pb.Part, _: Payload) -> None:
    if not shard.catalog.decaying:
        return
    is_assign = message.assign if isinstance(message, pb.Write) else message.kind != pb.Part.PUSH
    for rows in () if is_assign else message.rows:
        table = shard.catalog.find(rows.table)
        if table and (optimizer := table.spec.optimizer).decay:
            _check_stable(optimizer, rows.lr if rows.HasField("lr") else optimizer.lr, table.spec)


def part(shard: ShardCore, message: pb.Part, payload: Payload) -> None:
    _check_count("the step", message.step, shard.rounds.job.step)
    if shard.rounds.deserts_load(message):
        # The rank still leaves. Its veto keeps the others from ending the load as if it had been made.
        raise InvalidValue("the rank has left the job instead of sending the rows; load again")
    adds_fingerprints = message.kind in (pb.Part.ASSIGN, pb.Part.LOAD, pb.Part.LOADED)
    if adds_fingerprints and shard.rounds.fingerprint_bytes > MAX_FINGERPRINT_BYTES:
        raise InvalidValue(
            f"the job's record of its assigns has reached the limit of {size_text(MAX_FINGERPRINT_BYTES)}; "
            "assign more rows per call, or start a new job"
        )
    write(shard, message, payload)


def commit(shard: ShardCore, message: pb.Commit, _: Payload) -> None:
    if (message.run, message.round) < (shard.rounds.job.run, shard.rounds.job.round):
        return  # It is a repeat, which is ignored.
    _check_count("the step", message.step, shard.rounds.job.step)
    if len(message.refusal) > MAX_MESSAGE_LENGTH:
        raise InvalidValue(
            f"a refusal has {len(message.refusal)} characters, over the limit of {MAX_MESSAGE_LENGTH}"
        )
    # Every reply repeats the last commit, so nothing is kept that the shard has no use for.
    message.ClearField("seal")
    message.ClearField("evidence")
    message.DiscardUnknownFields()


def join(shard: ShardCore, message: pb.Join, _: Payload) -> None:
    _check_job(shard, message.job)
    members = shard.rounds.job.members
    present = members[message.rank].fence if message.rank < len(members) else 0
    _check_count("the fence", message.fence, present, _FENCE_STRIDE)


def retire(shard: ShardCore, message: pb.Retire, _: Payload) -> None:
    _check_count("the run", message.run, shard.rounds.job.run)


def create_table(shard: ShardCore, message: pb.CreateTable, _: Payload) -> None:
    if shard.catalog.find(message.spec.name):
        return
    spec = TableSpec.from_message(message.spec)
    _check_stable(spec.optimizer, spec.optimizer.lr, spec)
    if (momentum := getattr(spec.optimizer, "momentum", 0)) > 1:
        raise InvalidValue(
            f"{spec}: momentum is {momentum:g}, so it would grow at every step; expected at most 1"
        )


def drop_table(shard: ShardCore, message: pb.DropTable, _: Payload) -> None:
    check_name(message.name, "the table's name")


def begin_load(shard: ShardCore, message: pb.BeginLoad, _: Payload) -> None:
    _check_count("the load's number", message.load, shard.load)
    _check_job(shard, message.job)
    if len({info.spec.name for info in message.tables}) < len(message.tables):
        raise InvalidValue("a load names a table twice")
    for info in message.tables:
        _check_count("a table's count of steps", info.steps)


def move(shard: ShardCore, message: pb.Move, _: Payload) -> None:
    _check_count("the move's number", message.number, shard.move.record.number)
    if message.stage and (len(message.addresses) != len(message.targets) or not message.targets):
        raise InvalidValue("a move needs an address for each of its new shards")
    if len(message.targets) > MAX_SHARDS or len(message.torn) > MAX_WRITERS:
        raise InvalidValue(f"a move has at most {MAX_SHARDS} new shards and {MAX_WRITERS} writers")


def carry(shard: ShardCore, message: pb.Carry, _: Payload) -> None:
    job, tables = message.state.job, message.tables.tables
    _check_job(shard, job)
    _check_count("the round", job.round)
    if len(job.members) > MAX_WORLD_SIZE or len(message.state.writers) > MAX_WRITERS:
        raise InvalidValue(f"a shard has at most {MAX_WORLD_SIZE} ranks and {MAX_WRITERS} writers")
    if len({info.spec.name for info in tables}) < len(tables):
        raise InvalidValue("a move names a table twice")
    for info in tables:
        _check_count("a table's count of steps", info.steps)
        TableSpec.from_message(info.spec)
        if info.load:
            raise InvalidValue("a move cannot carry a table that is being loaded")


def restore(shard: ShardCore, message: pb.Restore, payload: Payload) -> None:
    spec = shard.catalog.get(message.table).spec
    records = decode_records(message.records, payload)
    check_records(spec, records)
    check_contents(spec, records, finite=not message.allow_non_finite)
