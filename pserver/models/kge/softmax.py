"""Softmax cross-entropy of queries against every row of a table, without the (queries, rows) array.

Scores are made a tile at a time, and used while they are in the cache. A tile has a column for each query, so
the inner loops vectorise without reordering a sum.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from pserver.models.arrays import Array
from pserver.models.kge.jit import kernel

_TILE_ROWS, _TILE_QUERIES = 1024, 128

# Lower scores count as this one. They weigh nothing beside the highest, and would make slow subnormal numbers.
_FLOOR = np.float32(-50)
_LOG2_E = np.float32(math.log2(math.e))
# ln 2 in two parts, of which the first has so few bits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = np.float32(355 / 512), np.float32(math.log(2) - 355 / 512)
# Adding this rounds to a whole number n, and leaves n + 127, the exponent field of 2ⁿ, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_C0, _C1, _C2, _C3, _C4, _C5, _C6 = (np.float32(1 / math.factorial(k)) for k in range(7))


def cross_entropy(queries: Array, rows: Array, targets: Array) -> tuple[float, Array, Array]:
    """Return Σᵢ -ln(softmax(rows @ queries[i])[targets[i]]) and its gradients for `queries` and `rows`.

    Both are float32 matrices of one width.
    """
    answers = rows[targets]
    loss = -float(np.sum(queries * answers, dtype=np.float64))
    for_queries, for_rows = -answers, np.zeros_like(rows)
    np.subtract.at(for_rows, targets, queries)
    scratch = np.empty(len(rows) * min(len(queries), _TILE_QUERIES), np.float32)
    for block in _slices(len(queries), _TILE_QUERIES):
        loss += _add_log_sums(queries[block], rows, scratch, for_queries[block], for_rows)
    return loss, for_queries, for_rows


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _add_log_sums(queries: Array, rows: Array, scratch: Array, for_queries: Array, for_rows: Array) -> float:
    """Return Σᵢ ln(Σ exp(rows @ queries[i])), and add its gradients to the last two arguments."""
    tiles = _slices(len(rows), _TILE_ROWS)
    powers = scratch[: len(rows) * len(queries)].reshape(len(rows), len(queries))
    peaks, sums = np.empty((2, len(tiles), len(queries)), np.float32)
    weighted_rows = np.empty((len(tiles), *queries.shape), np.float32)
    for t, tile in enumerate(tiles):
        np.matmul(rows[tile], queries.T, out=powers[tile])
        _exponentiate(powers[tile], peaks[t], sums[t])
        np.matmul(powers[tile].T, rows[tile], out=weighted_rows[t])

    # Each tile was shifted by its own peaks; `shares` turns its powers into probabilities.
    highest = peaks.max(axis=0)
    shares = np.exp(np.maximum(peaks - highest, _FLOOR))
    totals = (shares * sums).sum(axis=0)
    shares /= totals
    for_queries += (shares[:, :, None] * weighted_rows).sum(axis=0)
    for t, tile in enumerate(tiles):
        for_rows[tile] += powers[tile] @ (shares[t, :, None] * queries)
    return float(np.sum(highest + np.log(totals), dtype=np.float64))


# Fused multiply-adds are allowed: like BLAS's, these bits need only be the same on one kind of machine.
@numba.njit(fastmath={"contract"}, forceinline=True)  # type: ignore[untyped-decorator]
def _exp(x: Any) -> Any:
    """exp(x) for x ≤ 0 as 2ⁿ·exp(r), within 3 parts in 10⁷. Unlike libm's, it vectorises. A NaN stays one."""
    x = _FLOOR if x < _FLOOR else x
    rounded = np.float32(x * _LOG2_E + _ROUNDER)
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    square = r * r
    series = (_C0 + r * _C1) + square * ((_C2 + r * _C3) + square * ((_C4 + r * _C5) + square * _C6))
    return series * np.int32(rounded.view(np.int32) << 23).view(np.float32)


@kernel
def _exponentiate(scores: Array, peaks: Array, sums: Array) -> None:
    """Replace each score by exp(score - its column's peak), and write the columns' peaks and sums."""
    for j in range(scores.shape[1]):
        peaks[j], sums[j] = scores[0, j], 0
    for i in range(scores.shape[0]):
        for j in range(scores.shape[1]):
            peaks[j] = np.maximum(peaks[j], scores[i, j])
    for i in range(scores.shape[0]):
        for j in range(scores.shape[1]):
            power = _exp(scores[i, j] - peaks[j])
            scores[i, j] = power
            sums[j] += power
