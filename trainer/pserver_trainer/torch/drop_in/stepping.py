"""Hooks on every `torch.optim` optimizer, which push the tables whose stand-ins it holds."""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from pserver_proto.tables.optimizers import FTRL, MIN_FTRL_RATE

from ...client import Client
from ...connection import router_of
from ..capture import outside_graphs
from ..pushing import Gradient, Share, push
from .norm import number_in
from .stand_in import StandIn
from .weight import Weight

_stand_ins = weakref.WeakSet[StandIn]()
_replaced = WeakIdKeyDictionary()
"""Parameters that are no longer their model's, each with the error for an optimizer that holds it."""
_first_rates = weakref.WeakKeyDictionary[Optimizer, dict[int, float | None]]()
"""Each group's rate when it was added. torch keeps that only once there is a scheduler, and OneCycleLR changes it."""
_STEP_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"
_HOOK_KEY = -1
"""torch numbers hooks from 0."""


class _Held(NamedTuple):
    """A stand-in, and the parameter group that has it."""

    stand_in: StandIn
    group: dict[str, Any]
    place: int


def enrol(stand_in: StandIn) -> None:
    _install()
    _stand_ins.add(stand_in)


def withdraw(stand_in: StandIn) -> None:
    if stand_in in _stand_ins:
        _stand_ins.remove(stand_in)
        note_replaced(stand_in.parameter, stand_in.subject, "onload")


def note_replaced(parameter: torch.Tensor, subject: str, function: str) -> None:
    parameter.grad = None  # If it gets one again, another model has it too, and may train it.
    _replaced[parameter] = (
        f"{subject} this optimizer holds the weight that pserver.torch.{function} has replaced, so it would not "
        f"train the model's; build the optimizer after {function}"
    )


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_place_hooks)
    nn.modules.module.register_module_parameter_registration_hook(_refuse_tying)
    add = Optimizer.add_param_group

    @functools.wraps(add)
    def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add(optimizer, param_group)
        _on_new_group(optimizer)

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign, assignment]


def _refuse_tying(module: nn.Module, name: str, parameter: object) -> None:
    if isinstance(parameter, Weight):
        raise RuntimeError(
            f"{parameter.whole.stand_in.subject} its .weight is on the shards, so it cannot become {name!r} of a "
            f"{type(module).__name__}; tie, prune or parametrize before offload, or give weight.detach().clone()"
        )


def _on_new_group(optimizer: Optimizer) -> None:
    group = optimizer.param_groups[-1]
    for parameter in group["params"]:
        if isinstance(parameter, Weight):
            raise ValueError(
                f"{parameter.whole.stand_in.subject} its .weight is a view of the shards, which an optimizer "
                "cannot hold; give it module.parameters()"
            )
    rate = group.get("lr")
    _first_rates.setdefault(optimizer, {})[len(optimizer.param_groups) - 1] = (
        None if rate is None else float(rate)
    )
    if group.get("weight_decay"):
        for stand_in, _, place in _held(optimizer):
            if place == len(optimizer.param_groups) - 1 and not stand_in.table.optimizer.decay:
                warnings.warn(
                    "weight_decay does not apply to pserver's tables, which follow the optimizer that offload was "
                    "given; for decay on the rows of each step, give that a decay=",
                    stacklevel=1,
                )


def _held(optimizer: Optimizer) -> list[_Held]:
    by_id = {id(stand_in.parameter): stand_in for stand_in in _stand_ins}
    return [
        _Held(by_id[id(parameter)], group, place)
        for place, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in by_id
    ]


def _own(optimizer: Optimizer) -> list[_Held]:
    """Less those of an optimizer whose `step` has called this one's, such as ZeroRedundancyOptimizer."""
    held = _held(optimizer) if _stand_ins else []
    outer = [*_optimizers_in_step()][1:] if held else []
    taken = {each.stand_in for other in outer for each in _held(other)}
    return [each for each in held if each.stand_in not in taken]


def _optimizers_in_step() -> Iterator[Optimizer]:
    """Innermost first. The stack is read, since a count would go wrong whenever a step raised."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_qualname == _STEP_WRAPPER:
            yield frame.f_locals["args"][0]


@outside_graphs
def _place_hooks(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Ours go next to the step itself, so that others find the real gradient before it, and the new rows after it."""
    _check_up_to_date(optimizer)
    if _stand_ins:
        before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        before[_HOOK_KEY], after[_HOOK_KEY] = _before_step, _after_step
        before.move_to_end(_HOOK_KEY)
        after.move_to_end(_HOOK_KEY, last=False)


@outside_graphs
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not (held := _own(optimizer)):
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(
            f"{held[0].stand_in.subject} LBFGS moves its parameters many times in a step, which the shards cannot "
            "follow; leave the table's parameter out of it"
        )
    if len(args) > 1 and callable(args[1]):
        return (args[0], _then_prepare(args[1], optimizer, held), *args[2:]), kwargs
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _then_prepare(kwargs["closure"], optimizer, held)}
    _prepare(optimizer, held)
    return None


def _check_up_to_date(optimizer: Optimizer) -> None:
    for parameter, problem in list(_replaced.items()):  # type: ignore[no-untyped-call]
        is_held = any(parameter is each for group in optimizer.param_groups for each in group["params"])
        if is_held and parameter.requires_grad and parameter.grad is None:
            raise RuntimeError(problem)


def _then_prepare(closure: Callable[..., Any], optimizer: Optimizer, held: list[_Held]) -> Callable[..., Any]:
    """Lightning runs the forward pass, the backward pass and the clipping in the closure."""

    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _prepare(optimizer, held)
        return loss

    return run


@outside_graphs
def _prepare(optimizer: Optimizer, held: list[_Held]) -> None:
    for stand_in, _, _ in held:
        stand_in.check_value()
        stand_in.hide_grad(sparse=isinstance(optimizer, torch.optim.SparseAdam))
        state = optimizer.state.get(stand_in.parameter, {})
        if stand_in.may_lack_state and state.get("step", 0) > 1:
            _warn_of_lost_state(stand_in)
        if any(
            isinstance(each, torch.Tensor) and each.dim() > 1 and each.numel() > 1 for each in state.values()
        ):
            raise RuntimeError(
                f"{stand_in.subject} the optimizer has been given the state of a local weight, which the shards "
                "cannot take; load only the model's weights from that checkpoint"
            )


def _warn_of_lost_state(stand_in: StandIn) -> None:
    stand_in.may_lack_state = False
    if router_of(stand_in.table).spec.row_format.state_width and not stand_in.table.steps():
        warnings.warn(
            "this optimizer has been restored, but its tables are new, so their moments and accumulators start "
            "afresh; keep those with client.save and client.load, or with pserver's callback for your trainer",
            stacklevel=1,
        )


@outside_graphs
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    by_client: dict[Client, list[_Held]] = {}
    zeroed = []
    for each in _own(optimizer):
        if each.stand_in.end_step():
            zeroed.append(each.stand_in)
        if each.stand_in.client.mode != "read" and each.stand_in.takes_turn("stock"):
            by_client.setdefault(each.stand_in.client, []).append(each)
    try:
        for client, held in by_client.items():
            has_rows = any(each.stand_in.pieces() for each in held)
            # In sync mode other ranks may have rows, unless this is the idle step that `get_state_dict` takes.
            if has_rows or (client.mode == "sync" and not all(map(_is_idle, held))):
                _push(client, optimizer, held)
    finally:
        for stand_in in zeroed:
            stand_in.discard()


def _is_idle(held: _Held) -> bool:
    grad = held.stand_in.parameter.grad
    is_made_up = grad is not None and not number_in(grad)
    return held.group.get("lr") == 0 and (is_made_up or not held.stand_in.trains)


def _push(client: Client, optimizer: Optimizer, held: list[_Held]) -> None:
    shares = [Share(Gradient([each.stand_in]), _rate(optimizer, each)) for each in held]
    ascending = [each.stand_in for each in held if each.group.get("maximize")]
    try:
        for stand_in in ascending:
            stand_in.multiply(-1)
        push(client, shares, optimizer, wait=all(each.stand_in.waits for each in held))
    finally:
        for stand_in in ascending:
            stand_in.multiply(-1)
        for stand_in, _, _ in held:
            stand_in.note_push()


def _rate(optimizer: Optimizer, held: _Held) -> float:
    """The table's own rate, times however much its group's has changed since the optimizer was built."""
    stand_in, group, place = held
    rule, now = stand_in.table.optimizer, group.get("lr")
    first = _first_rates.get(optimizer, {}).get(place, group.get("initial_lr", optimizer.defaults.get("lr")))
    if (rate := stand_in.scheduled_rate()) is None:
        if now is None or first is None or now == first != 0:
            rate = rule.lr
        else:
            rate = rule.lr * float(now) / float(first) if first else float(now)
    return (
        max(rate, MIN_FTRL_RATE) if isinstance(rule, FTRL) and rate >= 0 else rate
    )  # A warm-up starts at 0.
