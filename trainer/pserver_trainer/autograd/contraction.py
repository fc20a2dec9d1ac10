"""Contraction of labelled arrays, two at a time, through `matmul` and so through BLAS.

`numpy.einsum` alone plans again on every call, and before NumPy 2.4 keeps batched products from BLAS.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pserver_trainer.autograd.equation import Shape
from pserver_trainer.autograd.tensor import Array

# One distinct label an axis. Arrays that share a label agree on its size.
Labelled = tuple[str, Array]


def contract(operands: Sequence[Labelled], output: str) -> Array:
    """Multiply the operands and sum over the labels that `output` lacks. The result may be a view."""
    pending = list(operands)
    while len(pending) > 1:
        i, j = _next_pair(tuple((labels, array.shape) for labels, array in pending), output)
        right, left = pending.pop(j), pending.pop(i)
        pending.append(_contract_pair(left, right, output + "".join(labels for labels, _ in pending)))
    return _arrange(pending[0], output)


@lru_cache(maxsize=1024)
def _next_pair(operands: tuple[tuple[str, Shape], ...], output: str) -> tuple[int, int]:
    equation = ",".join(labels for labels, _ in operands) + "->" + output
    blanks = [np.broadcast_to(0.0, shape) for _, shape in operands]
    path, _ = np.einsum_path(equation, *blanks, optimize=("greedy", 2**62))
    i, j = sorted(path[1])[:2]
    return i, j


def _arrange(operand: Labelled, output: str) -> Array:
    labels, array = operand
    return array if labels == output else np.asarray(np.einsum(f"{labels}->{output}", array))


def _contract_pair(left: Labelled, right: Labelled, needed: str) -> Labelled:
    (a_labels, a), (b_labels, b) = left, right
    batch = "".join(x for x in a_labels if x in b_labels and x in needed)
    inner = "".join(x for x in a_labels if x in b_labels and x not in needed)
    rows = "".join(x for x in a_labels if x not in b_labels and x in needed)
    columns = "".join(x for x in b_labels if x not in a_labels and x in needed)
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))

    def stacked(operand: Labelled, *groups: str) -> Array:
        shape = [math.prod(sizes[x] for x in group) for group in groups]
        return _arrange(operand, "".join(groups)).reshape(shape)

    a, b = stacked(left, batch, rows, inner), stacked(right, batch, inner, columns)
    product = a @ b if inner else a * b
    labels = batch + rows + columns
    return labels, product.reshape([sizes[x] for x in labels])
