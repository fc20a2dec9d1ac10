"""Serves the lookups of a forward pass with one pull, and hands their gradients to their sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pserver_kernels.arrays import HostArray, Indices, check_range
from pserver_kernels.bags import Bags
from pserver_kernels.cpu.plans import Plan

from ..connection import Connection, connection_of, router_of
from .capture import span
from .gradients import Piece
from .selections import Selection, ids_of, join, split, to_host
from .sources import Source

_HOST = torch.device("cpu")


@dataclass(slots=True, eq=False)
class Lookup:
    """What one module asks of its table in a forward pass."""

    source: Source
    selection: Selection
    """Plain ids may be the caller's memory, until its Batch has made the outputs."""
    device: torch.device
    padding_idx: int | None = None
    """An id that gets no gradient."""
    zero_padding: bool = False
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Makes the module's output from the rows, in torch."""
    feature: str | None = None
    is_detached: bool = False
    anchor: torch.Tensor | None = None
    """Its source's, once its Batch has made the outputs, if it is to have a gradient."""


class _Group:
    """The lookups of one table, joined so that a row that they share travels once."""

    def __init__(self, lookups: list[Lookup]) -> None:
        self.table, self.lookups = lookups[0].source.table, lookups
        selections = [lookup.selection for lookup in lookups]
        self.selection = selections[0] if len(lookups) == 1 else join(selections, self.table.dtype)
        self._plan: Plan | None = None

    def plan(self) -> Plan:
        """The pull and the merge both use it."""
        if self._plan is None:
            self._plan = connection_of(self.table).plan(
                router_of(self.table), ids_of(self.selection), is_pooled=isinstance(self.selection, Bags)
            )
        return self._plan

    def wanted(self) -> Selection:
        plan = self.plan()
        return self.selection if isinstance(self.selection, Bags) else plan.given

    def keep_ids(self, ids: Indices) -> None:
        """The caller may refill its tensors, so have each lookup read `ids`, a flat copy of all of them."""
        start = 0
        for lookup in self.lookups:
            selection = lookup.selection
            if isinstance(selection, Bags):
                start += selection.ids.size
            else:
                own = ids[start : start + selection.size]
                lookup.selection = own if selection.ndim == 1 else own.reshape(selection.shape)
                start += selection.size
        if len(self.lookups) == 1:
            self.selection = self.lookups[0].selection

    def record(self, gradients: dict[Lookup, torch.Tensor | None], nodes: dict[int, Any]) -> list[int]:
        """`nodes` has each anchor's node by the anchor's `id`. Returns the ids of those that get a gradient."""
        shares: dict[Source | None, tuple[Lookup, list[Piece]]] = {}
        plan = self._plan
        for lookup in self.lookups:
            if (gradient := gradients[lookup]) is None or lookup.anchor is None:
                plan = None
                continue
            piece = Piece(lookup.selection, to_host(gradient))
            if lookup.padding_idx is not None:
                piece = piece.without(lookup.padding_idx)
                plan = plan if piece.selection is lookup.selection else None
            # One optimizer sums the gradients of modules without a parameter, so the first may keep them all.
            owner = lookup.source if lookup.source.has_parameter else None
            shares.setdefault(owner, (lookup, []))[1].append(piece)
        reached = []
        for first, pieces in shares.values():
            first.source.device = first.device
            if first.source.record(pieces, plan if len(shares) == 1 else None, nodes[id(first.anchor)]):
                reached.append(id(first.anchor))
        return reached


class Batch:
    """The lookups of one call."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        by_name: dict[str, list[Lookup]] = {}
        for lookup in lookups:
            by_name.setdefault(lookup.source.table.name, []).append(lookup)
        self.lookups = lookups
        self.groups = [_Group(group) for group in by_name.values()]

    @property
    def connection(self) -> Connection:
        return connection_of(self.groups[0].table)

    def prefetch(self) -> None:
        self.connection.prefetch({group.table: group.selection for group in self.groups})

    def pull(self) -> list[torch.Tensor]:
        """The output of each lookup."""
        return self._outputs(self._fetch())

    def _fetch(self) -> list[HostArray]:
        """The rows of each lookup, of which there must be some."""
        try:
            with span("pserver.pull"):
                pulled = self.connection.pull({group.table: group.wanted() for group in self.groups})
        except ValueError as error:
            raise _by_feature(self.lookups) or error from None
        rows: dict[Lookup, HostArray] = {}
        for group, joined in zip(self.groups, pulled, strict=True):
            shares = split(joined, [lookup.selection for lookup in group.lookups])
            rows.update(zip(group.lookups, shares, strict=True))
        return [rows[lookup] for lookup in self.lookups]

    def _outputs(self, rows: Sequence[HostArray]) -> list[torch.Tensor]:
        lookups = self.lookups
        by_source = {source: source.anchor() for source in {each.source: None for each in lookups}}
        for lookup, array in zip(lookups, rows, strict=True):
            lookup.anchor = None if lookup.is_detached else by_source[lookup.source]
            if lookup.zero_padding and lookup.padding_idx is not None:
                array[lookup.selection == lookup.padding_idx] = 0
        if anchors := {id(each.anchor): each.anchor for each in lookups if each.anchor is not None}:
            for group in self.groups:
                group.keep_ids(group.plan().given)
            tensors = _Recorded.apply(self, rows, *anchors.values())  # type: ignore[no-untyped-call]
        else:
            tensors = _tensors(lookups, rows)
        dtypes = {source: source.dtype for source in by_source}
        outputs = []
        for lookup, tensor in zip(lookups, tensors, strict=True):
            output, dtype = lookup.finish(tensor) if lookup.finish else tensor, dtypes[lookup.source]
            outputs.append(output if dtype is None or dtype is output.dtype else output.to(dtype))
        return outputs


def _by_feature(lookups: Sequence[Lookup]) -> ValueError | None:
    """The error of an id out of range, with its place in its own feature rather than among the joined ids."""
    for lookup in lookups:
        table = lookup.source.table
        if lookup.feature is not None and table.height is not None:
            subject = f"feature {lookup.feature!r} of table {table.name!r}: ids"
            try:
                check_range(ids_of(lookup.selection), table.height, subject)
            except ValueError as error:
                return error
    return None


def _tensors(lookups: Sequence[Lookup], rows: Sequence[HostArray]) -> tuple[torch.Tensor, ...]:
    # To autograd these are not views of one another, so each may be changed in place.
    return tuple(
        [
            tensor if each.device == _HOST else tensor.to(each.device)
            for each, tensor in zip(lookups, map(torch.from_numpy, rows), strict=True)
        ]
    )


class _Recorded(torch.autograd.Function):
    """The node in torch's graph that stands for a pull."""

    @staticmethod
    def forward(
        ctx: Any, batch: Batch, rows: Sequence[HostArray], *anchors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        tensors = _tensors(batch.lookups, rows)
        ctx.batch, ctx.anchors = batch, anchors
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[t for each, t in zip(batch.lookups, tensors, strict=True) if each.anchor is None]
        )
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        by_lookup = dict(zip(ctx.batch.lookups, gradients, strict=True))
        nodes = {id(anchor): node for anchor, (node, _) in zip(ctx.anchors, ctx.next_functions, strict=True)}
        reached = {key for group in ctx.batch.groups for key in group.record(by_lookup, nodes)}
        return None, None, *[torch.zeros_like(each) if id(each) in reached else None for each in ctx.anchors]
