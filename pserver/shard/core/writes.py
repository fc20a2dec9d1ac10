"""The operations of asynchronous writers."""

import copy

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import JobConflict, OutOfSpace
from pserver_proto.jobs import describe_job
from pserver_proto.wire.payload import Payload

from .shard import Change, ShardCore
from .updates import Update, apply_updates

_DISK_BLOCK_BYTES = 4096


def check_register(shard: ShardCore, register: pb.Register, _: Payload) -> Change:
    shard.writers.check_room()
    return Change(register)


def apply_register(shard: ShardCore, register: pb.Register, _: None) -> None:
    shard.writers.register(register.writer, register.after, shard.now)


def check_forget(shard: ShardCore, forget: pb.Forget, _: Payload) -> Change:
    return Change(forget)


def apply_forget(shard: ShardCore, forget: pb.Forget, _: None) -> None:
    shard.writers.forget(forget.writers)


def is_new_write(shard: ShardCore, write: pb.Write) -> bool:
    """A repeat gets the first answer again, whether that was a success or a refusal."""
    writer = shard.writers.get(write.writer, shard.now)
    if writer.refusal and writer.last < write.number <= writer.refused:
        raise copy.copy(writer.refusal)
    if write.number <= writer.last:
        return False
    if shard.rounds.running:  # Here rather than in the check, so that it does not wait for a lease.
        refusal = JobConflict(f"asynchronous writes are refused during {describe_job(shard.rounds.job)}")
        remember_refusal(shard, write, refusal)
        raise refusal
    return True


def check_write(shard: ShardCore, write: pb.Write, payload: Payload) -> Change | None:
    updates = shard.prepare_updates(write.rows, payload, assign=write.assign)
    if write.check_only:
        if shard.journal and len(payload) + write.ByteSize() + _DISK_BLOCK_BYTES > shard.journal.room():
            raise OutOfSpace("its disk is full")
        return None
    growth = sum([update.table.most_growth(len(update.ids)) for update in updates])
    return Change(write, updates, payload, growth=growth)


def apply_write(shard: ShardCore, write: pb.Write, updates: list[Update]) -> None:
    writer = shard.writers.get(write.writer, shard.now)
    writer.last = write.number
    writer.refusal = None
    apply_updates(shard.catalog, updates, members=1)


def remember_refusal(shard: ShardCore, write: pb.Write, refusal: Exception) -> None:
    """A late copy of a write must not be applied after its writer has been told no."""
    if not write.check_only:
        writer = shard.writers.get(write.writer, shard.now)
        writer.refused = write.number
        writer.refusal = copy.copy(refusal)  # The original's traceback would keep the payload in memory.
