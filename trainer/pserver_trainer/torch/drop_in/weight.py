"""A drop-in module's `.weight`: a tensor without memory, which pulls what each operation on it needs."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..calls import bags_lookup, rows_lookup
from ..capture import outside_graphs
from ..lookups import Batch
from .watching import Call, copy_whole, tensors_in
from .whole_table import WholeTable

_OF_THE_SHAPE = {
    "get shape",
    "get ndim",
    "get layout",
    "size",
    "dim",
    "ndimension",
    "numel",
    "nelement",
    "__len__",
}
_OF_THE_SHAPE |= {
    "stride",
    "is_contiguous",
    "get is_sparse",
    "get is_nested",
    "get is_leaf",
    "get grad_fn",
    "__hash__",
}
_OF_THE_TYPE = {
    "get dtype",
    "get device",
    "get is_cuda",
    "get is_cpu",
    "get is_meta",
    "get itemsize",
    "get_device",
}
_OF_THE_TYPE |= {"is_floating_point", "is_complex", "element_size", "new", "new_tensor"}
_OF_THE_TYPE |= {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full")}
_NEED_A_LEAF = {"register_hook", "register_post_accumulate_grad_hook", "grad", "backward"}
_CHANGE_THE_LAYOUT = {"resize_", "resize_as_", "as_strided_", "t_", "transpose_", "squeeze_", "unsqueeze_"}


class Weight(torch.Tensor):
    """All of a table's rows, as they are whenever it is used. Its `.data` is one too, without a gradient."""

    becomes_watched = True
    whole: WholeTable
    is_attached: bool

    @staticmethod
    def __new__(cls, whole: WholeTable, *, attached: bool) -> "Weight":
        like = whole.stand_in.in_module
        with torch.inference_mode(False):
            weight: Weight = torch.Tensor._make_wrapper_subclass(
                cls, whole.shape, dtype=like.dtype, device=like.device, requires_grad=attached
            )
        weight.whole = whole
        weight.is_attached = attached
        if attached:
            vars(weight)["_is_param"] = True  # For isinstance(weight, nn.Parameter).
            subject = whole.stand_in.subject
            with torch._C.DisableTorchFunctionSubclass():
                weight.register_hook(lambda _: _refuse_bypass(subject))  # type: ignore[no-untyped-call]
        return weight

    def __init__(self, whole: WholeTable, *, attached: bool) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _answer(Call.of(function, args, kwargs))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Reached by the few functions that do not ask `__torch_function__`, such as `torch.tensor` and `set_`."""
        if function._schema.is_mutable and isinstance(args[0], Weight):
            _refuse_change(args[0], function.overloadpacket.__name__)
        copy = _substitute(lambda weight: weight.whole.rows(differentiable=False, watched=False))
        return function(*tree_map(copy, args), **tree_map(copy, kwargs or {}))

    def rows(self) -> torch.Tensor:
        return self.whole.rows(differentiable=self.is_attached)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        values = self.whole.rows(differentiable=False).clone()
        return nn.Parameter(values, self.requires_grad) if self.is_attached else values


def _refuse_bypass(subject: str) -> NoReturn:
    raise RuntimeError(
        f"{subject} its .weight was given to a function whose gradient pserver cannot follow, such as a custom "
        "autograd.Function; give that weight.clone()"
    )


def _refuse_change(weight: Weight, name: str) -> NoReturn:
    raise RuntimeError(
        f"{weight.whole.stand_in.subject} its .weight is on the shards, which {name} would not reach; "
        "use weight.data.copy_(values), or work on weight.clone()"
    )


def _substitute(replace: Callable[[Weight], torch.Tensor]) -> Callable[[Any], Any]:
    return lambda value: replace(value) if isinstance(value, Weight) else value


@outside_graphs
def _answer(call: Call) -> Any:
    name, first = call.name, call.args[0] if call.args else None
    if call.function is nn.functional.embedding and isinstance(call.argument(1, "weight"), Weight):
        return _embedding(*call.args, **call.kwargs)
    if call.function is nn.functional.embedding_bag and isinstance(call.argument(1, "weight"), Weight):
        return _embedding_bag(*call.args, **call.kwargs)
    if isinstance(first, Weight):
        if name in _OF_THE_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                return call.function(*call.args, **call.kwargs)
        if name in _OF_THE_TYPE:
            like = torch.empty(
                0, dtype=first.whole.stand_in.dtype, device=first.whole.stand_in.in_module.device
            )
            return call.function(like, *call.args[1:], **call.kwargs)
        if name in _AS_A_PARAMETER:
            return _AS_A_PARAMETER[name](*call.args, **call.kwargs)
        if name in _CHANGE_THE_LAYOUT:
            _refuse_change(first, name)
        if name == "__getitem__" and _is_ids(call.args[1]) and not (call.args[1] < 0).any():
            return _embedding(call.args[1].to(first.device), first)
    weights = [each for each in tensors_in([call.args, [*call.kwargs.values()]]) if isinstance(each, Weight)]
    if name in _NEED_A_LEAF:
        raise RuntimeError(
            f"{weights[0].whole.stand_in.subject} {name} cannot reach the gradient of its rows; call backward(), "
            "and then read or change module.weight.grad"
        )
    return _on_all_rows(call)


def _on_all_rows(call: Call) -> Any:
    written = [each for each in call.written() if isinstance(each, Weight)]
    is_init = getattr(call.function, "__module__", "") == "torch.nn.init"
    if torch.is_grad_enabled() and not is_init and any(each.requires_grad for each in written):
        raise RuntimeError(
            f"{written[0].whole.stand_in.subject} its .weight requires grad, and is being changed in place; "
            "as with any parameter, do that under torch.no_grad()"
        )
    pull = _substitute(lambda weight: weight.whole.rows(differentiable=weight.is_attached and not written))
    args, kwargs = tree_map(pull, (call.args, call.kwargs))
    result = call.function(*args, **kwargs)
    return written[0] if len(written) == 1 and isinstance(result, torch.Tensor) else result


def _is_ids(index: object) -> bool:
    return type(index) is torch.Tensor and index.dtype in (torch.int64, torch.int32) and index.dim() > 0


def _padding(weight: Weight, padding_idx: int | None, max_norm: float | None) -> int | None:
    if max_norm is not None:
        raise ValueError(
            f"{weight.whole.stand_in.subject} max_norm changes rows as it reads them, which pserver does not do; "
            "normalise the module's output, or keep it local with exclude="
        )
    return padding_idx if padding_idx is None or padding_idx >= 0 else padding_idx + weight.whole.shape[0]


def _embedding(
    input: torch.Tensor,
    weight: Weight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    whole = weight.whole
    if (served := whole.stand_in.take_served(input)) is not None:
        return served
    lookup = rows_lookup(whole.stand_in, input, _padding(weight, padding_idx, max_norm), scale_grad_by_freq)
    lookup.is_detached = not weight.is_attached
    return Batch([lookup]).pull()[0]


def _embedding_bag(
    input: torch.Tensor,
    weight: Weight,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> torch.Tensor:
    whole = weight.whole
    if (served := whole.stand_in.take_served(input, offsets, per_sample_weights)) is not None:
        return served
    lookup = bags_lookup(
        whole.stand_in,
        input,
        offsets,
        per_sample_weights,
        mode=mode,
        include_last_offset=include_last_offset,
        padding_idx=_padding(weight, padding_idx, max_norm),
        scale_grad_by_freq=scale_grad_by_freq,
    )
    lookup.is_detached = not weight.is_attached
    return Batch([lookup]).pull()[0]


def _detached(weight: Weight) -> Weight:
    return Weight(weight.whole, attached=False)


def _set_data(weight: Weight, values: torch.Tensor) -> None:
    if not (isinstance(values, Weight) and values.whole is weight.whole):
        copy_whole(weight, values)


def _set_requires_grad(weight: Weight, requires_grad: bool = True) -> Weight:
    if weight.is_attached:
        weight.whole.stand_in.parameter.requires_grad_(requires_grad)
    elif requires_grad:
        raise RuntimeError(
            f"{weight.whole.stand_in.subject} its rows cannot become another parameter; clone() them first"
        )
    return weight


def _set_grad(weight: Weight, grad: torch.Tensor | None) -> None:
    whole = weight.whole
    if grad is None:
        whole.stand_in.parameter.grad = None
    elif not whole.is_gradient(grad):
        if (present := whole.gradient()) is None:
            raise RuntimeError(
                f"{whole.stand_in.subject} it has no gradient to replace; use module.weight.backward(gradient)"
            )
        copy_whole(present, grad.to_dense())


_AS_A_PARAMETER: dict[str, Callable[..., Any]] = {
    "get data": _detached,
    "detach": _detached,
    "set data": _set_data,
    "get requires_grad": lambda weight: weight.is_attached and weight.whole.stand_in.in_module.requires_grad,
    "set requires_grad": _set_requires_grad,
    "requires_grad_": _set_requires_grad,
    "get grad": lambda weight: weight.whole.gradient() if weight.is_attached else None,
    "set grad": _set_grad,
    "backward": lambda weight, *args, **kwargs: weight.rows().backward(*args, **kwargs),
}
