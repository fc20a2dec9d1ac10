"""The operations of a synchronous job's ranks. `rounds.py` has the rules, and docs/protocol.md explains them."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue, OutOfSpace
from pserver_proto.limits import MAX_REASON_LENGTH
from pserver_proto.wire.payload import Payload

from .rounds import AcceptedPart
from .shard import Change, ShardCore
from .updates import apply_updates


def check_retire(shard: ShardCore, retire: pb.Retire, _: Payload) -> Change | None:
    return Change(retire, essential=True) if shard.rounds.check_retire(retire) else None


def apply_retire(shard: ShardCore, retire: pb.Retire, _: None) -> None:
    shard.rounds.retire(retire)


def check_join(shard: ShardCore, join: pb.Join, _: Payload) -> Change | None:
    return Change(join, essential=True) if shard.rounds.check_join(join) else None


def apply_join(shard: ShardCore, join: pb.Join, _: None) -> None:
    shard.rounds.join(join)


def check_withdraw(shard: ShardCore, withdraw: pb.Withdraw, _: Payload) -> Change | None:
    return Change(withdraw, essential=True) if shard.rounds.check_withdraw(withdraw) else None


def apply_withdraw(shard: ShardCore, withdraw: pb.Withdraw, _: None) -> None:
    shard.rounds.withdraw(withdraw.rank)


def is_new_part(shard: ShardCore, part: pb.Part) -> bool:
    return shard.rounds.check_part(part)


def check_part(shard: ShardCore, part: pb.Part, payload: Payload) -> Change:
    if part.veto or part.kind not in (pb.Part.PUSH, pb.Part.ASSIGN):
        shard.make_room_for_round(part)
        return _as_change(AcceptedPart(_without_rows(part, part.veto)))
    if shard.rounds.job.loading:
        raise InvalidValue("the job is in the middle of a load, which every rank must call")
    return _as_change(shard.prepare_part(part, payload))


def veto_instead(shard: ShardCore, part: pb.Part, refusal: Exception) -> Change:
    """The refusal is logged in the part's place, so the shard never changes its answer."""
    if part.kind == pb.Part.LEAVE:  # The round may go on despite this veto, and then needs its memory.
        try:
            shard.make_room_for_round(_without_rows(part, ""))
        except (OutOfSpace, MemoryError) as error:
            refusal = error
    veto = _without_rows(part, f"shard {shard.catalog.shard}: {refusal}")
    veto.ClearField("step")
    veto.out_of_space = isinstance(refusal, OutOfSpace | MemoryError)
    return _as_change(AcceptedPart(veto))


def _without_rows(part: pb.Part, veto: str) -> pb.Part:
    bare = pb.Part()
    bare.CopyFrom(part)
    del bare.rows[:]
    bare.veto = veto[:MAX_REASON_LENGTH]
    return bare


def _as_change(accepted: AcceptedPart) -> Change:
    return Change(accepted.part, accepted, accepted.payload, essential=not accepted.updates)


def apply_part(shard: ShardCore, _: pb.Part, accepted: AcceptedPart) -> None:
    """The part waits in the open round. No row changes until the commit."""
    shard.rounds.accept(accepted)


def check_commit(shard: ShardCore, commit: pb.Commit, _: Payload) -> Change | None:
    return Change(commit, essential=True) if shard.rounds.check_commit(commit) else None


def apply_commit(shard: ShardCore, commit: pb.Commit, _: None) -> None:
    if not commit.refusal:
        apply_updates(shard.catalog, shard.rounds.updates(), members=len(shard.rounds.staying()))
    shard.rounds.end(commit)
