"""Contraction of labelled arrays, two at a time, through `matmul` and so through BLAS.

`numpy.einsum` alone plans again on every call, and in older releases keeps batched products from BLAS.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pserver_trainer.autograd.equation import Shape
from pserver_trainer.autograd.tensor import Array

# One distinct label an axis. Arrays that share a label agree on its size.
Labelled = tuple[str, Array]


class _Product(NamedTuple):
    """One `matmul`: which operands it takes, and each one's labels and shape as a stack of matrices."""

    operands: tuple[int, int]
    orders: tuple[str, str]
    stacks: tuple[Shape, Shape]
    labels: str
    shape: Shape


def contract(operands: Sequence[Labelled], output: str) -> Array:
    """Multiply the operands and sum over the labels that `output` lacks. The result may be a view."""
    pending = list(operands)
    while len(pending) > 1:
        plan = _next_product(tuple((labels, array.shape) for labels, array in pending), output)
        a, b = (
            _arrange(pending[k], order).reshape(stack)
            for k, order, stack in zip(plan.operands, plan.orders, plan.stacks, strict=True)
        )
        product = a * b if a.shape[2] == 1 else a @ b
        pending = [operand for k, operand in enumerate(pending) if k not in plan.operands]
        pending.append((plan.labels, product.reshape(plan.shape)))
    return _arrange(pending[0], output)


def _arrange(operand: Labelled, output: str) -> Array:
    labels, array = operand
    return array if labels == output else np.asarray(np.einsum(f"{labels}->{output}", array))


@lru_cache(maxsize=1024)
def _next_product(operands: tuple[tuple[str, Shape], ...], output: str) -> _Product:
    terms = [labels for labels, _ in operands]
    blanks = [np.broadcast_to(0.0, shape) for _, shape in operands]
    path, _ = np.einsum_path(",".join(terms) + "->" + output, *blanks, optimize=("greedy", 2**62))
    i, j = path[1][:2]
    # The side that has the output's first label goes left, which spares a transposed result.
    if output[:1] not in terms[i]:
        i, j = j, i
    needed = output + "".join(term for k, term in enumerate(terms) if k not in (i, j))
    left, right = terms[i], terms[j]
    batch = "".join(x for x in left if x in right and x in needed)
    inner = "".join(x for x in left if x in right and x not in needed)
    rows = "".join(x for x in left if x not in right and x in needed)
    columns = "".join(x for x in right if x not in left and x in needed)
    sizes = dict(zip(left + right, operands[i][1] + operands[j][1], strict=True))

    def shape(*groups: str) -> Shape:
        return tuple(math.prod(sizes[x] for x in group) for group in groups)

    orders = (batch + rows + inner, batch + inner + columns)
    stacks = (shape(batch, rows, inner), shape(batch, inner, columns))
    return _Product((i, j), orders, stacks, batch + rows + columns, shape(*batch, *rows, *columns))
