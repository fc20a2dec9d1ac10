"""RotatE's distance between every pair of complex rows, without the (rows, rows, width) array.

The inner loops run across rows of a transposed operand, so they vectorise without reordering a sum.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pserver.models.arrays import Array
from pserver.models.kge.jit import kernel


def distances(a: Array, b: Array) -> Array:
    """Return d[i, j] = Σₖ |a[i, k] - b[j, k]|."""
    out = np.zeros((len(a), len(b)), a.real.dtype)
    _add_distances(*_planes(a), *_planes(b), out)
    return out


def distances_gradient(a: Array, b: Array, upstream: Array) -> Array:
    """Return the gradient of `distances(a, b)` with respect to `a`; it is zero where two values meet."""
    x, y = _planes(a)
    dx, dy = np.zeros_like(x), np.zeros_like(y)
    weights = np.ascontiguousarray(upstream.T, x.dtype)
    _add_gradient(x, y, *_planes(b), weights, np.finfo(x.dtype).tiny, dx, dy)
    return (dx + 1j * dy).T


def _planes(z: Array) -> tuple[Array, Array]:
    return np.ascontiguousarray(z.real.T), np.ascontiguousarray(z.imag.T)


@kernel
def _add_distances(ax: Array, ay: Array, bx: Array, by: Array, out: Array) -> None:
    for k in range(ax.shape[0]):
        for i in range(ax.shape[1]):
            x, y = ax[k, i], ay[k, i]
            for j in range(bx.shape[1]):
                u, v = x - bx[k, j], y - by[k, j]
                out[i, j] += np.sqrt(u * u + v * v)


@kernel
def _add_gradient(
    ax: Array, ay: Array, bx: Array, by: Array, weights: Array, tiny: Any, dx: Array, dy: Array
) -> None:
    for k in range(ax.shape[0]):
        for j in range(bx.shape[1]):
            x, y = bx[k, j], by[k, j]
            for i in range(ax.shape[1]):
                u, v = ax[k, i] - x, ay[k, i] - y
                factor = weights[j, i] / np.sqrt(u * u + v * v + tiny)
                dx[k, i] += factor * u
                dy[k, i] += factor * v
