"""Checks a step's gradients, merges their repeats and splits them by shard, straight into the payloads."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_kernels import SelectedRows, check_finite
from pserver_kernels.arrays import (
    Array,
    HostArray,
    Indices,
    address_of,
    as_ids,
    as_real,
    as_values,
    complex_dtype,
    is_cupy,
)
from pserver_kernels.bags import Bags, factors_of
from pserver_kernels.cpu.blocks import block_table_of, scatter
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.plans import Plan
from pserver_kernels.cpu.sums import accumulate, has_row_below, peak, peak_at, sum_squares, unpool
from pserver_kernels.devices import backend_of
from pserver_kernels.errors import BadType, BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.footprint import most_growth
from pserver_proto.tables.gradients import check_gradient, last_of_each
from pserver_proto.tables.spec import TableSpec
from pserver_proto.tables.stored_values import check_storable
from pserver_proto.wire.payload import (
    PayloadPlan,
    components_of,
    is_half,
    number_of,
    put_halves,
    put_ids,
    storage_of,
)

from ..protocol.session import ShardedWrite, fingerprint_of
from ..protocol.shards import Lend
from .routing import Router

_FLOAT16_FLOOR = 2.0**-17
"""Below this, float16 has fewer significant bits than bfloat16, and soon none."""


class Merged(NamedTuple):
    """A gradient that has been merged and routed: a matrix of the table's dtype, in the order of `plan.grouped`."""

    plan: Plan
    values: HostArray
    bound: float = math.inf
    """No magnitude in it is larger. A finite one spares the push a search for such values."""


class _Source(NamedTuple):
    """One table's rows as the caller gave them: a matrix in the table's precision, real or complex."""

    spec: TableSpec
    spec_hash: int
    plan: Plan
    values: HostArray
    number: "pb.Number"
    lr: float | None = None
    bags: Bags | None = None
    merged: Merged | None = None


def _matrix(spec: TableSpec, given: Any, shape: tuple[int, ...], subject: str) -> Array:
    count = math.prod(shape)
    if type(given) is np.ndarray and (given.shape, given.dtype) == ((count, spec.dim), spec.dtype):
        return np.ascontiguousarray(given)
    values = as_values(given, f"{spec}: the {subject}")
    if values.shape not in ((*shape, spec.dim), (count, spec.dim)) and (count or values.shape != (0,)):
        raise BadValue(f"{spec}: the {subject} have shape {values.shape}, expected {(*shape, spec.dim)}")
    dtype = complex_dtype(spec.precision) if values.dtype.kind == "c" else spec.precision
    if values.dtype != dtype or not values.flags.c_contiguous:
        with np.errstate(over="ignore"):
            values = values.astype(dtype, order="C")
    return values.reshape(count, spec.dim)


def _shape_of(value: Any) -> tuple[int | str, ...]:
    try:
        return tuple(np.shape(value))
    except (ValueError, TypeError):
        return ("unknown",)


def _gradient(router: Router, gradient: Any, lr: float) -> _Source:
    spec = router.spec
    if isinstance(gradient, Merged):
        plan, number = gradient.plan, router.wire_number
        if router.fits(plan):
            return _Source(spec, router.spec_hash, plan, gradient.values, number, lr, None, gradient)
        gradient = plan.grouped, gradient.values
    if isinstance(gradient, SelectedRows):
        if gradient.height not in (None, spec.height) and spec.height is not None:
            raise BadValue(f"{spec}: the gradient's height is {gradient.height}, expected {spec.height}")
        ids, given = gradient.rows, gradient.values
    elif isinstance(gradient, tuple) and len(gradient) == 2:
        ids, given = gradient
    elif _shape_of(gradient) == (spec.height, spec.dim):
        ids, given = np.arange(spec.height or 0), gradient
    else:
        dense = "" if spec.height is None else f", or an array of shape {(spec.height, spec.dim)}"
        raise BadValue(
            f"{spec}: the gradient is a {type(gradient).__name__} of shape {_shape_of(gradient)}, "
            f"expected SelectedRows or an (ids, values) tuple{dense}"
        )
    if isinstance(ids, Bags):
        values = _to_host(_matrix(spec, given, (len(ids),), "gradient's values"))
        return _Source(spec, router.spec_hash, router.plan(ids.ids), values, router.wire_number, lr, ids)
    if is_cupy(given):
        from . import gpu

        with gpu.device_of(given):
            ids = as_ids(ids, router.subject)
            values = _matrix(spec, given, ids.shape, "gradient's values")
            router.check(ids)
            ids, values = gpu.merged_gradient(ids.reshape(-1), values)
    else:
        ids = as_ids(ids, router.subject)
        values = _matrix(spec, given, ids.shape, "gradient's values")
    return _Source(spec, router.spec_hash, router.plan(_to_host(ids)), values, router.wire_number, lr)


def hand_over(gradients: Iterable[Any]) -> list[Callable[[], None]]:
    """What another thread must call before it reads these gradients, if any are on a GPU."""
    arrays: list[Any] = []
    for gradient in gradients:
        pair = (gradient.rows, gradient.values) if isinstance(gradient, SelectedRows) else gradient
        arrays += pair if isinstance(pair, tuple) else [gradient]
    if not any(map(is_cupy, arrays)):
        return []
    from . import gpu

    return [gpu.hand_over(array) for array in arrays if is_cupy(array)]


def _to_host(array: Array) -> HostArray:
    return backend_of(array).to_host(array) if is_cupy(array) else array


class _Target(NamedTuple):
    """Where one table's values go, in every shard's payload."""

    source: _Source
    position: int
    block_table: Indices


def _lay_out(sources: Sequence[_Source], shards: int, lend: Lend) -> tuple[ShardedWrite, list[_Target]]:
    """Payloads that hold the ids, and have room for the values."""
    row_bytes = [as_real(s.values).shape[1] * storage_of(s.number).itemsize for s in sources]
    block_tables = [[SHARD_SHIFT, size] for size in row_bytes]
    all_rows = []
    payloads = []
    need = most = 0
    for shard in range(shards):
        room, listed = PayloadPlan(), []
        growth = ids_at = 0
        ids = [source.plan.ids[shard] for source in sources]
        room.place(sum([each.nbytes for each in ids]))
        for source, each, size in zip(sources, ids, row_bytes, strict=True):
            spec, count = source.spec, len(each)
            listed.append(
                pb.Rows(
                    table=spec.name,
                    count=count,
                    ids_at=ids_at,
                    values_at=room.place(count * size),
                    number=source.number,
                    complex=source.values.dtype.kind == "c",
                    dim=spec.dim,
                    lr=source.lr,
                    layout=source.spec_hash,
                )
            )
            ids_at += 8 * count
            growth += most_growth(spec, count)
        payload = room.allocate(functools.partial(lend, shard))
        put_ids(payload, ids)
        start = address_of(payload)
        for block_table, rows in zip(block_tables, listed, strict=True):
            block_table.append(start + rows.values_at)
        all_rows.append(listed)
        payloads.append(payload)
        need = max(need, growth, room.size + 4096)
        most = max(most, growth)
    arrays = np.array(block_tables, np.int64)
    count = sum([len(source.plan.grouped) for source in sources])
    specs = [source.spec for source in sources]
    write = ShardedWrite(all_rows, payloads, need, growth=most, row_count=count, specs=specs)
    return write, [_Target(source, k, arrays[k]) for k, source in enumerate(sources)]


def _views(write: ShardedWrite, position: int) -> list[HostArray]:
    return [
        components_of(rows[position], data) for rows, data in zip(write.rows, write.payloads, strict=True)
    ]


def _merge(source: _Source, block_table: Indices) -> None:
    plan = source.plan
    bags = source.bags
    values = as_real(source.values)
    if source.merged:
        start, (_, row_bytes, *addresses) = address_of(values), block_table.tolist()
        for address, ids in zip(addresses, plan.ids, strict=True):
            ctypes.memmove(address, start, len(ids) * row_bytes)
            start += len(ids) * row_bytes
    elif bags is None:
        accumulate(block_table, plan.slots, plan.first, values)
    else:
        unpool(
            block_table, plan.slots, plan.first, bags.bounds, factors_of(bags, source.spec.precision), values
        )


def cut_gradients(
    gradients: Sequence[tuple[Router, Any, float]],
    clip_norm: float | None,
    shards: int,
    lend: Lend,
) -> ShardedWrite:
    sources = [_gradient(*item) for item in gradients]
    if clip_norm is not None or any(is_half(source.number) for source in sources):
        return _merge_then_adjust(sources, clip_norm, shards, lend)
    write, targets = _lay_out(sources, shards, lend)
    for source, position, block_table in targets:
        _merge(source, block_table)
        if source.merged and source.merged.bound < source.spec.gradient_limit:
            continue
        size = source.spec.precision.itemsize
        _, row_bytes, *addresses = block_table.tolist()
        for shard, ids in enumerate(source.plan.ids):
            if not peak_at(addresses[shard], len(ids) * row_bytes // size, size) < source.spec.gradient_limit:
                _check(source, ids, _views(write, position)[shard])
    return write


def _merge_then_adjust(
    sources: Sequence[_Source], clip_norm: float | None, shards: int, lend: Lend
) -> ShardedWrite:
    """For gradients that are clipped, or rounded to halves, between the merge and the check."""
    merged, squares = [], 0.0
    for source in sources:
        precision, width = source.spec.precision, as_real(source.values).shape[1]
        blocks = [np.empty((len(ids), width), precision) for ids in source.plan.ids]
        block_table = block_table_of(blocks, SHARD_SHIFT, width * precision.itemsize)
        _merge(source, block_table)
        if clip_norm is not None:
            # Of a complex gradient for a real table, only the real part counts.
            step = 2 if width > source.spec.row_format.width else 1
            squares += sum_squares(block_table, source.plan.distinct_slots, width, step, precision.type(0))
        merged.append(blocks)
    # A norm that is not finite leaves the gradient as it is, for the check to name the cause.
    if clip_norm is not None and clip_norm < math.sqrt(squares) < math.inf:
        for block in itertools.chain(*merged):
            block *= clip_norm / math.sqrt(squares)
    write, targets = _lay_out(list(map(_widened_if_faint, sources, merged)), shards, lend)
    for (source, position, _), blocks in zip(targets, merged, strict=True):
        for ids, block, out in zip(source.plan.ids, blocks, _views(write, position), strict=True):
            if is_half(source.number):
                _round_to_half(source, ids, block, out)
                continue
            if not peak(block) < source.spec.gradient_limit:
                _check(source, ids, block)
            out[...] = block
    return write


def _widened_if_faint(source: _Source, blocks: Sequence[HostArray]) -> _Source:
    """An optimizer that divides by the gradient's size takes a whole step on a row that float16 would lose."""
    if source.number == pb.FLOAT16 and any(has_row_below(block, _FLOAT16_FLOOR) for block in blocks):
        return source._replace(number=number_of(source.spec.precision))
    return source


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


def cut_assign(router: Router, ids: Any, given: Any, shards: int, lend: Lend) -> ShardedWrite:
    spec = router.spec
    ids = _to_host(as_ids(ids, router.subject))
    values = _to_host(_matrix(spec, given, ids.shape, "values"))
    if values.dtype.kind == "c" and spec.dtype.kind != "c":
        raise BadType(f"{spec}: complex values cannot be assigned to a {spec.dtype} table")
    router.check(ids)
    check_finite(values, str(spec))
    check_storable(spec, ids.reshape(-1), as_real(values))
    flat, values = last_of_each(ids.reshape(-1), values)
    source = _Source(spec, router.spec_hash, router.plan(flat), values, number_of(spec.precision))
    write, (target,) = _lay_out([source], shards, lend)
    scatter(target.block_table, 0, source.plan.slots, values.view(np.uint8))
    return write._replace(fingerprint=assign_fingerprint(spec.name, flat))


def assign_fingerprint(table: str, distinct_ids: HostArray) -> int:
    return fingerprint_of(table.encode(), distinct_ids.view(np.uint8).data)
