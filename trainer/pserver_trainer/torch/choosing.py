"""Decides which of a model's embeddings `offload` takes, and with what tables, before anything changes."""

import fnmatch
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from pserver_proto.tables.initializers import Initializer, Zeros
from pserver_proto.tables.optimizers import Optimizer

from .drop_in.module import HOOKS, OWN_NAMES
from .remote import Remote, remotes_in

Local: TypeAlias = nn.Embedding | nn.EmbeddingBag
Patterns: TypeAlias = str | Iterable[str]

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_HALVES = (torch.float16, torch.bfloat16)
_OPTIONS = (
    "optimizer", "init", "height", "sections", "reduce", "placement", "admit_after", "expire_after", "tag",
    "storage_dtype", "tier", "wire_dtype",
)  # fmt: skip


class Choice(NamedTuple):
    """One weight that is to become a table."""

    weight: torch.Tensor
    modules: dict[str, Local]
    """Those that hold it, under every name that each has."""
    spec: dict[str, Any]
    """The arguments of `client.table`."""


def choose(
    model: nn.Module,
    *,
    include: Patterns | None,
    exclude: Patterns,
    optimizer: Optimizer | Mapping[str, Optimizer],
    init: Initializer | None,
    options: Mapping[str, Mapping[str, Any]],
    drop_in: bool,
) -> list[Choice]:
    named = model.named_modules(remove_duplicate=False)
    found = {name: m for name, m in named if isinstance(m, Local) and not isinstance(m, Remote)}
    taken = set(found.values()) if include is None else _matching(found, include, "include")
    taken -= _matching(found, exclude, "exclude")
    if not taken:
        done = "; it has been offloaded already" if not found and remotes_in(model) else ""
        raise ValueError(
            f"the {type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to offload{done}"
        )
    settings = _settings(found, optimizer, options)
    by_weight: dict[torch.Tensor, dict[str, Local]] = {}
    for name, module in found.items():
        if module not in taken:
            continue
        tie = _tie(module, model, taken)
        if tie and drop_in:
            warnings.warn(
                f"module {name!r} stays local, since it shares its weight with {tie!r}", stacklevel=3
            )
        elif problem := _unsupported(module, drop_in=drop_in):
            raise _refusal(name, problem)
        elif tie:
            raise _refusal(name, f"shares its weight with {tie!r}, and the two would drift apart")
        else:
            by_weight.setdefault(module.weight, {})[name] = module
    return [
        Choice(weight, modules, _spec(weight, list(modules), settings, init))
        for weight, modules in by_weight.items()
    ]


def _refusal(name: str, problem: str) -> ValueError:
    return ValueError(f"module {name!r} {problem}; change that, or keep it local with exclude=[{name!r}]")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _matching(found: Mapping[str, Local], patterns: Patterns, argument: str) -> set[Local]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{argument} has a {type(pattern).__name__}, expected a module's name or a pattern"
            )
    if unknown := sorted({p for p in listed if not any(_matches(name, p) for name in found)}):
        raise ValueError(f"{argument} names {unknown}, but the model's embeddings are {list(found)}")
    exact = [pattern for pattern in listed if pattern in found]
    loose = [pattern for pattern in listed if pattern not in found]
    return {m for name, m in found.items() if name in exact or any(_matches(name, p) for p in loose)}


def _settings(
    found: Mapping[str, Local], optimizer: object, options: object
) -> list[tuple[str, Mapping[str, Any]]]:
    """Patterns with their arguments for `client.table`. Of each argument, the first match counts."""
    if not isinstance(options, Mapping) or not all(isinstance(each, Mapping) for each in options.values()):
        raise TypeError(
            f"options is {options!r}, expected a dict such as {{'items*': {{'placement': 'hash'}}}}"
        )
    rules = optimizer if isinstance(optimizer, Mapping) else {"*": optimizer}
    _matching(found, options, "options")
    _matching(found, rules, "optimizer")
    settings = [*options.items(), *((pattern, {"optimizer": rule}) for pattern, rule in rules.items())]
    for pattern, arguments in settings:
        for unknown in arguments.keys() - set(_OPTIONS):
            raise ValueError(f"options[{pattern!r}] has {unknown!r}, expected some of {', '.join(_OPTIONS)}")
        if "optimizer" in arguments and not isinstance(rule := arguments["optimizer"], Optimizer):
            raise TypeError(f"optimizer is {rule!r}, expected a spec such as pserver.Adagrad(lr=0.1)")
    return settings


def _spec(
    weight: torch.Tensor,
    names: list[str],
    settings: list[tuple[str, Mapping[str, Any]]],
    init: Initializer | None,
) -> dict[str, Any]:
    spec: dict[str, Any] = {}
    for pattern, arguments in settings:
        if any(_matches(name, pattern) for name in names):
            spec = {**arguments, **spec}
    if "optimizer" not in spec:
        raise _refusal(
            names[0], "matches none of the patterns in optimizer (a last one of '*' takes the rest)"
        )
    if spec.setdefault("height", len(weight)) not in (None, len(weight)):
        raise _refusal(
            names[0], f"has {len(weight)} rows, so its height can be that or None, not {spec['height']!r}"
        )
    if weight.is_meta and spec.get("init", init) is None:
        raise _refusal(names[0], "is on the meta device, so it has no weights to keep, and there is no init=")
    is_all_uploaded = not weight.is_meta and spec["height"] is not None
    spec.setdefault("init", Zeros() if init is None or is_all_uploaded else init)
    dtype = torch.float32 if weight.dtype in _HALVES else weight.dtype
    return spec | {"dim": weight.shape[1], "dtype": str(dtype).removeprefix("torch.")}


def _unsupported(module: Local, *, drop_in: bool) -> str:
    weight = module.weight
    if module._parameters.get("weight") is not weight:
        return f"is a {type(module).__name__} whose weight is worked out from other tensors"
    if type(weight) is not nn.Parameter:
        return (
            f"has a weight of type {type(weight).__name__}, expected a plain one (call offload before FSDP)"
        )
    if module.max_norm is not None:
        return "has max_norm, which changes rows as it reads them"
    if weight.dtype not in _DTYPES + _HALVES:
        return f"has dtype {weight.dtype}, expected floating-point or complex numbers"
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return "has hooks on its weight, which would be lost"
    if not drop_in:
        return f"{problem} without drop_in=True" if (problem := _needs_drop_in(module)) else ""
    if "forward" in vars(module):
        return "has been given a forward of its own"
    return next((f"has its own attribute {name!r}" for name in OWN_NAMES if hasattr(module, name)), "")


def _needs_drop_in(module: Local) -> str:
    if type(module) not in (nn.Embedding, nn.EmbeddingBag) or "forward" in vars(module):
        return f"is a {type(module).__name__} with code of its own, which would be lost"
    if any(getattr(module, kind) for kind in HOOKS):
        return "has hooks, which would be lost"
    if module.scale_grad_by_freq:
        return "has scale_grad_by_freq, which is not supported"
    if isinstance(module, nn.EmbeddingBag) and module.mode == "max":
        return "has mode='max', which is not supported"
    return (
        f"has dtype {module.weight.dtype}, which is not supported" if module.weight.dtype in _HALVES else ""
    )


def _tie(module: Local, model: nn.Module, leaving: set[Local]) -> str:
    """The name of a parameter that would drift apart from the module's weight, if there is one.

    Sharing survives only among the modules that leave, and only where they hold the same Parameter.
    """
    weight = module.weight
    for owner_name, owner in model.named_modules():
        for name, other in owner._parameters.items():
            is_leaving = owner in leaving and name == "weight"
            if not is_leaving if other is weight else _same_memory(other, weight):
                return f"{owner_name}.{name}".removeprefix(".")
    return ""


def _same_memory(other: torch.Tensor | None, weight: torch.Tensor) -> bool:
    if type(other) is not nn.Parameter or other.layout != torch.strided or type(weight) is not nn.Parameter:
        return False
    return other.data_ptr() == weight.data_ptr() != 0 and (weight.requires_grad or other.requires_grad)
