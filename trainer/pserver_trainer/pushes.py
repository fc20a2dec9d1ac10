"""Checks a step's gradients, merges their repeats and splits them by shard, straight into the payloads."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_kernels import SelectedRows, check_finite
from pserver_kernels.arrays import Array, HostArray, Indices, as_ids, as_real, complex_dtype, is_cupy
from pserver_kernels.backend import backend_of
from pserver_kernels.bags import Bags
from pserver_kernels.cpu.blocks import layout_of, scatter
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.sums import accumulate, peak, sum_squares, unpool
from pserver_kernels.dense import as_values
from pserver_proto import shard_pb2 as pb
from pserver_proto.gradients import check_gradient, last_of_each
from pserver_proto.payload import (
    Payload,
    PayloadPlan,
    components_of,
    ids_of,
    is_half,
    number_of,
    put_halves,
    storage_of,
)
from pserver_proto.table_spec import TableSpec

from .protocol.session import Parts, mark_of
from .routing import Plan, Router

_INDEX_BYTES = 64


class _Source(NamedTuple):
    """One table's rows as the caller gave them: a matrix in the table's precision, real or complex."""

    spec: TableSpec
    plan: Plan
    values: HostArray
    number: "pb.Number"
    lr: float | None = None
    bags: Bags | None = None


def _matrix(spec: TableSpec, given: Any, shape: tuple[int, ...], subject: str) -> Array:
    values = as_values(given, f"{spec}: the {subject}")
    count = math.prod(shape)
    if values.shape not in ((*shape, spec.dim), (count, spec.dim)) and (count or values.shape != (0,)):
        raise ValueError(f"{spec}: the {subject} have shape {values.shape}, expected {(*shape, spec.dim)}")
    dtype = complex_dtype(spec.precision) if values.dtype.kind == "c" else spec.precision
    if values.dtype != dtype or not values.flags.c_contiguous:
        with np.errstate(over="ignore"):
            values = values.astype(dtype, order="C")
    return values.reshape(count, spec.dim)


def _gradient(router: Router, gradient: Any, lr: float) -> _Source:
    spec = router.spec
    if isinstance(gradient, SelectedRows):
        if gradient.height not in (None, spec.height) and spec.height is not None:
            raise ValueError(f"{spec}: the gradient's height is {gradient.height}, expected {spec.height}")
        ids, given = gradient.rows, gradient.values
    elif isinstance(gradient, tuple) and len(gradient) == 2:
        ids, given = gradient
    elif np.shape(gradient) == (spec.height, spec.dim):
        ids, given = np.arange(spec.height or 0), gradient
    else:
        dense = "" if spec.height is None else f", or an array of shape {(spec.height, spec.dim)}"
        raise ValueError(
            f"{spec}: the gradient is a {type(gradient).__name__} of shape {np.shape(gradient)}, "
            f"expected SelectedRows or an (ids, values) tuple{dense}"
        )
    if isinstance(ids, Bags):
        values = _to_host(_matrix(spec, given, (len(ids),), "gradient's values"))
        return _Source(spec, router.plan(ids.ids), values, router.wire_number, lr, ids)
    ids = as_ids(ids, f"{spec}: ids")
    values = _matrix(spec, given, ids.shape, "gradient's values")
    if is_cupy(values):
        from . import gpu

        router.check(ids)
        ids, values = gpu.merged_gradient(ids.reshape(-1), values)
    return _Source(spec, router.plan(_to_host(ids)), values, router.wire_number, lr)


def _to_host(array: Array) -> HostArray:
    return backend_of(array).to_host(array)


def _lay_out(sources: Sequence[_Source], shards: int, allocate: Callable[[int, int], Payload]) -> Parts:
    """Payloads that hold the ids, and have room for the values."""
    all_rows, payloads, need = [], [], 0
    for shard in range(shards):
        layout, listed, growth = PayloadPlan(), [], 0
        for spec, plan, values, number, lr, _ in sources:
            count, is_complex = len(plan.ids[shard]), values.dtype.kind == "c"
            rows = pb.Rows(
                table=spec.name, count=count, number=number, complex=is_complex, dim=spec.dim, lr=lr
            )
            rows.ids_at = layout.place(8 * count)
            rows.values_at = layout.place(count * (spec.dim << is_complex) * storage_of(number).itemsize)
            listed.append(rows)
            growth += 0 if spec.is_dense else count * (spec.row_format.row_bytes + _INDEX_BYTES)
        payload = layout.allocate(lambda size: allocate(shard, size))  # noqa: B023
        for rows, source in zip(listed, sources, strict=True):
            ids_of(rows, payload)[:] = source.plan.ids[shard]
        all_rows.append(listed)
        payloads.append(payload)
        need = max(need, growth, layout.size + 4096)
    return Parts(all_rows, payloads, need)


def _targets(parts: Parts, position: int) -> list[HostArray]:
    return [
        components_of(rows[position], data) for rows, data in zip(parts.rows, parts.payloads, strict=True)
    ]


class _Merged(NamedTuple):
    blocks: list[HostArray]
    layout: Indices


def _merge(source: _Source, targets: list[HostArray]) -> _Merged:
    spec, plan, values = source.spec, source.plan, as_real(source.values)
    blocks = (
        [np.empty(target.shape, spec.precision) for target in targets] if is_half(source.number) else targets
    )
    layout = layout_of(blocks, SHARD_SHIFT, values.shape[1] * values.itemsize)
    if source.bags is None:
        accumulate(layout, plan.slots, plan.first, values)
    else:
        unpool(
            layout, plan.slots, plan.first, source.bags.bounds, source.bags.factors(spec.precision), values
        )
    return _Merged(blocks, layout)


def _clip(sources: Sequence[_Source], merged: Sequence[_Merged], limit: float) -> None:
    squares = 0.0
    for source, (blocks, layout) in zip(sources, merged, strict=True):
        # Of a complex gradient for a real table, only the real part counts.
        width, precision = blocks[0].shape[1], source.spec.precision
        step = 2 if width > source.spec.row_format.width else 1
        squares += sum_squares(layout, source.plan.distinct_slots, width, step, precision.type(0))
    # A norm that is not finite leaves the gradient as it is, for the check that follows to name the cause.
    if limit < math.sqrt(squares) < math.inf:
        for blocks, _ in merged:
            for block in blocks:
                block *= limit / math.sqrt(squares)


def cut_gradients(
    gradients: Sequence[tuple[Router, Any, float]],
    clip_norm: float | None,
    shards: int,
    allocate: Callable[[int, int], Payload],
) -> Parts:
    sources = [_gradient(*item) for item in gradients]
    parts = _lay_out(sources, shards, allocate)
    targets = [_targets(parts, position) for position in range(len(sources))]
    merged = [_merge(source, target) for source, target in zip(sources, targets, strict=True)]
    if clip_norm is not None:
        _clip(sources, merged, clip_norm)
    for source, (blocks, _), outs in zip(sources, merged, targets, strict=True):
        spec = source.spec
        for ids, block, out in zip(source.plan.ids, blocks, outs, strict=True):
            if block is not out:
                _round_to_half(source, ids, block, out)
            elif not peak(block) < spec.gradient_limit:
                _check(source, ids, block)
    return parts


def _check(source: _Source, ids: Indices, block: HostArray) -> None:
    check_gradient(
        source.spec, ids, block if source.spec.dtype.kind == "c" else block.view(source.values.dtype)
    )


def _round_to_half(source: _Source, ids: Indices, block: HostArray, out: HostArray) -> None:
    from pserver_kernels.cpu.halves import widen

    # Rounding may carry a value that is just below the limit up to it, and then it is the rounded one that counts.
    doubtful = not 2 * peak(block) < source.spec.gradient_limit
    if doubtful:
        _check(source, ids, block)
    put_halves(block, source.number, out, source.spec)
    if doubtful:
        _check(source, ids, widen(out, brain=source.number == pb.BFLOAT16).astype(block.dtype))


def cut_assign(
    router: Router, ids: Any, given: Any, shards: int, allocate: Callable[[int, int], Payload]
) -> Parts:
    spec = router.spec
    ids = _to_host(as_ids(ids, f"{spec}: ids"))
    values = _to_host(_matrix(spec, given, ids.shape, "values"))
    if values.dtype.kind == "c" and spec.dtype.kind != "c":
        raise TypeError(f"{spec}: complex values cannot be assigned to a {spec.dtype} table")
    router.check(ids)
    check_finite(values, str(spec))
    flat, values = last_of_each(ids.reshape(-1), values)
    source = _Source(spec, router.plan(flat), values, number_of(spec.precision))
    parts = _lay_out([source], shards, allocate)
    layout = layout_of(_targets(parts, 0), SHARD_SHIFT, spec.dim * values.itemsize)
    scatter(layout, 0, source.plan.slots, values.view(np.uint8))
    return parts._replace(mark=mark_of(spec.name.encode(), flat.view(np.uint8).data))
