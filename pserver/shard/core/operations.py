"""The table of operations: all that a shard can be asked to do. `dispatch.py` runs its entries."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Allocate, Payload

from . import freezing, lifecycle, loads, moves, pairings, ranking, reads, screens, steps, writes
from .shard import Apply, Change, ShardCore


@dataclass(frozen=True)
class Operation:
    """One kind of request: the functions that carry it out, and the traits that decide how it is run."""

    name: str
    """The field of `Request` that holds its message."""
    check: Callable[[ShardCore, Any, Payload], Change | None] | None = None
    """Returns the accepted change, or None if there is nothing to do, or raises a refusal.

    It may reserve memory, but changes nothing that a client can see. An operation without one only reads.
    """
    apply: Apply | None = None
    """Makes a change that has been logged. It must not fail, and a replay calls it again."""
    _: KW_ONLY
    is_new: Callable[[ShardCore, Any], bool] | None = None
    """Comes first: checks the sender and notes that it is alive. A repeat is answered without further work."""
    screen: Callable[[ShardCore, Any, Payload], None] | None = None
    """Comes just before `check`, and refuses values past the stated limits. A replay leaves it out."""
    on_refusal: Callable[[ShardCore, Any, Exception], Change | None] | None = None
    """Sees a refusal first. It may make it final for late copies, or return a change to log in its place."""
    answer: Callable[[ShardCore, pb.Request, Payload, pb.Reply, Allocate], Payload] | None = None
    """Comes last: fills in the reply, and returns its payload."""

    for_readers: bool = False
    """A read-only token may ask for it."""
    held_by_lease: bool = False
    """It is answered with BUSY while a reader has pinned the shard, or a snapshot has fallen behind."""
    logged: bool = True
    """If not, a restart forgets the change."""
    answered_early: bool = False
    """It is answered once it is logged, and applied while the answer travels."""
    waits_for_round: bool = False
    """Its answer is delayed until the other ranks' parts have arrived, or `wait_ms` has passed."""
    slow: bool = False
    """It runs in a thread whatever its size, so that the event loop goes on taking messages."""
    fills_tables: bool = False
    """It can outlast a client's timeout, so it runs on its own while clients are told BUSY."""
    beside_pulls: bool = False
    """Small pulls may be answered while a thread works on it."""
    uses_root: bool = False
    """The core only admits it. Its work is on files below the checkpoint root, and is done outside the core."""
    between_copies: bool = False
    """A copy answers it whatever its role, in the `standby` package."""
    during_moves: bool = False
    """A shard that a move has closed still answers it. It is the mover's, or finishes a read that has begun."""


_TABLE = (
    # Reads
    Operation("round", for_readers=True),
    Operation("pull", answer=reads.pull, for_readers=True, beside_pulls=True),
    Operation("scan", answer=reads.scan, for_readers=True, slow=True, beside_pulls=True, during_moves=True),
    Operation("inspect", answer=reads.inspect, for_readers=True, slow=True, beside_pulls=True),
    Operation("describe", answer=reads.describe, for_readers=True, slow=True, beside_pulls=True),
    Operation("poll", answer=reads.poll, for_readers=True, waits_for_round=True),
    # Asynchronous writes
    Operation("register", writes.check_register, writes.apply_register),
    Operation("forget", writes.check_forget, writes.apply_forget),
    Operation(
        "write",
        writes.check_write,
        writes.apply_write,
        is_new=writes.is_new_write,
        screen=screens.write,
        on_refusal=writes.remember_refusal,
        answer=writes.answer_write,
        held_by_lease=True,
        answered_early=True,
        beside_pulls=True,
    ),
    # Synchronous steps
    Operation("retire", steps.check_retire, steps.apply_retire, screen=screens.retire),
    Operation("join", steps.check_join, steps.apply_join, screen=screens.join, answer=reads.describe),
    Operation("withdraw", steps.check_withdraw, steps.apply_withdraw, answer=reads.describe),
    Operation(
        "part",
        steps.check_part,
        steps.apply_part,
        is_new=steps.is_new_part,
        screen=screens.part,
        on_refusal=steps.veto_instead,
        held_by_lease=True,
        waits_for_round=True,
        beside_pulls=True,
    ),
    Operation("probe_disk", answer=reads.probe_disk),
    Operation("commit", steps.check_commit, steps.apply_commit, screen=screens.commit),
    # The cluster and its tables
    Operation("bind", lifecycle.check_bind, lifecycle.apply_bind, slow=True),
    Operation(
        "create_table",
        lifecycle.check_create,
        lifecycle.apply_create,
        screen=screens.create_table,
        slow=True,
        fills_tables=True,
        beside_pulls=True,
    ),
    Operation(
        "drop_table",
        lifecycle.check_drop,
        lifecycle.apply_drop,
        is_new=lifecycle.is_new_drop,
        screen=screens.drop_table,
        held_by_lease=True,
        slow=True,
    ),
    # Frozen views
    Operation("freeze", answer=freezing.freeze, for_readers=True, slow=True, beside_pulls=True),
    Operation(
        "read_view",
        answer=freezing.read_view,
        for_readers=True,
        slow=True,
        beside_pulls=True,
        during_moves=True,
    ),
    # A server takes these steps itself, in `net/rankings.py`, so that the core is free during the arithmetic.
    Operation("rank_view", answer=ranking.rank_view, for_readers=True, slow=True, beside_pulls=True),
    Operation("close_view", answer=freezing.close_view, for_readers=True, during_moves=True),
    # Leases and loads
    Operation("pin", loads.check_pin, loads.apply_pin, for_readers=True, logged=False),
    Operation(
        "begin_load",
        loads.check_begin_load,
        loads.apply_begin_load,
        is_new=loads.is_new_load,
        screen=screens.begin_load,
        answer=loads.describe_fit,
        held_by_lease=True,
        slow=True,
        fills_tables=True,
    ),
    Operation(
        "restore",
        loads.check_restore,
        loads.apply_restore,
        is_new=loads.is_of_this_load,
        screen=screens.restore,
        on_refusal=loads.wait_for_snapshot,
        slow=True,
    ),
    Operation("end_load", loads.check_end_load, loads.apply_end_load, is_new=loads.is_of_this_load),
    # Files below the checkpoint root
    Operation("find_file", uses_root=True, during_moves=True),
    Operation("save_view", answer=freezing.admit_save, uses_root=True, during_moves=True),
    Operation("check_files", uses_root=True),
    Operation("restore_files", answer=loads.admit_files, uses_root=True),
    # Standbys
    Operation("greet", for_readers=True, between_copies=True),
    Operation("enlist", between_copies=True),
    Operation("follow", between_copies=True),
    Operation("promote", between_copies=True),
    Operation("pairing", pairings.check_pairing, pairings.apply_pairing, screen=pairings.refuse_request),
    # Moves
    Operation(
        "move",
        moves.check_move,
        moves.apply_move,
        screen=screens.move,
        answer=moves.describe_move,
        slow=True,
        during_moves=True,
    ),
    Operation(
        "carry_tables",
        moves.check_tables,
        moves.apply_tables,
        is_new=moves.is_new_carry,
        screen=screens.carry,
        slow=True,
        fills_tables=True,
        during_moves=True,
    ),
    Operation(
        "carry",
        moves.check_carry,
        moves.apply_carry,
        is_new=moves.is_new_carry,
        screen=screens.carry,
        on_refusal=loads.wait_for_snapshot,
        slow=True,
        during_moves=True,
    ),
)
OPERATIONS = {operation.name: operation for operation in _TABLE}


def operation_of(request: pb.Request) -> Operation:
    """A request with no operation asks for the round alone. A commit is not counted: it rides on any request."""
    return OPERATIONS[request.WhichOneof("operation") or "round"]
