"""A pull: each shard is asked for its distinct ids, and the rows are spread out again in the caller's order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pserver_kernels.arrays import Array, HostArray, Indices, address_of, as_ids, as_real, is_cupy
from pserver_kernels.bags import Bags, factors_of
from pserver_kernels.cpu.blocks import gather
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.plans import Plan
from pserver_kernels.cpu.sums import pool
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.wire.payload import ids_of, is_half, put_ids, values_of

from ..protocol.shards import Answers, Lend, Message, Messages, Op, Shards
from ..tally import Tally
from .early_rows import EarlyRows
from .routing import Router

FindEarly: TypeAlias = Callable[[Router, Indices, bool], EarlyRows | None]
_NO_VERSION = pb.Version()


class _Lookup(NamedTuple):
    """One table's share of a pull: where its ids go, and the shape that the caller wants back."""

    router: Router
    plan: Plan
    early: EarlyRows | None
    shape: tuple[int, ...] = ()
    bags: Bags | None = None
    finish: Callable[[HostArray], Array] | None = None


def _host_ids(router: Router, wanted: Any) -> tuple[Indices, Callable[[HostArray], Array] | None]:
    """The ids to fetch, and for those on a GPU, what makes the result of their rows."""
    if isinstance(wanted, Bags):
        return wanted.ids, None
    if not is_cupy(wanted):
        return as_ids(wanted, router.subject), None
    from . import gpu

    with gpu.device_of(wanted):
        ids = as_ids(wanted, router.subject)
        router.check(ids)
        return gpu.pull_ids(ids)


def early_rows(router: Router, wanted: Any) -> EarlyRows:
    """What `fetch` is to fill for a later pull of `wanted`."""
    return EarlyRows(router, _host_ids(router, wanted)[0].flatten(), isinstance(wanted, Bags))


def _lookup(router: Router, wanted: Any, find_early: FindEarly | None) -> _Lookup:
    ids, finish = _host_ids(router, wanted)
    bags = wanted if isinstance(wanted, Bags) else None
    early = (
        find_early(router, ids if ids.ndim == 1 else ids.ravel(), bags is not None) if find_early else None
    )
    plan = router.keep(early.plan) if early else router.plan(ids)
    return _Lookup(router, plan, early, ids.shape if bags is None else (len(bags),), bags, finish)


def pull(
    shards: Shards,
    wanted: Sequence[tuple[Router, Any]],
    lend: Lend,
    tally: Tally,
    find_early: FindEarly | None = None,
) -> Op[list[Array]]:
    lookups = [_lookup(router, ids, find_early) for router, ids in wanted]
    answers = yield from shards.read(_requests(lookups, shards.count, lend))
    return [_result(lookup, position, answers, tally) for position, lookup in enumerate(lookups)]


def fetch(shards: Shards, wanted: Sequence[EarlyRows], lend: Lend, tally: Tally) -> Op[None]:
    """Bring early rows up to date.

    Each shard's have a version of their own, and only the pull needs them from one step. So this takes no lease,
    which would hold up the writers, and outlast a client that closes meanwhile.
    """
    lookups = [_Lookup(early.router, early.plan, early) for early in wanted]
    answers = yield from shards.ask(_requests(lookups, shards.count, lend))
    for position, (lookup, early) in enumerate(zip(lookups, wanted, strict=True)):
        _update(early, _arrived(lookup, position, answers, tally), position, answers)


def _requests(lookups: Sequence[_Lookup], shards: int, lend: Lend) -> Messages:
    messages: Messages = {}
    for shard in range(shards):
        request, size, all_ids = pb.Request(), 0, []
        add = request.pull.rows.add
        for router, plan, early, _, _, _ in lookups:
            ids = plan.ids[shard]
            rows = add(
                table=router.spec.name,
                count=len(ids),
                ids_at=size,
                number=router.wire_number,
                layout=router.spec_hash,
            )
            if router.spec.storage_dtype:
                rows.as_stored = True
            if early:
                rows.version.CopyFrom(early.versions.get(shard, _NO_VERSION))
                rows.version.SetInParent()
            all_ids.append(ids)
            size += ids.nbytes
        if size:
            payload = lend(shard, size)
            put_ids(payload, all_ids)
            messages[shard] = Message(request, payload)
    return messages


class _Arrived(NamedTuple):
    """One table's rows in the shards' answers."""

    block_table: Indices
    changed: dict[int, Indices | None]
    """For each shard that was asked, the places of its rows among its ids, or None if it has sent them all."""
    widened: list[HostArray]
    """Copies that the block table points to."""
    half: "pb.Number | None"
    """The type of the rows that it points to, if they have been left in 16 bits."""


def _arrived(lookup: _Lookup, position: int, answers: Answers, tally: Tally) -> _Arrived:
    router, ids = lookup.router, lookup.plan.ids
    spec, number = router.spec, router.wire_number
    row_bytes, is_complex = spec.dim * spec.dtype.itemsize, spec.dtype.kind == "c"
    half = None
    if spec.storage_dtype or is_half(number):
        half = _half_to_gather(lookup, {reply.rows[position].number for reply, _ in answers.values()})
        row_bytes = 2 * spec.row_format.width if half else row_bytes
    addresses, widened = [0] * len(ids), []
    changed: dict[int, Indices | None] = {}
    for shard, (reply, payload) in answers.items():
        rows, asked = reply.rows[position], len(ids[shard])
        count, at = rows.count, rows.values_at
        changed[shard] = places = ids_of(rows, payload) if lookup.early and rows.changed_only else None
        fits = count == asked if places is None else not count or int(places.view(np.uint64).max()) < asked
        is_typed = rows.number == number or (spec.storage_dtype and is_half(rows.number))
        if not (fits and is_typed) or (rows.dim, rows.complex) != (spec.dim, is_complex):
            raise PServerError(f"{spec}: shard {shard} has answered with other rows than were asked for")
        if (not half and is_half(rows.number)) or at + count * row_bytes > len(payload):
            widened.append(values_of(rows, payload, spec.precision))  # This raises if the rows are not there.
            addresses[shard] = address_of(widened[-1])
        else:
            addresses[shard] = address_of(payload) + at
        tally.rows += count
        tally.bytes += 8 * asked + (0 if position else len(payload))
    return _Arrived(np.array([SHARD_SHIFT, row_bytes, *addresses], np.int64), changed, widened, half)


def _half_to_gather(lookup: _Lookup, numbers: set["pb.Number"]) -> "pb.Number | None":
    """A plain pull widens each row as it puts it in place, if all have one 16-bit type. Any other widens them first."""
    if lookup.early or lookup.bags is not None or len(numbers) != 1:
        return None
    (number,) = numbers
    return number if is_half(number) else None


def _update(early: EarlyRows, arrived: _Arrived, position: int, answers: Answers) -> None:
    early.update(arrived.block_table, arrived.changed)
    early.versions = {shard: reply.rows[position].version for shard, (reply, _) in answers.items()}


def _result(lookup: _Lookup, position: int, answers: Answers, tally: Tally) -> Array:
    router, plan, early, shape, bags, finish = lookup
    spec, arrived = router.spec, _arrived(lookup, position, answers, tally)
    if early:
        _update(early, arrived, position, answers)
    if bags is not None:
        out = np.empty((*shape, spec.dim), spec.dtype)
        block_table = early.block_table() if early else arrived.block_table
        pool(block_table, plan.slots, bags.bounds, factors_of(bags, spec.precision), as_real(out))
    elif early:
        out = early.rows.reshape(*shape, spec.dim)
    elif arrived.half:
        from pserver_kernels.cpu.halves import gather_widened

        out = np.empty((*shape, spec.dim), spec.dtype)
        brain = arrived.half == pb.BFLOAT16
        gather_widened(arrived.block_table, brain, plan.slots, as_real(out.reshape(-1, spec.dim)))
    else:
        out = np.empty((*shape, spec.dim), spec.dtype)
        gather(arrived.block_table, 0, plan.slots, out.reshape(-1, spec.dim).view(np.uint8))
    return finish(out) if finish else out
