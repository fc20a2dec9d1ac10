"""The rows that have the largest inner products with some queries.

A score is the sum of the products in float64, from the first column to the last. BLAS adds in an order of its own, so
its estimates only rule out the rows that cannot be among the best whatever its error. The others are scored here.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .jit import FLOATS, I64, NONE, helper, kernel, reads, writes

_F64 = types.float64
_TILE = 1 << 19
"""The estimates that exist at once."""
_RUN = 64
"""So many rows are ruled out together, in a loop without branches."""


class Candidates(NamedTuple):
    """For each query in turn, `counts` of the ids and their scores, in no set order."""

    counts: Indices
    ids: Indices
    scores: HostArray


def best_rows(ids: Indices, rows: HostArray, queries: HostArray, floors: HostArray, k: int) -> Candidates:
    """Each float64 query's best `k` rows, less those that score below its floor. Both are matrices of components.

    Ties go to the lower id. A score that is NaN is the worst, and passes only a floor of minus infinity.
    """
    k = min(k, len(ids))
    counts = np.zeros(len(queries), np.int64)
    best_ids, best_scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
    step = max(1, _TILE // len(queries) // _RUN) * _RUN
    space = np.empty(len(queries) * min(step, len(ids)), rows.dtype)
    with np.errstate(all="ignore"):
        rounded, bounds = queries.astype(rows.dtype), _error_bounds(queries, rows)
        for start in range(0, len(ids) if k else 0, step):
            some_ids, some = ids[start : start + step], rows[start : start + step]
            estimates = space[: len(queries) * len(some)].reshape(len(queries), len(some))
            np.matmul(rounded, some.T, out=estimates)
            peaks, run_peaks = _peaks(some)
            _select(
                some_ids,
                some,
                peaks,
                run_peaks,
                estimates,
                queries,
                bounds,
                floors,
                counts,
                best_ids,
                best_scores,
            )
    filled = np.arange(k) < counts[:, None]
    return Candidates(counts, best_ids[filled], best_scores[filled])


def _error_bounds(queries: HostArray, rows: HostArray) -> HostArray:
    """For each query, `(slope, offset, limit, size)`. A row's peak is the largest magnitude among its components.

    If the peak is below `limit`, nothing overflows, and estimate and score differ by at most `slope * peak + offset`.
    That holds for any order of the sum, with fused multiply-adds or without, and if subnormal numbers become zero.
    """
    width, number = rows.shape[1], np.finfo(rows.dtype)
    tiny, large = float(number.tiny), float(number.max) / 4
    # The products' magnitudes add up to at most `size * peak`. A product is rounded at most `width` times in the
    # score, and once more in the estimate. The rest of the allowance is for the rounding of the bound itself.
    size = np.abs(queries).sum(axis=1)
    relative = 1.01 * math.expm1((width + 4) * (float(number.eps) + math.ulp(1.0)) / 2)
    underflow = 2 * (1 + relative) * tiny
    limit = np.where(size < large, large / (1 + relative) / size, 0)
    return np.stack(
        [relative * size + underflow * width, underflow * (size + 4 * width), limit, size], axis=1
    )


def _peaks(rows: HostArray) -> tuple[HostArray, HostArray]:
    """Those of the rows and of the runs. Without their signs, floats compare as their bits do, with NaN on top."""
    bits = rows.view(f"i{rows.itemsize}")
    peaks, run_peaks = np.empty(len(rows), bits.dtype), np.zeros(-(-len(rows) // _RUN), bits.dtype)
    _largest_bits(bits, np.iinfo(bits.dtype).max, peaks, run_peaks)
    return peaks.view(rows.dtype), run_peaks.view(rows.dtype)


@kernel(*[NONE(reads(bits, 2), bits, writes(bits), writes(bits)) for bits in (types.int32, I64)])
def _largest_bits(bits: HostArray, mask: int, peaks: HostArray, run_peaks: HostArray) -> None:
    for row in range(len(bits)):
        peak = 0
        for column in range(bits.shape[1]):
            peak = max(peak, bits[row, column] & mask)
        peaks[row] = peak
        run_peaks[row // _RUN] = max(run_peaks[row // _RUN], peak)


@helper
def _is_worse(score: float, key: int, other_score: float, other_key: int) -> bool:
    if math.isnan(score):
        return not math.isnan(other_score) or key > other_key
    return score < other_score or (score == other_score and key > other_key)


@helper
def _offer(ids: Indices, scores: HostArray, count: int, key: int, score: float) -> int:
    """Add to a heap that has its worst entry first, or replace that one if the heap is full. Returns the new count."""
    if count < len(ids):
        at = count
        while at and _is_worse(score, key, scores[(at - 1) // 2], ids[(at - 1) // 2]):
            ids[at], scores[at] = ids[(at - 1) // 2], scores[(at - 1) // 2]
            at = (at - 1) // 2
        ids[at], scores[at] = key, score
        return count + 1
    if _is_worse(score, key, scores[0], ids[0]):
        return count
    at = 0
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and _is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child]):
            child += 1
        if _is_worse(score, key, scores[child], ids[child]):
            break
        ids[at], scores[at] = ids[child], scores[child]
        at = child
    ids[at], scores[at] = key, score
    return count


@helper
def _all_below(estimates: HostArray, margin: float, bar: float) -> bool:
    reaching = 0
    for place in range(len(estimates)):
        reaching += estimates[place] + margin >= bar
    return reaching == 0


@helper
def _score(query: HostArray, row: HostArray) -> float:
    total = 0.0
    for column in range(len(row)):
        total += query[column] * row[column]
    return math.nan if math.isnan(total) else total  # Machines differ in the bits of the NaN that they make.


@kernel(
    *[
        NONE(
            *(reads(I64), reads(real, 2), reads(real), reads(real), reads(real, 2)),
            *(reads(_F64, 2), reads(_F64, 2), reads(_F64), writes(I64), writes(I64, 2), writes(_F64, 2)),
        )
        for real in FLOATS
    ]
)
def _select(
    ids: Indices,
    rows: HostArray,
    peaks: HostArray,
    run_peaks: HostArray,
    estimates: HostArray,
    queries: HostArray,
    bounds: HostArray,
    floors: HostArray,
    counts: Indices,
    best_ids: Indices,
    best_scores: HostArray,
) -> None:
    """Offer each query's heap the rows that may reach its bar: its floor, or the worst score of a full heap."""
    k = best_ids.shape[1]
    for q in range(len(queries)):
        slope, offset, limit, size = bounds[q, 0], bounds[q, 1], bounds[q, 2], bounds[q, 3]
        count, bar = counts[q], floors[q]
        if count == k and best_scores[q, 0] > bar:
            bar = best_scores[q, 0]
        for run in range(len(run_peaks)):
            start, stop, peak = run * _RUN, min((run + 1) * _RUN, len(ids)), run_peaks[run]
            if peak < limit and _all_below(estimates[q, start:stop], slope * peak + offset, bar):
                continue
            for row in range(start, stop):
                peak = peaks[row]
                if peak < limit and estimates[q, row] + (slope * peak + offset) < bar:
                    continue
                # Zeros tie in masses, which no estimate can rule out.
                is_zero = peak == 0 or (size == 0 and peak < math.inf)
                score = 0.0 if is_zero else _score(queries[q], rows[row])
                if score >= bar or bar == -math.inf:
                    count = _offer(best_ids[q], best_scores[q], count, ids[row], score)
                    if count == k and best_scores[q, 0] > bar:
                        bar = best_scores[q, 0]
        counts[q] = count
