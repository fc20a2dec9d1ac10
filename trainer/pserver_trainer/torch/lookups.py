"""Serves the lookups of a forward pass with one pull, and keeps their gradients for the step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pserver_kernels.arrays import HostArray, check_range

from ..table import Table
from .gradients import Piece, gather
from .selections import Selection, ids_of, join, split, to_host


class Lookup(NamedTuple):
    table: Table
    selection: Selection
    device: torch.device
    pieces: list[Piece] | None
    """Where its gradient goes; None if the module is frozen."""
    padding_idx: int | None = None
    """An id that gets no gradient."""
    zero_padding: bool = False
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None
    feature: str | None = None


def fetch(lookups: Sequence[Lookup]) -> list[HostArray]:
    """The rows of each lookup. Those of one table are joined, so a row that they share travels once."""
    if not lookups:
        return []
    by_name: dict[str, list[int]] = {}
    for position, lookup in enumerate(lookups):
        by_name.setdefault(lookup.table.name, []).append(position)
    groups = {lookups[positions[0]].table: positions for positions in by_name.values()}
    wanted = {table: [lookups[i].selection for i in positions] for table, positions in groups.items()}
    try:
        pulled = lookups[0].table._client.pull({t: join(each, t.dtype) for t, each in wanted.items()})
    except ValueError as error:
        raise _by_feature(lookups) or error from None
    rows: dict[int, HostArray] = {}
    for table, positions in groups.items():
        rows.update(zip(positions, split(pulled[table], wanted[table]), strict=True))
    return [rows[position] for position in range(len(lookups))]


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


def outputs(lookups: Sequence[Lookup], rows: Sequence[HostArray]) -> list[torch.Tensor]:
    for lookup, array in zip(lookups, rows, strict=True):
        if lookup.zero_padding and lookup.padding_idx is not None:
            array[lookup.selection == lookup.padding_idx] = 0
    if torch.is_grad_enabled() and any(lookup.pieces is not None for lookup in lookups):
        # Autograd calls `backward` only for a function with an input that needs a gradient.
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        tensors = _Recorded.apply(anchor, lookups, rows)  # type: ignore[no-untyped-call]
    else:
        tensors = _tensors(lookups, rows)
    return [each.finish(t) if each.finish else t for each, t in zip(lookups, tensors, strict=True)]


def _tensors(lookups: Sequence[Lookup], rows: Sequence[HostArray]) -> tuple[torch.Tensor, ...]:
    # To autograd these are not views of one another, so each may be changed in place.
    return tuple(torch.from_numpy(array).to(each.device) for each, array in zip(lookups, rows, strict=True))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, lookups: Sequence[Lookup], rows: Sequence[HostArray]
    ) -> tuple[torch.Tensor, ...]:
        tensors = _tensors(lookups, rows)
        ctx.lookups = lookups
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for each, t in zip(lookups, tensors, strict=True) if each.pieces is None)
        )
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        by_name: dict[str, tuple[Lookup, list[Piece]]] = {}
        for lookup, gradient in zip(ctx.lookups, gradients, strict=True):
            if gradient is not None and lookup.pieces is not None:
                piece = Piece(lookup.selection, to_host(gradient.to_dense())).without(lookup.padding_idx)
                by_name.setdefault(lookup.table.name, (lookup, []))[1].append(piece)
        # The copy is needed: a gradient may be the caller's buffer, or share memory with a parameter's `grad`.
        for first, pieces in by_name.values():
            assert first.pieces is not None
            first.pieces.append(gather(pieces, first.table))
        return None, None, None
