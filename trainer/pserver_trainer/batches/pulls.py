"""A pull: each shard is asked for its distinct ids, and the rows are spread out again in the caller's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_kernels.arrays import Array, HostArray, address_of, as_ids, as_real, is_cupy
from pserver_kernels.bags import Bags, factors_of
from pserver_kernels.cpu.blocks import gather
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.plans import Plan
from pserver_kernels.cpu.sums import pool
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.wire.payload import Payload, is_half, put_ids, values_of

from ..protocol.shards import Lend, Message, Messages, Op, Shards
from .routing import Router


class _Lookup(NamedTuple):
    """One table's share of a pull: where its ids go, and the shape that the caller wants back."""

    router: Router
    plan: Plan
    shape: tuple[int, ...]
    bags: Bags | None = None
    finish: Callable[[HostArray], Array] | None = None


def _lookup(router: Router, wanted: Any) -> _Lookup:
    if isinstance(wanted, Bags):
        return _Lookup(router, router.plan(wanted.ids), (len(wanted),), wanted)
    if is_cupy(wanted):
        from . import gpu

        with gpu.device_of(wanted):
            ids = as_ids(wanted, router.subject)
            router.check(ids)
            ids, finish = gpu.pull_ids(ids)
    else:
        ids, finish = as_ids(wanted, router.subject), None
    return _Lookup(router, router.plan(ids), ids.shape, None, finish)


def pull(shards: Shards, wanted: Sequence[tuple[Router, Any]], lend: Lend) -> Op[list[Array]]:
    lookups = [_lookup(router, ids) for router, ids in wanted]
    messages: Messages = {}
    for shard in range(shards.count):
        if any(len(lookup.plan.ids[shard]) for lookup in lookups):
            messages[shard] = _request(lookups, shard, lend)
    answers = yield from shards.read(messages)
    replies = {
        shard: (reply.rows, payload, address_of(payload)) for shard, (reply, payload) in answers.items()
    }
    return [_result(lookup, position, replies) for position, lookup in enumerate(lookups)]


def _request(lookups: Sequence[_Lookup], shard: int, lend: Lend) -> Message:
    request, size = pb.Request(), 0
    ids = [lookup.plan.ids[shard] for lookup in lookups]
    add = request.pull.rows.add
    for lookup, each in zip(lookups, ids, strict=True):
        router = lookup.router
        add(
            table=router.spec.name,
            count=len(each),
            ids_at=size,
            number=router.wire_number,
            layout=router.spec_hash,
        )
        size += each.nbytes
    payload = lend(shard, size)
    put_ids(payload, ids)
    return Message(request, payload)


def _result(
    lookup: _Lookup, position: int, replies: Mapping[int, tuple[Sequence[pb.Rows], Payload, int]]
) -> Array:
    router, plan, shape, bags, finish = lookup
    spec, widened = router.spec, []
    row_bytes, is_complex = spec.dim * spec.dtype.itemsize, spec.dtype.kind == "c"
    addresses = [0] * len(plan.ids)
    for shard, (listed, payload, start) in replies.items():
        rows, count = listed[position], len(plan.ids[shard])
        if (rows.count, rows.dim, rows.complex, rows.number) != (
            count,
            spec.dim,
            is_complex,
            router.wire_number,
        ):
            raise PServerError(f"{spec}: shard {shard} has answered with other rows than were asked for")
        if is_half(router.wire_number) or rows.values_at + count * row_bytes > len(payload):
            widened.append(values_of(rows, payload, spec.precision))  # This raises if the rows are not there.
            addresses[shard] = address_of(widened[-1])
        else:
            addresses[shard] = start + rows.values_at
    out = np.empty((*shape, spec.dim), spec.dtype)
    block_table = np.array([SHARD_SHIFT, row_bytes, *addresses], np.int64)
    if bags is None:
        gather(block_table, 0, plan.slots, out.reshape(-1, spec.dim).view(np.uint8))
    else:
        pool(block_table, plan.slots, bags.bounds, factors_of(bags, spec.precision), as_real(out))
    return finish(out) if finish else out
