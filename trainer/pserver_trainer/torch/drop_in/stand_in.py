"""The parameter of one number that stands for a table in its model."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pserver_kernels.cpu.plans import Plan

from ...client import Client
from ...table import Table
from ..gradients import Piece, merge
from ..sources import Source
from .norm import Norm, number_in
from .watching import unwatched

SHAPE = (1, 1, 1)
"""With more axes than a bias, code that picks weights by their axes takes it for one. With more than a local weight,
torch refuses to broadcast it into that, as a moving average over `parameters()` would."""
_VALUES = 128
"""bfloat16 divides the span from 1 to 2 into this many parts. The stand-in goes round the values between them."""


class StandIn(Source):
    """The table of drop-in modules, whose gradient follows that of their parameter.

    The parameter's value means nothing, and each step gives it another. So any other value shows that some code
    has written to it, or has put an earlier value back, in the belief that this would change the rows.
    """

    has_parameter = True

    def __init__(self, client: Client, table: Table, parameters: dict[str, Any]) -> None:
        """`parameters` is a module's own dict, in which torch and FSDP may replace the one named "weight"."""
        super().__init__(table)
        self.client = client
        self.norm = Norm(table)
        self.scheduled_rate: Callable[[], float | None] = lambda: None
        """The rate that a `pserver.torch.Optimizer` of the table has been given, if there is one."""
        self.sharded: torch.Tensor | None = None
        """FSDP2's part of the parameter. It gives the module a whole one only during a pass."""
        self._registered = parameters
        self._hooks: dict[int, Any] = {}
        """Those of the parameter that was last given ours."""
        self._steps = 0
        self._start = zlib.crc32(table.name.encode())
        """Tables differ in their values, so that a copy from one to another shows. Ranks do not."""
        self._arriving: dict[int, list[Piece]] = {}
        """By backward pass: pieces that do not count until autograd reaches the parameter."""
        self._grad: torch.Tensor | None = None
        """The tensor that the pending gradient belongs to."""
        self._expected = math.nan
        """What the `grad` is to become in this pass, if other hooks could change that."""
        self._seen = 0
        """The parameter's, when a stock optimizer's step began."""
        self._is_pushed = False
        self._pushed_by = ""
        self.may_lack_state = True
        """Whether the table may yet turn out to be new, beside an optimizer that has been restored."""

    @property
    def in_module(self) -> torch.Tensor:
        return self._registered["weight"]  # type: ignore[no-any-return]

    @property
    def parameter(self) -> torch.Tensor:
        """The tensor that optimizers hold."""
        return self.in_module if self.sharded is None else self.sharded

    @property
    def dtype(self) -> torch.dtype:
        return self.in_module.dtype

    @property
    def bound(self) -> float:
        return 2 * abs(self.norm.reported)  # With room for rounding.

    @property
    def trains(self) -> bool:
        return self.in_module.requires_grad and self.client.mode != "read"

    def new_parameter(self, like: torch.Tensor) -> nn.Parameter:
        device = "cpu" if like.is_meta else like.device
        parameter = nn.Parameter(torch.full(SHAPE, self._value, dtype=like.dtype, device=device))
        self._hook(parameter)
        parameter.requires_grad = like.requires_grad and self.client.mode != "read"
        return parameter

    @property
    def _value(self) -> float:
        """The sign alternates, so that a clamp at zero shows."""
        size = 1 + (1 + (self._start + self._steps) % (_VALUES - 1)) / _VALUES
        return size if self._steps % 2 else -size

    def reset_value(self) -> None:
        self.parameter.data.fill_(self._value)

    def check_value(self) -> None:
        parameter = self.in_module
        if parameter is not self.sharded and not parameter.is_meta and parameter.item() != self._value:
            self.reset_value()
            raise RuntimeError(
                f"{self.subject} its stand-in in model.parameters() was changed outside a torch.optim step, which "
                "does not reach the rows; write to module.weight or use load_state_dict, and train with an "
                "optimizer that takes one gradient per step"
            )

    def anchor(self) -> torch.Tensor | None:
        self.check_value()
        if not (self.trains and torch.is_grad_enabled()):
            return None
        if self.parameter.grad is None:
            self._follow_grad()  # The next gradient can then have the memory of the last, which is in the cache.
        parameter = self.in_module
        if not hasattr(parameter, "has_pserver_hooks"):
            self._hook(parameter)
        return parameter

    def _hook(self, parameter: Any) -> None:
        parameter.has_pserver_hooks = True
        if parameter._backward_hooks is self._hooks:
            # `torch.utils.swap_tensors` has left it the hooks, but autograd knows of them only once they are set.
            parameter._backward_hooks = self._hooks
            parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
            return
        parameter.register_hook(_weakly(self._on_gradient))
        parameter.register_post_accumulate_grad_hook(_weakly(self._on_accumulated))
        self._hooks = parameter._backward_hooks

    def record(self, pieces: Sequence[Piece], plan: Plan | None, node: Any) -> bool:
        try:
            if not torch._C._will_engine_execute_node(node):
                return False
        except RuntimeError:
            raise RuntimeError(
                f"{self.subject} torch.autograd.grad cannot return the gradient of its rows; leave its parameter "
                "out of the inputs, or call backward() and then the module's pending_gradient()"
            ) from None
        self._arriving.setdefault(torch._C._current_graph_task_id(), []).append(
            merge(pieces, self.table, plan)
        )
        return True

    def _on_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """Autograd calls this once per pass, with the sum of the zeros that the lookups have returned."""
        if gradient is None:
            return None
        arrived = self._arriving.pop(torch._C._current_graph_task_id(), [])
        if not self.in_module.requires_grad:
            return None  # It has been frozen since the forward pass, so autograd will give it no `grad`.
        if gradient.item() != 0:
            raise RuntimeError(
                f"{self.subject} the loss depends on its stand-in in model.parameters(), which is not the rows; "
                "compute the penalty from module.weight, or give the table's optimizer a decay"
            )
        self._follow_grad()
        self._is_pushed = False
        self._pushed_by = ""
        number = self.norm.add(arrived)
        growth = torch.full_like(
            gradient, math.inf if abs(number) > torch.finfo(gradient.dtype).max else number
        )
        self._expected = math.nan
        if len((parameter := self.in_module)._backward_hooks or ()) > 1:
            self._expected = number_in(growth if parameter.grad is None else parameter.grad + growth)
        return growth

    def _on_accumulated(self, parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        self.adopt_grad()
        if math.isfinite(self._expected) and number_in(parameter.grad) != self._expected:
            raise self.norm.refusal("a hook that changes it")
        # DDP and FSDP2 put another tensor there in a callback of their own, which the second of these comes after.
        if _is_distributed():
            later = torch.autograd.Variable._execution_engine.queue_callback
            later(lambda: later(self.adopt_grad))

    def adopt_grad(self) -> None:
        grad = self.parameter.grad
        self._grad = None if grad is None else self.norm.tie(grad)

    def release_grad(self) -> None:
        """Leave a plain tensor in `grad`, which torch may convert. `adopt_grad` must follow."""
        self._follow_grad()
        if self._grad is not None:
            self.parameter.grad = unwatched(self._grad)

    def _follow_grad(self) -> None:
        """Notice that the parameter's `grad` has been set, as by `zero_grad`."""
        grad, known = self.parameter.grad, self._grad
        if grad is known:
            return
        # A rank that has no rows in this step is given the other ranks' number.
        if grad is None or (_is_distributed() and (known is None or self._is_pushed or not self.norm.pieces)):
            self.norm.clear()
        elif (number := number_in(grad)) != (before := 0.0 if known is None else number_in(known)):
            if number and math.isfinite(before):
                raise self.norm.refusal("setting it to another tensor")
            self.norm.clear()
        self.adopt_grad()

    def pieces(self) -> list[Piece]:
        self._follow_grad()
        return self.norm.pieces

    def multiply(self, factor: float) -> None:
        self._follow_grad()
        if self._grad is not None:
            self._grad.mul_(factor)

    def unscale(self, scale: float) -> None:
        if self.norm.begin_unscaling(1 / scale):
            self.multiply(1 / scale)

    def discard(self) -> None:
        self._follow_grad()
        self.norm.clear()
        if self._grad is not None:
            self._grad.zero_()

    def replace_gradient(self, merged: Piece) -> None:
        self.norm.pieces.clear()
        growth = self.norm.add([merged], is_new_pass=False)
        # With other ranks the number is a mean, which must stay the same on all of them.
        if self._grad is not None and self.client.world_size == 1:
            unwatched(self._grad).add_(growth)

    def takes_turn(self, kind: str) -> bool:
        """Where a stock optimizer and pserver's own both hold the table, whichever steps first pushes."""
        is_first = self._pushed_by in ("", kind)
        self._pushed_by = kind if is_first else ""
        return is_first

    def hide_grad(self, *, sparse: bool) -> None:
        """Give a stock optimizer a copy of the number, to do with as it likes."""
        self._follow_grad()
        self._seen = self.parameter._version
        if self._grad is not None:
            with torch._C.DisableTorchFunctionSubclass():
                self.parameter.grad = self._grad.to_sparse(1) if sparse else self._grad.clone()

    def end_step(self) -> bool:
        """Undo what a stock optimizer has done to the parameter. As in torch, the gradient stays until it is zeroed.

        Returns whether the step has zeroed it, which is to be done to the rows once they are pushed.
        """
        parameter, is_zeroed = self.parameter, False
        if self._grad is not None:
            is_zeroed = (lent := parameter.grad) is None or (lent._version > 0 and not number_in(lent))
            # A step that zeroes the gradient without having used it is a skipped one.
            if not is_zeroed or parameter._version != self._seen or number_in(parameter) != self._value:
                parameter.grad = self._grad
        self._arriving.clear()
        self._steps += 1
        self.reset_value()
        return is_zeroed

    def note_push(self) -> None:
        self._is_pushed = True
        self.may_lack_state = False


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _weakly(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A hook that does not keep its StandIn alive, and that `torch.save` drops without a word."""
    reference = weakref.WeakMethod(method)
    hook = functools.partial(_call, reference)
    return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-any-return, no-untyped-call]


def _call(reference: "weakref.WeakMethod[Any]", tensor: torch.Tensor) -> Any:
    return method(tensor) if (method := reference()) else None
