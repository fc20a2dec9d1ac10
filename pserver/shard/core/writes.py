"""The operations of asynchronous writers."""

import copy

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import JobConflict, OutOfSpace
from pserver_proto.jobs import describe_job
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from .shard import Change, ShardCore
from .updates import Update, apply_updates

_DISK_BLOCK_BYTES = 4096
_PLENTY = 16
"""A shard reserves memory for a write that it has not seen only if it has this many times as much left."""


def check_register(shard: ShardCore, register: pb.Register, _: Payload) -> Change:
    shard.writers.check_room()
    return Change(register)


def apply_register(shard: ShardCore, register: pb.Register, _: None) -> None:
    shard.writers.register(register.writer, register.after, shard.now)


def check_forget(shard: ShardCore, forget: pb.Forget, _: Payload) -> Change:
    return Change(forget)


def apply_forget(shard: ShardCore, forget: pb.Forget, _: None) -> None:
    shard.writers.forget(forget.writers)
    for writer in forget.writers:
        shard.reservations.set(writer, 0, shard.now)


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
    updates = shard.prepare_updates(write.rows, payload, "write", assign=write.assign)
    others = shard.reservations.total(shard.now) - shard.reservations.of(write.writer)
    need = shard.make_room(updates, None if write.promised else others)
    log_bytes = (
        len(payload) + write.ByteSize() + _DISK_BLOCK_BYTES if write.check_only and not write.reserve else 0
    )
    if log_bytes and shard.journal and log_bytes > shard.journal.room():
        raise OutOfSpace("its disk is full")
    has_plenty = write.reserve and _PLENTY * write.reserve <= shard.catalog.budget.room() - others - need
    reserved = (write.reserve if has_plenty else 0) + (need if write.check_only else 0)
    shard.reservations.set(write.writer, reserved, shard.now)
    return None if write.check_only else Change(write, updates, payload, growth=need)


def answer_write(shard: ShardCore, request: pb.Request, _: Payload, reply: pb.Reply, __: Allocate) -> Payload:
    reply.reserved = shard.reservations.of(request.write.writer)
    return EMPTY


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
