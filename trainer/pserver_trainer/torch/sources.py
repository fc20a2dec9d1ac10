"""What stands behind a remote module: its table, and the gradient that has gathered for it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pserver_kernels.cpu.plans import Plan

from ..connection import connection_of
from ..table import Table
from .gradients import Piece, concatenate, merge, merge_in_place, multiply


class Served(NamedTuple):
    """The result of a call that has been pulled ahead of time, together with others."""

    arguments: tuple[torch.Tensor | None, ...]
    rows: torch.Tensor


class Source:
    """The table of a module that has no parameter. Only a `pserver.torch.Optimizer` takes its gradient."""

    has_parameter = False

    def __init__(self, table: Table) -> None:
        self.table = table
        self.requires_grad = True
        self.served: dict[int, Served] = {}
        """By the `id` of the call's first argument."""
        self.device = torch.device("cpu")
        """Where the last gradient came from."""
        self.has_optimizer = False
        self.waits = True
        """Whether an optimizer's step waits for its push."""
        self.is_summed_first = False
        """Whether its gradient leads the sum over the table's modules. Merging it early then changes no bit."""
        self._pieces: list[Piece] = []
        self._first_pass: int | None = None
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, device="cpu", requires_grad=True)

    @property
    def subject(self) -> str:
        return f"table {self.table.name!r}:"

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the module's outputs, or None for the table's own."""
        return None

    @property
    def bound(self) -> float:
        """No magnitude in the pending gradient is larger."""
        return math.inf

    @property
    def trains(self) -> bool:
        return self.requires_grad and connection_of(self.table).session.mode != "read"

    def anchor(self) -> torch.Tensor | None:
        """The input that makes autograd call a lookup's `backward`, or None if no gradient is wanted."""
        return self._anchor if self.trains and torch.is_grad_enabled() else None

    def take_served(self, *arguments: torch.Tensor | None) -> torch.Tensor | None:
        served = self.served.pop(id(arguments[0]), None) if self.served else None
        matches = served and all(a is b for a, b in zip(served.arguments, arguments, strict=True))
        return served.rows if served and matches else None

    def record(self, pieces: Sequence[Piece], plan: Plan | None, node: Any) -> bool:
        """Keep a copy of a lookup's gradient, whose memory may be used again. Says if the anchor is to get one too.

        `plan` is that of all the pieces' ids, if it is known, and `node` is the anchor's in the graph.
        """
        if not self.has_optimizer:
            self._warn_of_pile_up()
        early = self.is_summed_first and not self._pieces
        self._pieces.append(merge(pieces, self.table, plan) if early else concatenate(pieces, self.table))
        return False

    def _warn_of_pile_up(self) -> None:
        number = torch._C._current_graph_task_id()
        if self._first_pass is None:
            self._first_pass = number
        elif number != self._first_pass:
            self.has_optimizer = True  # So as to warn once.
            warnings.warn(
                f"{self.subject} its gradients pile up, and no optimizer takes them, so it is not being trained; "
                "use pserver.torch.offload(..., drop_in=True), or step a pserver.torch.Optimizer(client, model)",
                stacklevel=1,
            )

    def pieces(self) -> list[Piece]:
        """The list that holds the pending gradient."""
        return self._pieces

    def merged(self) -> Piece:
        return merge_in_place(self.pieces(), self.table)

    def multiply(self, factor: float) -> None:
        multiply(self.merged(), factor)

    def unscale(self, scale: float) -> None:
        """Undo a GradScaler's scale."""
        self.multiply(1 / scale)

    def discard(self) -> None:
        self._pieces.clear()

    def takes_turn(self, kind: str) -> bool:
        """Whether an optimizer of this kind is to push the gradient now."""
        return True
