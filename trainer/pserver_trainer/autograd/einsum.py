"""`einsum` on the tape, with stretched axes and diagonals."""

from __future__ import annotations

from functools import partial

import numpy as np

from pserver_trainer.autograd.contraction import Labelled, contract
from pserver_trainer.autograd.equation import parse
from pserver_trainer.autograd.tensor import Array, Operand, Tensor, as_tensor, record


def einsum(equation: str, *operands: Operand) -> Tensor:
    """Einstein summation, in NumPy's notation. An axis of size 1 stretches to match its label elsewhere."""
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation is a {type(equation).__name__}, expected a str")
    inputs = [as_tensor(x) for x in operands]
    parsed = parse(equation, tuple(x.value.shape for x in inputs))
    dtype = np.result_type(*(x.value.dtype for x in inputs))
    views = [
        _plain_view(term, x.value.astype(dtype, copy=False), parsed.sizes)
        for term, x in zip(parsed.terms, inputs, strict=True)
    ]

    def gradient(k: int, upstream: Array) -> Array:
        others = [(labels, array.conj()) for labels, array in views[:k] + views[k + 1 :]]
        others.append((parsed.output, upstream))
        own, shape = views[k][0], inputs[k].value.shape
        # A stretched axis has no label in `own`, so the contraction sums over it.
        shared = "".join(x for x in own if any(x in labels for labels, _ in others))
        part = contract(others, shared).reshape([parsed.sizes[x] if x in shared else 1 for x in own])
        if len(own) == len(shape):
            return np.broadcast_to(part, shape)
        whole = np.zeros(shape, dtype)
        _plain_view(parsed.terms[k], whole, parsed.sizes)[1][...] = part
        return whole

    edges = [(x, partial(gradient, k)) for k, x in enumerate(inputs)]
    return record("einsum", contract(views, parsed.output), *edges)


def _plain_view(term: str, array: Array, sizes: dict[str, int]) -> Labelled:
    """View `array` without its stretched axes, and along the diagonal of each repeated label."""
    stretched = tuple(axis for axis, x in enumerate(term) if array.shape[axis] != sizes[x])
    term = "".join(x for axis, x in enumerate(term) if axis not in stretched)
    array = array.squeeze(stretched)
    labels = "".join(dict.fromkeys(term))
    return labels, array if labels == term else np.einsum(f"{term}->{labels}", array)
