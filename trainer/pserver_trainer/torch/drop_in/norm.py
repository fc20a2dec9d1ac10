"""The stand-in's gradient: one number, the norm of the rows' gradient, whose scaling is passed on to the rows."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pserver_kernels.arrays import as_real
from pserver_kernels.cpu.sums import squared_norm

from ...connection import connection_of
from ...table import Table
from ..gradients import Piece, merge_in_place, multiply
from .watching import Call, Watcher, shares_memory, watch

_TIMES = {"mul_", "multiply_", "__imul__", "_foreach_mul_"}
_OVER = {"div_", "divide_", "true_divide_", "__idiv__", "__itruediv__", "_foreach_div_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_ORDERS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord", "_foreach_norm": "ord"}


class Norm(Watcher):
    """A table's pending gradient, tied to the number that stands for it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.pieces: list[Piece] = []
        self.version = 0
        """Rises whenever the pieces change."""
        self.reported = 0.0
        """What this rank has added to the number, with every factor since."""
        self._is_unscaled = False
        self._number: Callable[[], torch.Tensor | None] = lambda: None

    def tie(self, number: torch.Tensor) -> torch.Tensor:
        """From now on, this tensor stands for the gradient, and no earlier one does. Returns the same object."""
        self._number = weakref.ref(number)
        return watch(number, self)

    def add(self, pieces: list[Piece], *, is_new_pass: bool = True) -> float:
        """Returns how much the number is to grow."""
        self.pieces += pieces
        self.version += 1
        self._is_unscaled &= not is_new_pass
        before = self.reported
        self.reported = math.sqrt(squared_norm(as_real(merge_in_place(self.pieces, self._table).values)))
        return self.reported - before

    def clear(self) -> None:
        self.pieces.clear()
        self.version += 1
        self.reported = 0.0

    def multiply(self, factor: float) -> None:
        if self.pieces:
            connection_of(self._table).wait_for_pushes()  # One in the background may be reading them.
        for piece in self.pieces:
            multiply(piece, factor)
        self.version += 1
        self.reported *= factor

    def begin_unscaling(self, factor: float) -> bool:
        """Whether a GradScaler's factor is still to be applied. It comes once for each optimizer of the table."""
        is_due = factor != 1 and not self._is_unscaled
        self._is_unscaled |= is_due
        return is_due

    def read(self, call: Call) -> None:
        if call.name in _ORDERS and (order := call.argument(1, _ORDERS[call.name])) not in (None, 2, "fro"):
            raise self.refusal(f"a norm of order {order}")

    def write(self, target: torch.Tensor, call: Call, run: Callable[[], Any]) -> Any:
        if (number := self._number()) is None or not (target is number or shares_memory(target, number)):
            pass  # The caller has kept an earlier gradient.
        elif call.name in ("zero_", "_foreach_zero_"):
            self.clear()
        elif call.name in ("neg_", "_foreach_neg_"):
            self.multiply(-1)
        elif call.name in _TIMES:
            self.multiply(_operand(target, call))
        elif call.name in _OVER and not call.kwargs.get("rounding_mode"):
            self.multiply(1 / divisor if (divisor := _operand(target, call)) else math.inf)
        elif call.name == _UNSCALE:
            if self.begin_unscaling(factor := float(call.args[2])):
                self.multiply(factor)
            else:
                target.div_(factor)
        elif call.name == "set data" and call.args[1].data_ptr() == target.data_ptr():
            pass
        else:
            raise self.refusal(call.name)
        return run()

    def refusal(self, action: str) -> RuntimeError:
        return RuntimeError(
            f"table {self._table.name!r}: the grad of its stand-in parameter is the 2-norm of the rows' gradient, "
            f"which can be scaled in place or zeroed, but {action} would not reach the rows; clip by the 2-norm, "
            "leave this parameter out (the shards combine the ranks' gradients), or work on module.weight.grad"
        )


def _operand(target: torch.Tensor, call: Call) -> float:
    operand = call.argument(1, "other")
    if isinstance(operand, list | tuple):
        operand = next(each for tensor, each in zip(call.args[0], operand, strict=True) if tensor is target)
    return number_in(operand) if isinstance(operand, torch.Tensor) else float(operand)


def number_in(tensor: Any) -> float:
    """The real part of a tensor's one number. For a DTensor, this is collective."""
    with torch._C.DisableTorchFunctionSubclass():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return float((whole.to_dense() if whole.is_sparse else whole).item().real)
