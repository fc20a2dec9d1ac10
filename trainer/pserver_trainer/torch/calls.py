"""Turns the arguments of an `nn.Embedding` or an `nn.EmbeddingBag` call into a lookup."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from pserver_kernels.arrays import Indices, as_ids
from pserver_kernels.bags import Bags

from .capture import check_eager, may_be_captured
from .lookups import Lookup
from .selections import check_ids, host_ids, to_host, without_id
from .sources import Source


def rows_lookup(
    source: Source, input: torch.Tensor, padding_idx: int | None, scale_grad_by_freq: bool = False
) -> Lookup:
    _check_eager(source, input)
    if is_jagged(input):
        lookup = rows_lookup(source, input.values(), padding_idx, scale_grad_by_freq)
        lookup.finish = functools.partial(_nest, input, lookup.finish)
        return lookup
    if not (scale_grad_by_freq or _is_far_from_host(input)):
        return Lookup(source, _input_ids(source, input), input.device, padding_idx)
    lookup, places = _distinct(source, input, padding_idx)
    if source.table.dtype.kind == "c" and not scale_grad_by_freq:
        lookup.finish = lambda rows: rows[places]
    else:
        lookup.finish = functools.partial(
            nn.functional.embedding, places, scale_grad_by_freq=scale_grad_by_freq
        )
    return lookup


def bags_lookup(
    source: Source,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    *,
    mode: Any,
    include_last_offset: bool,
    padding_idx: int | None,
    scale_grad_by_freq: bool = False,
) -> Lookup:
    _check_eager(source, input)
    subject = source.subject
    if is_jagged(input):
        input, offsets, weights = _unnest(subject, input, weights)
        include_last_offset = True
    if weights is not None:
        _check_weights(source, weights, input, mode)
    needs_each_row = mode == "max" or scale_grad_by_freq
    if needs_each_row or (_is_far_from_host(input) and source.table.dtype.kind != "c"):
        lookup, places = _distinct(source, input, padding_idx)
        padding = np.flatnonzero(lookup.selection == padding_idx).tolist()
        lookup.finish = lambda rows: nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places.dtype),
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
            include_last_offset=include_last_offset,
            padding_idx=padding[0] if padding else None,
        )
        return lookup
    # The gradient of the weights needs each id's row, so then torch does the pooling.
    learned = weights is not None and (weights.requires_grad or weights.is_complex())
    bags = _bags(subject, input, offsets, None if learned else weights, mode, include_last_offset)
    kept = bags if padding_idx is None else without_id(bags, padding_idx)
    if weights is None or not learned:
        return Lookup(source, kept, input.device)
    factors = weights.reshape(-1)
    if padding_idx is not None:
        factors = factors[torch.from_numpy(bags.ids != padding_idx)]
    return Lookup(source, kept.ids, input.device, finish=functools.partial(_pool, kept, factors))


def _check_eager(source: Source, input: torch.Tensor) -> None:
    if may_be_captured(input):
        check_eager(source.subject, input, frozen=not (source.trains and torch.is_grad_enabled()))


def _input_ids(source: Source, input: torch.Tensor) -> Indices:
    try:
        if input.dtype is torch.int64:
            return as_ids(input.numpy())  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError, TypeError):
        pass  # The checks below take longer, and name the cause if there is a fault.
    return host_ids(input, f"{source.subject} input")


def _is_far_from_host(input: object) -> bool:
    return isinstance(input, torch.Tensor) and input.is_cuda and input.numel() > 0


def _distinct(source: Source, input: torch.Tensor, padding_idx: int | None) -> tuple[Lookup, torch.Tensor]:
    """A lookup of each id once, and where each of `input` is in it. Repeats then never leave the input's device."""
    subject = f"{source.subject} input"
    check_ids(input, subject)
    ids, places = torch.unique(input, return_inverse=True)
    return Lookup(source, host_ids(ids, subject), input.device, padding_idx), places


def is_jagged(input: object) -> bool:
    return (
        type(input) is not torch.Tensor and isinstance(input, torch.Tensor) and input.layout == torch.jagged
    )


def _nest(
    ids: Any, finish: Callable[[torch.Tensor], torch.Tensor] | None, rows: torch.Tensor
) -> torch.Tensor:
    rows = finish(rows) if finish else rows
    return torch.nested.nested_tensor_from_jagged(rows, ids.offsets(), ids.lengths(), ids._ragged_idx)


def _unnest(subject: str, ids: Any, weights: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if ids.dim() != 2 or ids.lengths() is not None:
        raise ValueError(
            f"{subject} input is jagged, of shape {tuple(ids.shape)}; expected contiguous bags of ids"
        )
    return ids.values(), ids.offsets(), weights.values() if is_jagged(weights) else weights


def _check_weights(source: Source, weights: object, input: torch.Tensor, mode: str) -> None:
    check_ids(input, f"{source.subject} input")
    subject = f"{source.subject} per_sample_weights"
    if mode != "sum":
        raise ValueError(f"{subject} need mode='sum', but the mode is {mode!r}")
    if not isinstance(weights, torch.Tensor):
        raise TypeError(f"{subject} is a {type(weights).__name__}, expected a tensor")
    if weights.is_complex() and source.table.dtype.kind != "c":
        raise TypeError(f"{subject} are complex, but the table's dtype is {source.table.dtype}")
    if weights.shape != input.shape:
        raise ValueError(
            f"{subject} have shape {tuple(weights.shape)}, expected that of the input, {tuple(input.shape)}"
        )


def _bags(
    subject: str,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: Any,
    include_last_offset: bool,
) -> Bags:
    """They hold copies, since the caller may refill its tensors before the step."""
    ids = host_ids(input, f"{subject} input").copy()
    starts = None if offsets is None else host_ids(offsets, f"{subject} offsets")
    if starts is not None and include_last_offset:
        if starts.ndim != 1 or starts[-1:].tolist() != [ids.size]:
            raise ValueError(
                f"{subject} offsets end with {starts.reshape(-1)[-1:].tolist()}, but with "
                f"include_last_offset they must be a vector that ends with the number of ids, {ids.size}"
            )
        starts = starts[:-1]
    factors = None
    if weights is not None:
        factors = to_host(weights.to("cpu", torch.promote_types(weights.dtype, torch.float32), copy=True))
    try:
        return Bags(ids, starts, weights=factors, mode=mode)
    except ValueError as error:
        raise ValueError(f"{subject} {error}") from None


def _pool(bags: Bags, weights: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    owners = torch.from_numpy(np.repeat(np.arange(len(bags)), np.diff(bags.bounds))).to(rows.device)
    weighted = rows * weights.to(rows.dtype).unsqueeze(1)
    return rows.new_zeros(len(bags), rows.shape[1]).index_add(0, owners, weighted)
