"""A table's gradient between `backward` and `step`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, address_of, aligned_bytes, as_real
from pserver_kernels.bags import Bags, factors_of
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.cpu.plans import Plan
from pserver_kernels.cpu.sums import accumulate, unpool

from ..batches.pushes import Merged
from ..connection import router_of
from ..table import Table
from .selections import Selection, ids_of, join


class Piece(NamedTuple):
    """Part of a table's gradient."""

    selection: Selection
    values: HostArray
    """One row for each that the selection gives. The last axis is the table's."""
    plan: Plan | None = None
    """If there is one, the piece is merged: its ids are those of `plan.grouped`."""

    def without(self, padding_idx: int) -> "Piece":
        if isinstance(self.selection, Bags):
            return self
        keep = self.selection != padding_idx
        return self if keep.all() else Piece(self.selection[keep], self.values[keep])

    def for_push(self, bound: float) -> tuple[object, ...]:
        return (self.selection, self.values) if self.plan is None else Merged(self.plan, self.values, bound)


def concatenate(pieces: Sequence[Piece], table: Table) -> Piece:
    """The pieces in new memory, each copied once whatever its strides."""
    flat = np.empty(sum([piece.values.size for piece in pieces]), table.dtype)
    start = 0
    for _, values, _ in pieces:
        flat[start : start + values.size].reshape(values.shape)[...] = values
        start += values.size
    return Piece(join([piece.selection for piece in pieces], table.dtype), flat.reshape(-1, table.dim))


def merge(pieces: Sequence[Piece], table: Table, plan: Plan | None = None) -> Piece:
    """The pieces summed in order, into new memory. `plan` is that of all their ids, if the caller has it."""
    router = router_of(table)
    if plan is None:
        ids: list[Indices] = [ids_of(piece.selection) for piece in pieces]
        plan = router.plan(np.concatenate([np.empty(0, np.int64), *ids], axis=None))
    row_bytes = table.dim * table.dtype.itemsize
    sums = aligned_bytes(len(plan.grouped) * row_bytes)
    addresses = [address_of(sums)]
    for section in plan.ids[:-1]:
        addresses.append(addresses[-1] + len(section) * row_bytes)
    block_table = np.array([SHARD_SHIFT, row_bytes, *addresses], np.int64)
    start, dtype, precision, width = 0, table.dtype, router.spec.precision, router.spec.row_format.width
    for selection, values, _ in pieces:
        end = start + ids_of(selection).size
        places = block_table, plan.slots[start:end], plan.first[start:end]
        matrix = np.ascontiguousarray(values, dtype)
        if matrix.ndim != 2 or dtype is not precision:
            matrix = matrix.view(precision).reshape(-1, width)
        if isinstance(selection, Bags):
            unpool(*places, selection.bounds, factors_of(selection, precision), matrix)
        else:
            accumulate(*places, matrix)
        start = end
    return Piece(plan.grouped, sums.view(table.dtype).reshape(-1, table.dim), plan)


def merge_in_place(pieces: list[Piece], table: Table) -> Piece:
    """The merged piece replaces the others in the list, so changing its values changes the step."""
    if len(pieces) == 1 and pieces[0].plan is not None:
        return pieces[0]
    merged = merge(pieces, table)
    pieces[:] = [merged] if pieces else []
    return merged


def multiply(piece: Piece, factor: float) -> None:
    if factor != 1:
        with np.errstate(over="ignore", invalid="ignore"):  # The push names a number that is not finite.
            as_real(piece.values)[...] *= factor
