"""A drop-in table as one matrix, for code that takes all its rows at once."""

from typing import Any

import numpy as np
import torch

from pserver_proto.limits import size_text

from ..capture import check_eager, span
from ..gradients import Piece
from ..selections import to_host
from .copies import GradientCopy, RowsCopy
from .stand_in import StandIn
from .watching import watch


class WholeTable:
    """What the modules that shared one weight now share. It pulls the whole table at most once per step."""

    def __init__(self, stand_in: StandIn, height: int, limit: int) -> None:
        self.stand_in = stand_in
        self.shape = (height, stand_in.table.dim)
        self._limit = limit
        self._rows: RowsCopy | None = None
        self._steps: int | None = None
        """The table's count of steps when `_rows` was pulled, if that was looked at."""
        self._gradient: GradientCopy | None = None

    @property
    def fits(self) -> bool:
        return self.stand_in.table.height is not None and self._nbytes <= self._limit

    @property
    def _nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.stand_in.table.dtype.itemsize

    def check_fits(self) -> None:
        if self.fits:
            return
        cause = f"takes {size_text(self._nbytes)}, over the weight_limit of {size_text(self._limit)}"
        remedy = "give offload a larger weight_limit"
        if self.stand_in.table.height is None:
            cause, remedy = "does not exist, since the table has no height", "use module.table.scan()"
        raise RuntimeError(
            f"{self.stand_in.subject} its whole .weight {cause}; call the module or module.table.pull for some "
            f"rows, module.table.assign to set them, or {remedy}"
        )

    def fresh_copy(self) -> RowsCopy:
        self.check_fits()
        with span("pserver.pull"):
            return RowsCopy(self.stand_in.table, self.shape[0], self.stand_in.in_module)

    def _copy(self, *, in_step: bool) -> RowsCopy:
        """Outside a step of its own, a client may never write, so it asks whether others have trained the table."""
        stand_in, copy = self.stand_in, self._rows
        steps = self._steps if in_step or stand_in.client.mode == "sync" else stand_in.table.steps()
        if copy:
            copy.check_unchanged()
        suits = copy and (copy.tensor.dtype, copy.tensor.device) == (
            stand_in.dtype,
            stand_in.in_module.device,
        )
        if not (copy and suits and copy.is_current and steps == self._steps):
            self._rows = None  # Two need not be in memory at once.
            copy = self._rows = self.fresh_copy()
        self._steps = steps
        return copy

    def rows(self, *, differentiable: bool, watched: bool = True) -> torch.Tensor:
        check_eager(self.stand_in.subject, None)
        anchor = self.stand_in.anchor() if differentiable else None
        copy = self._copy(in_step=anchor is not None)
        tensor = copy.tensor.detach()
        if anchor is not None:
            tensor = _Whole.apply(anchor, self.stand_in, [tensor])  # type: ignore[no-untyped-call]
        return watch(tensor, copy) if watched else tensor

    def gradient(self) -> torch.Tensor | None:
        self.check_fits()
        if self.stand_in.parameter.grad is None:
            return None
        if not (self._gradient and self._gradient.is_current):
            self._gradient = GradientCopy(self.stand_in, self.shape[0])
        return self._gradient.watched()

    def is_gradient(self, tensor: torch.Tensor) -> bool:
        copy = self._gradient
        return copy is not None and copy.is_current and vars(tensor).get("watcher") is copy


class _Whole(torch.autograd.Function):
    """The node in torch's graph that stands for a pull of every row. Its gradient touches them all."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, stand_in: StandIn, rows: list[torch.Tensor]) -> torch.Tensor:
        ctx.stand_in, ctx.anchor = stand_in, anchor
        return rows[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        piece = Piece(np.arange(len(gradient)), to_host(gradient))
        reached = ctx.stand_in.record([piece], None, ctx.next_functions[0][0])
        return torch.zeros_like(ctx.anchor) if reached else None, None, None
