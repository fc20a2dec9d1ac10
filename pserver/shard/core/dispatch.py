"""The one path that every request takes through a shard: check, log, apply, answer."""

from typing import Any

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, Busy, LeaseLost, OutOfSpace, to_failure
from pserver_proto.wire.payload import EMPTY, Allocate, Payload

from . import reads
from .feed import Record
from .misses import pulls_from_disk
from .operations import OPERATIONS, Operation, operation_of
from .shard import Change, ShardCore

_COMMIT, _MOVE = OPERATIONS["commit"], OPERATIONS["move"]
_FORGOTTEN_AT_ONCE = 4096


def handle(
    shard: ShardCore, request: pb.Request, payload: Payload, now: float, allocate: Allocate = aligned_bytes
) -> tuple[pb.Reply, Payload]:
    """Answer one request. A refusal becomes the reply's `failure`; any other error is a bug, and is raised.

    A write is answered before it is applied. The next request applies it first, so calling `shard.catch_up`
    once the reply has been sent only saves that request the wait.
    """
    shard.catch_up()
    shard.now = now
    reply = pb.Reply()
    try:
        if failure := _turn_away(shard, request):
            reply, result = pb.Reply(failure=failure), EMPTY
        else:
            result = _run(shard, request, payload, reply, allocate)
    except REFUSALS as refusal:
        reply, result = pb.Reply(failure=to_failure(refusal)), EMPTY
    shard.report(request, reply)
    return reply, result


def answer_held_part(shard: ShardCore, request: pb.Request) -> pb.Reply | None:
    """The reply to a part that has been accepted and has waited, or None if `handle` must look at it again."""
    if not (request.HasField("part") and shard.rounds.holds(request.part)):
        return None
    reply = pb.Reply()
    shard.report(request, reply)
    return reply


def _turn_away(shard: ShardCore, request: pb.Request) -> pb.Failure | None:
    """The answer to a request that belongs elsewhere: with the shard's other copy, or with another cluster."""
    if not shard.pair.serves:
        return pb.Failure(code=pb.Failure.NOT_PRIMARY, message="it is not its shard's primary")
    if request.lineage and request.lineage != shard.lineage:
        message = (
            "it has come back without its tables, or another shard has taken its address; "
            "load a checkpoint, and use --data-dir so that a shard survives restarts"
        )
        if shard.move.record.stage == pb.Move.ARRIVED:
            message = "a move has filled this address since the client last called; connect again"
        return pb.Failure(code=pb.Failure.CLUSTER_MISMATCH, message=message, try_other_copy=True)
    if not shard.move.is_closed or operation_of(request).during_moves:
        return None
    if not shard.catalog.shard and shard.move.is_abandoned(shard.now):
        _end_move(shard, pb.Move.STAYED)
        return None
    if shard.move.shows_arrival(request):
        _end_move(shard, pb.Move.ARRIVED)
        return None
    return shard.move.refusal(request.despite_move, shard.now)


def _end_move(shard: ShardCore, stage: "pb.Move.Stage") -> None:
    """Log an outcome that the mover has not told the shard."""
    ended = pb.Move()
    ended.CopyFrom(shard.move.record)
    ended.stage = stage
    _change(shard, _MOVE, ended, EMPTY)


def _run(
    shard: ShardCore, request: pb.Request, payload: Payload, reply: pb.Reply, allocate: Allocate
) -> Payload:
    if request.HasField("commit"):
        _change(shard, _COMMIT, request.commit, EMPTY)
    if request.lease and not shard.leases.renew(request.lease, shard.now):
        raise LeaseLost("the lease has run out, or the shard has restarted")
    operation = operation_of(request)
    if operation.check:
        _change(shard, operation, getattr(request, operation.name), payload)
    return operation.answer(shard, request, payload, reply, allocate) if operation.answer else EMPTY


def _change(shard: ShardCore, operation: Operation, message: Any, payload: Payload) -> None:
    assert operation.check
    if operation.is_new and not operation.is_new(shard, message):
        return
    if operation.held_by_lease:
        shard.check_writable()
    try:
        if operation.screen:
            operation.screen(shard, message, payload)
        if change := operation.check(shard, message, payload):
            _log_and_apply(shard, operation, change)
    except Busy:
        raise  # The same request will come again.
    except REFUSALS as refusal:
        if isinstance(refusal, OutOfSpace | MemoryError) and shard.views.give_way():
            raise Busy("a reader's view is giving back its memory") from None
        substitute = operation.on_refusal and operation.on_refusal(shard, message, refusal)
        if not substitute:
            raise
        _log_and_apply(shard, operation, substitute)


def _log_and_apply(shard: ShardCore, operation: Operation, change: Change) -> None:
    _log(shard, operation, change)
    if not operation.answered_early:
        shard.catch_up()


def _log(shard: ShardCore, operation: Operation, change: Change) -> None:
    """The point of no return: a change that reaches the log is applied, by this process or by the next."""
    assert operation.apply
    if operation.logged:
        if shard.journal or shard.pair.feed:
            field: dict[str, Any] = {operation.name: change.message}
            _append(shard, pb.Request(**field), change)
        shard.pair.number += 1
    shard.newest_logged = operation.apply, change


def _append(shard: ShardCore, record: pb.Request, change: Change) -> None:
    try:
        if shard.journal:
            shard.journal.append(record, change.payload, essential=change.essential)
    except OutOfSpace as error:
        # An essential change may not be refused, so its sender is told to wait for space.
        raise (Busy(str(error)) if change.essential else error) from None
    if feed := shard.pair.feed:
        feed.append(Record(record.SerializeToString(), change.payload))
        if shard.pair.is_unmet:
            feed.keep_newest()


def replay(shard: ShardCore, record: pb.Request, payload: Payload, now: float) -> None:
    """Apply a record that has been accepted once, so that no limit holds. It is logged if the shard has a journal."""
    take_record(shard, record, payload, now)
    shard.catch_up()


def take_record(shard: ShardCore, record: pb.Request, payload: Payload, now: float) -> None:
    """As `replay`, but applying it is left for `catch_up`."""
    shard.catch_up()
    shard.now = now
    operation = _COMMIT if record.HasField("commit") else operation_of(record)
    message = getattr(record, operation.name, None)
    if not operation.check or (operation.is_new and not operation.is_new(shard, message)):
        return
    with shard.catalog.unlimited():
        if change := operation.check(shard, message, payload):
            _log(shard, operation, change)


def peek(
    shard: ShardCore, request: pb.Request, payload: Payload, allocate: Allocate = aligned_bytes
) -> tuple[pb.Reply, Payload] | None:
    """Answer a pull that needs nothing but rows, or return None to leave it to `handle`.

    This changes nothing, so it may run while another thread handles an operation that is `beside_pulls`.
    Every write that has been answered must have been applied before that thread started.
    """
    job, commit = shard.rounds.job, request.commit
    brings_commit = request.HasField("commit") and (commit.run, commit.round) >= (job.run, job.round)
    if not request.HasField("pull") or brings_commit or request.lease:
        return None
    if shard.move.is_closed or not shard.pair.serves:
        return None
    if request.lineage not in (0, shard.lineage) or any(
        rows.HasField("version") for rows in request.pull.rows
    ):
        return None
    if shard.catalog.on_disk and pulls_from_disk(shard.catalog, request):
        return None  # It would change the cache.
    reply = pb.Reply()
    try:
        result = reads.pull(shard, request, payload, reply, allocate)
    except REFUSALS:
        return None
    shard.report(request, reply)
    return reply, result


def forget_idle_clients(shard: ShardCore, now: float) -> None:
    shard.views.end_silent(now)
    if idle := shard.writers.idle(now):
        handle(shard, pb.Request(forget=pb.Forget(writers=idle[:_FORGOTTEN_AT_ONCE])), EMPTY, now)
