"""The operations of asynchronous writers and of the members of a synchronous job."""

import copy

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import Busy, JobConflict, OutOfSpace
from pserver_proto.jobs import describe_job
from pserver_proto.wire.payload import Payload

from .rounds import HeldPart
from .state import REFUSALS, ShardState

_MAX_VETO = 1000
_BLOCK_BYTES = 4096


def on_register(shard: ShardState, register: pb.Register, _: Payload) -> None:
    shard.writers.check_room()
    shard.log(register=register)
    shard.writers.register(register.writer, register.after, shard.now)


def on_forget(shard: ShardState, forget: pb.Forget, _: Payload) -> None:
    shard.log(forget=forget)
    shard.writers.forget(list(forget.writers))


def on_write(shard: ShardState, write: pb.Write, payload: Payload) -> None:
    writer = shard.writers.get(write.writer, shard.now)
    if writer.refusal and writer.last < write.number <= writer.refused:
        raise copy.copy(writer.refusal)
    if write.number <= writer.last:
        return
    try:
        if shard.rounds.running:
            raise JobConflict(f"asynchronous writes are refused during {describe_job(shard.rounds.job)}")
        shard.check_writable()
        prepared = shard.prepare(write.rows, payload, assign=write.assign)
        if write.check_only:
            if shard.journal and len(payload) + write.ByteSize() + _BLOCK_BYTES > shard.journal.room():
                raise OutOfSpace("its disk is full")
            return
        shard.log(payload, write=write)
    except REFUSALS as error:
        if not (isinstance(error, Busy) or write.check_only):
            # A late copy of this write must not be applied after its writer has been told no.
            # It is a copy that is kept, since the error's traceback would keep the payload.
            writer.refused, writer.refusal = write.number, copy.copy(error)
        raise
    shard.unapplied, writer.last, writer.refusal = prepared, write.number, None


def on_retire(shard: ShardState, retire: pb.Retire, _: Payload) -> None:
    if shard.rounds.check_retire(retire):
        shard.log(retire=retire, essential=True)
        shard.rounds.retire(retire)


def on_join(shard: ShardState, join: pb.Join, _: Payload) -> None:
    if shard.rounds.check_join(join):
        shard.log(join=join, essential=True)
        shard.rounds.join(join)


def on_poll(shard: ShardState, poll: pb.Poll, _: Payload) -> None:
    if poll.client:
        shard.rounds.check_member(poll)


def on_part(shard: ShardState, part: pb.Part, payload: Payload) -> None:
    if not shard.rounds.check_part(part):
        return
    shard.check_writable()
    held = HeldPart(_without_rows(part, part.veto))
    try:
        if part.kind in (pb.Part.PUSH, pb.Part.ASSIGN) and not part.veto:
            if shard.rounds.job.loading:
                raise ValueError("the job is in the middle of a load, which every rank must call")
            held = shard.prepare_part(part, payload)
        shard.log(held.payload, part=held.part, essential=not held.changes)
    except REFUSALS as error:
        if isinstance(error, Busy) or shard.replaying:
            raise
        # The refusal is logged in the part's place, so the shard never changes its answer.
        held = HeldPart(_without_rows(part, f"shard {shard.catalog.shard}: {error}"))
        held.part.out_of_space = isinstance(error, OutOfSpace | MemoryError)
        shard.log(part=held.part, essential=True)
    shard.rounds.hold(held)


def on_withdraw(shard: ShardState, withdraw: pb.Withdraw, _: Payload) -> None:
    if shard.rounds.check_withdraw(withdraw):
        shard.log(withdraw=withdraw, essential=True)
        shard.rounds.withdraw(withdraw.rank)


def _without_rows(part: pb.Part, veto: str) -> pb.Part:
    bare = pb.Part()
    bare.CopyFrom(part)
    del bare.rows[:]
    bare.veto = veto[:_MAX_VETO]
    return bare
