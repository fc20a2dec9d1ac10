"""Keeps pulls and pushes out of captured graphs, which would hold the rows of one batch for ever."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_ADVICE = "pserver keeps its rows on the shards; call pserver.torch.onload(model) first, for a plain model"


def outside_graphs(function: F) -> F:
    """`torch.compile` breaks its graph at this function, and runs it as it is."""
    takes_reason = "reason" in inspect.signature(torch.compiler.disable).parameters
    options = {"reason": _ADVICE} if takes_reason else {}
    return torch.compiler.disable(function, **options)  # type: ignore[no-any-return, no-untyped-call]


def capture_error(subject: str, tool: str) -> RuntimeError:
    return RuntimeError(f"{subject} {tool} cannot follow a lookup, since {_ADVICE}")


def may_be_captured(ids: object) -> bool:
    """A quick test that is false of nearly every lookup, and then makes `check_eager` needless."""
    internals = torch._C
    return bool(
        type(ids) is not torch.Tensor
        or ids.is_cuda
        or internals._is_tracing()
        or internals._len_torch_dispatch_stack()
        or internals._len_torch_function_stack()
        or internals._are_functorch_transforms_active()
    )


def check_eager(subject: str, ids: object, *, frozen: bool = False) -> None:
    """Refuse a lookup that some tool is recording or transforming."""
    internals = torch._C
    if type(ids) is not torch.Tensor and isinstance(ids, torch.fx.Proxy):
        raise capture_error(subject, "torch.fx")
    if internals._is_tracing():
        raise capture_error(subject, "torch.jit.trace")
    modes = internals._TorchDispatchModeKey
    if internals._get_dispatch_mode(modes.FAKE) or internals._get_dispatch_mode(modes.PROXY):
        raise capture_error(subject, "torch.export, or any tracing with fake tensors,")
    if internals._are_functorch_transforms_active() and not (frozen and _is_constant_under_vmap(ids)):
        raise capture_error(subject, "torch.func")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise capture_error(subject, "a CUDA graph")


def _is_constant_under_vmap(ids: Any) -> bool:
    functorch = torch._C._functorch
    is_vmap = all(each.key() == functorch.TransformType.Vmap for each in functorch.get_interpreter_stack())
    return is_vmap and not functorch.is_functorch_wrapped_tensor(ids)


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    """A named span in `torch.profiler`, which costs next to nothing while that is off."""
    return (
        torch.profiler.record_function(name)
        if torch._C._autograd._profiler_enabled()
        else contextlib.nullcontext()
    )
