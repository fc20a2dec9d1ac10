"""Tensors that tell a watcher when they are changed in place, so that the change can reach a table."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..capture import outside_graphs

_NOT_WRITES = {"requires_grad_", "share_memory_", "detach_"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITES = {"__setitem__", "set data", "all_reduce", "broadcast", "reduce", "recv", "irecv"}
_WRITES |= {f"__i{name}__" for name in _OPERATORS.split()}


class Call(NamedTuple):
    """A call of a torch function. A property's name is as "get shape" or "set data"."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> "Call":
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(function.__self__, '__name__', '')}"
        return cls(function, name, args, kwargs or {})

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def written(self) -> list[torch.Tensor]:
        """The tensors that it changes."""
        name = self.name
        by_name = name in _WRITES or (
            name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES
        )
        subject = self.argument(0, "tensor") if by_name or self.kwargs.get("inplace") else None
        return [*tensors_in(subject), *tensors_in(self.kwargs.get("out"))]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Watcher:
    """What a watched tensor, and every view of it, reports to."""

    def read(self, call: Call) -> None:
        """Sees a call that takes the tensor and does not change it, and may refuse it."""

    def write(self, target: torch.Tensor, call: Call, run: Callable[[], Any]) -> Any:
        """Make a call that changes `target`, by calling `run`, and return its result."""
        raise NotImplementedError


class Watched:
    """What `watch` mixes into a tensor's class. Results that do not share its memory are plain tensors."""

    watcher: Watcher

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(getattr(kind, "becomes_watched", False) for kind in types):
            return NotImplemented
        return _run(Call.of(function, args, kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return unwatched(self).clone()

    def __repr__(self) -> str:
        return repr(unwatched(self))


@outside_graphs
def _run(call: Call) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        given = [
            each for each in tensors_in([call.args, [*call.kwargs.values()]]) if isinstance(each, Watched)
        ]
        written = [each for each in call.written() if isinstance(each, Watched)]
        run: Callable[[], Any] = functools.partial(call.function, *call.args, **call.kwargs)
        if call.name == "set data" and written:
            run = functools.partial(copy_whole, written[0], call.args[1])
        for tensor in given:
            if any(tensor is each for each in written):
                run = functools.partial(tensor.watcher.write, tensor, call, run)
            else:
                tensor.watcher.read(call)
        result = run()
        if call.name in ("numpy", "__array__") and result.base is not None:
            result.flags.writeable = False  # Nobody would see a write.
        for made, origin in itertools.product(tensors_in(result), given):
            if not isinstance(made, Watched) and call.name != "get _base" and shares_memory(made, origin):
                watch(made, origin.watcher)
        return result


def copy_whole(target: torch.Tensor, values: torch.Tensor) -> None:
    """What setting `.data` comes to, for a tensor whose memory cannot be replaced."""
    if values.shape != target.shape:
        raise ValueError(
            f"the new data has shape {tuple(values.shape)}, but a pserver table keeps its own, "
            f"{tuple(target.shape)}; resize it before offload, or after onload"
        )
    target.detach().copy_(values)


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.layout == other.layout == torch.strided and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


@functools.cache
def _watched_class(kind: type) -> type:
    watched: type[Any] = type(kind.__name__, (Watched, kind), {})
    if kind in (supported := torch.utils._foreach_utils._foreach_supported_types):
        supported.append(watched)  # Or clipping would take all the model's gradients one by one.
    return watched


def watch(tensor: torch.Tensor, watcher: Watcher) -> torch.Tensor:
    """Returns the same object."""
    if not isinstance(tensor, Watched):
        tensor.__class__ = _watched_class(type(tensor))
    tensor.watcher = watcher  # type: ignore[attr-defined]
    return tensor


def unwatched(tensor: Any) -> torch.Tensor:
    """A plain tensor with the same memory, outside any graph."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()  # type: ignore[no-any-return]
