"""What a module asks of its table, as the client takes it: ids, or bags of them."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from pserver_kernels.arrays import DType, HostArray, Indices, as_ids, real_dtype
from pserver_kernels.bags import Bags, factors_of

Selection: TypeAlias = Indices | Bags


def to_host(tensor: torch.Tensor) -> HostArray:
    """No copy is made of a tensor on the CPU, unless it is a conjugate or negative view, or bfloat16."""
    try:
        return tensor.numpy()  # Much quicker, where it will do.
    except (TypeError, RuntimeError):
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).to_dense().numpy(force=True)


def check_ids(ids: object, subject: str) -> None:
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"{subject} is a {type(ids).__name__}, expected a tensor of integers")
    if ids.is_nested or ids.layout != torch.strided:
        raise TypeError(f"{subject} is a nested or sparse tensor, expected a plain or a jagged one")
    if (dtype := ids.dtype).is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise TypeError(f"{subject} has dtype {dtype}, expected integers")


def host_ids(ids: torch.Tensor, subject: str) -> Indices:
    """They may be the tensor's own memory."""
    check_ids(ids, subject)
    return as_ids(to_host(ids), subject)  # type: ignore[no-any-return]


def ids_of(selection: Selection) -> Indices:
    return selection.ids if isinstance(selection, Bags) else selection


def _shape_of(selection: Selection) -> tuple[int, ...]:
    """The shape of the rows that it gives, less their last axis."""
    return (len(selection),) if isinstance(selection, Bags) else selection.shape


def without_id(bags: Bags, unwanted: int) -> Bags:
    keep = bags.ids != unwanted
    kept_before = np.concatenate([[0], np.cumsum(keep)])
    weights = None if bags.weights is None else bags.weights[keep]
    return Bags(bags.ids[keep], kept_before[bags.bounds[:-1]], weights=weights, mode=bags.mode)


def join(selections: Sequence[Selection], dtype: DType) -> Selection:
    """One selection whose rows are those of each in turn. Plain ids are copied; among bags, each is a bag."""
    if len(selections) == 1:
        return selections[0] if isinstance(selections[0], Bags) else selections[0].copy()
    ids: Indices = np.concatenate([ids_of(each) for each in selections], axis=None)
    if not any(isinstance(each, Bags) for each in selections):
        return ids
    offsets = []
    weights = np.ones(len(ids), real_dtype(dtype))
    start = 0
    for each in selections:
        end = start + ids_of(each).size
        if isinstance(each, Bags):
            offsets.append(start + each.bounds[:-1])
            if len(factors := factors_of(each, weights.dtype)):
                weights[start:end] = factors
        else:
            offsets.append(np.arange(start, end))
        start = end
    return Bags(ids, np.concatenate(offsets), weights=weights)


def split(rows: HostArray, selections: Sequence[Selection]) -> list[HostArray]:
    """Each selection's share of the rows of their `join`, as views."""
    matrix = rows.reshape(-1, rows.shape[-1])
    shares = []
    start = 0
    for shape in map(_shape_of, selections):
        end = start + math.prod(shape)
        share = matrix[start:end]
        shares.append(share if len(shape) == 1 else share.reshape(*shape, matrix.shape[1]))
        start = end
    return shares
