"""Serves the lookups of a forward pass with one pull, and keeps their gradients for the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pserver_kernels.arrays import HostArray, check_range
from pserver_kernels.bags import Bags

from ..connection import Connection, connection_of
from ..table import Table
from .gradients import Piece, gather, stack
from .selections import Selection, ids_of, join, same, split, to_host


@dataclass(slots=True, eq=False)
class Lookup:
    """What one module asks of its table in a forward pass."""

    table: Table
    selection: Selection
    """Plain ids may be the caller's memory, until a Batch takes the lookup."""
    device: torch.device
    pieces: list[Piece] | None
    """Where its gradient goes; None if the module is frozen."""
    padding_idx: int | None = None
    """An id that gets no gradient."""
    zero_padding: bool = False
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None
    feature: str | None = None


class _Group:
    """The lookups of one table, joined so that a row that they share travels once."""

    def __init__(self, lookups: list[Lookup]) -> None:
        self.table, self.lookups = lookups[0].table, lookups
        self.selection = join([lookup.selection for lookup in lookups], self.table.dtype)
        # The caller may refill its tensors before the step, so each lookup now reads the joined copy.
        ids, start = ids_of(self.selection).reshape(-1), 0
        for lookup in lookups:
            end = start + ids_of(lookup.selection).size
            if not isinstance(lookup.selection, Bags):
                lookup.selection = ids[start:end].reshape(lookup.selection.shape)
            start = end

    def record(self, gradients: dict[Lookup, torch.Tensor | None]) -> None:
        holders = []
        pieces = []
        whole = True
        for lookup in self.lookups:
            if (gradient := gradients[lookup]) is None or lookup.pieces is None:
                whole = False
                continue
            holders.append(lookup.pieces)
            pieces.append(Piece(lookup.selection, to_host(gradient)).without(lookup.padding_idx))
            whole &= pieces[-1].selection is lookup.selection
        # The copy is needed: a gradient may be the caller's buffer, or share memory with a parameter's `grad`.
        if pieces:
            holders[0].append(
                Piece(self.selection, stack(pieces, self.table)) if whole else gather(pieces, self.table)
            )


class Batch:
    """The lookups of one call."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        by_name: dict[str, list[Lookup]] = {}
        for lookup in lookups:
            by_name.setdefault(lookup.table.name, []).append(lookup)
        self.lookups = lookups
        self.groups = [_Group(group) for group in by_name.values()]

    @property
    def connection(self) -> Connection:
        return connection_of(self.lookups[0].table)

    def reads_as(self, other: "Batch") -> bool:
        return len(self.lookups) == len(other.lookups) and all(
            a.table is b.table and same(a.selection, b.selection)
            for a, b in zip(self.lookups, other.lookups, strict=True)
        )

    def fetch(self) -> list[HostArray]:
        """The rows of each lookup, of which there must be some."""
        try:
            pulled = self.connection.pull({group.table: group.selection for group in self.groups})
        except ValueError as error:
            raise _by_feature(self.lookups) or error from None
        rows: dict[Lookup, HostArray] = {}
        for group, joined in zip(self.groups, pulled, strict=True):
            shares = split(joined, [lookup.selection for lookup in group.lookups])
            rows.update(zip(group.lookups, shares, strict=True))
        return [rows[lookup] for lookup in self.lookups]

    def outputs(self, rows: Sequence[HostArray]) -> list[torch.Tensor]:
        lookups = self.lookups
        for lookup, array in zip(lookups, rows, strict=True):
            if lookup.zero_padding and lookup.padding_idx is not None:
                array[lookup.selection == lookup.padding_idx] = 0
        if torch.is_grad_enabled() and any(lookup.pieces is not None for lookup in lookups):
            # Autograd calls `backward` only for a function with an input that needs a gradient.
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            tensors = _Recorded.apply(anchor, self, rows)  # type: ignore[no-untyped-call]
        else:
            tensors = _tensors(lookups, rows)
        return [each.finish(t) if each.finish else t for each, t in zip(lookups, tensors, strict=True)]


def _by_feature(lookups: Sequence[Lookup]) -> ValueError | None:
    """The error of an id out of range, with its place in its own feature rather than among the joined ids."""
    for lookup in lookups:
        if lookup.feature is not None and lookup.table.height is not None:
            subject = f"feature {lookup.feature!r} of table {lookup.table.name!r}: ids"
            try:
                check_range(ids_of(lookup.selection), lookup.table.height, subject)
            except ValueError as error:
                return error
    return None


def _tensors(lookups: Sequence[Lookup], rows: Sequence[HostArray]) -> tuple[torch.Tensor, ...]:
    # To autograd these are not views of one another, so each may be changed in place.
    return tuple(torch.from_numpy(array).to(each.device) for each, array in zip(lookups, rows, strict=True))


class _Recorded(torch.autograd.Function):
    """The node in torch's graph that stands for a pull. Its backward pass hands the gradients to the modules."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, batch: Batch, rows: Sequence[HostArray]
    ) -> tuple[torch.Tensor, ...]:
        tensors = _tensors(batch.lookups, rows)
        ctx.batch = batch
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for each, t in zip(batch.lookups, tensors, strict=True) if each.pieces is None)
        )
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        by_lookup = dict(zip(ctx.batch.lookups, gradients, strict=True))
        for group in ctx.batch.groups:
            group.record(by_lookup)
        return None, None, None
