"""A pull: each shard is asked for its distinct ids, and the rows are spread out again in the caller's order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_kernels.arrays import Array, HostArray, as_ids, as_real, is_cupy
from pserver_kernels.bags import Bags
from pserver_kernels.cpu.blocks import gather, layout_of
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.sums import pool
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import TableConflict
from pserver_proto.payload import EMPTY, Payload, PayloadPlan, ids_of, is_half, values_of

from .protocol.shards import Answers, Message, Messages, Op, Shards
from .routing import Plan, Router


class _Lookup(NamedTuple):
    router: Router
    plan: Plan
    shape: tuple[int, ...]
    bags: Bags | None = None
    finish: Callable[[HostArray], Array] | None = None


def _lookup(router: Router, wanted: Any) -> _Lookup:
    if isinstance(wanted, Bags):
        return _Lookup(router, router.plan(wanted.ids), (len(wanted),), wanted)
    ids, finish = as_ids(wanted, f"{router.spec}: ids"), None
    if is_cupy(ids):
        from . import gpu

        router.check(ids)
        ids, finish = gpu.pull_ids(ids)
    return _Lookup(router, router.plan(ids), ids.shape, None, finish)


def pull(
    shards: Shards, wanted: Sequence[tuple[Router, Any]], allocate: Callable[[int, int], Payload]
) -> Op[list[Array]]:
    lookups = [_lookup(router, ids) for router, ids in wanted]
    messages: Messages = {}
    for shard in range(shards.count):
        if any(len(lookup.plan.ids[shard]) for lookup in lookups):
            messages[shard] = _request(lookups, shard, allocate)
    answers = yield from shards.read(messages)
    return [_result(lookup, position, answers) for position, lookup in enumerate(lookups)]


def _request(lookups: Sequence[_Lookup], shard: int, allocate: Callable[[int, int], Payload]) -> Message:
    request, layout = pb.Request(), PayloadPlan()
    listed = request.pull.rows
    for router, plan, *_ in lookups:
        ids = plan.ids[shard]
        listed.add(
            table=router.spec.name, count=len(ids), ids_at=layout.place(ids.nbytes), number=router.wire_number
        )
    payload = layout.allocate(lambda size: allocate(shard, size))
    for rows, lookup in zip(listed, lookups, strict=True):
        ids_of(rows, payload)[:] = lookup.plan.ids[shard]
    return Message(request, payload)


def _result(lookup: _Lookup, position: int, answers: Answers) -> Array:
    spec, plan = lookup.router.spec, lookup.plan
    blocks = [EMPTY] * len(plan.ids)
    for shard, (reply, payload) in answers.items():
        rows = reply.rows[position]
        expected = len(plan.ids[shard]), spec.dim, spec.dtype.kind == "c"
        if (rows.count, rows.dim, rows.complex) != expected or (
            rows.number != lookup.router.wire_number and not is_half(rows.number)
        ):
            raise TableConflict(f"{spec} has been made again with another spec; attach to it again")
        blocks[shard] = values_of(rows, payload, spec.precision)
    out = np.empty((*lookup.shape, spec.dim), spec.dtype)
    matrix, layout = out.reshape(-1, spec.dim), layout_of(blocks, SHARD_SHIFT, spec.dim * spec.dtype.itemsize)
    if lookup.bags is None:
        gather(layout, 0, plan.slots, matrix.view(np.uint8))
    else:
        pool(layout, plan.slots, lookup.bags.bounds, lookup.bags.factors(spec.precision), as_real(matrix))
    return lookup.finish(out) if lookup.finish else out
