"""A row's first values: a pure function of (key, id, column).

Stored tables depend on this function, version 1, so it never changes. It uses only operations that IEEE 754
rounds exactly, and no maths library, so every machine and device gets the same bits.
"""

import math
from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from ..rules import Distribution, FirstValues
from .ids import GOLDEN, mix
from .jit import I64, NONE, helper, kernel, reads, writes

_U = np.uint64
_NORMAL = int(Distribution.NORMAL)
_LN2 = 0.6931471805599453
_ATANH = tuple(1 / n for n in (15, 13, 11, 9, 7, 5, 3, 1))
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in (15, 13, 11, 9, 7, 5, 3, 1))
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_BATCH = 1 << 14


@helper
def _series(terms: Any, x: float) -> float:
    """`x` times a polynomial in `x * x`, by Horner's rule."""
    square = x * x
    high = ((terms[0] * square + terms[1]) * square + terms[2]) * square + terms[3]
    return x * ((((high * square + terms[4]) * square + terms[5]) * square + terms[6]) * square + terms[7])  # type: ignore[no-any-return]


@helper
def _unit(bits: Any) -> Any:
    """The low 32 bits as a number strictly between 0 and 1."""
    return (np.float64(np.int32(bits ^ _U(1 << 31))) + (2.0**31 + 0.5)) * 2.0**-32


@helper
def _normal(bits: Any) -> Any:
    """Box and Muller's transform of the two halves of `bits`."""
    raw = np.float64(_unit(bits >> _U(32))).view(np.int64)
    exponent = (raw - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(raw - (exponent << 52)).view(np.float64)
    log = np.float64(np.int32(exponent)) * _LN2 + 2.0 * _series(_ATANH, (mantissa - 1.0) / (mantissa + 1.0))
    return math.sqrt(-2.0 * log) * _series(_SINE, (_unit(bits) - 0.5) * math.pi)


@kernel(
    NONE(reads(I64), I64, I64, I64, types.float64, types.float64, writes(types.uint64), writes(types.float64))
)
def _draw(
    ids: Indices, width: int, distribution: int, key: int, offset: float, spread: float, bits: Any, out: Any
) -> None:
    for i in range(len(ids)):
        row = mix(mix(_U(ids[i])) ^ _U(key))
        for column in range(width):
            bits[_U(i * width + column)] = mix(row + _U(column + 1) * GOLDEN)
    if distribution == _NORMAL:
        for k in range(len(ids) * width):
            out[k] = offset + spread * _normal(bits[k])
    else:
        for k in range(len(ids) * width):
            out[k] = offset + spread * (np.float64(np.int64(bits[k] >> _U(11))) * 2.0**-53)


def fill_first_values(first: FirstValues, ids: Indices, out: HostArray) -> None:
    """Write each id's first values into its row of the real matrix `out`, which may be strided."""
    if first.distribution == Distribution.ZEROS:
        out[...] = 0
        return
    width = out.shape[1]
    rows = max(1, min(len(ids), _BATCH // width))
    bits, drawn = np.empty(rows * width, np.uint64), np.empty(rows * width)
    for start in range(0, len(ids), rows):
        batch = ids[start : start + rows]
        _draw(batch, width, int(first.distribution), first.key, first.offset, first.spread, bits, drawn)
        out[start : start + rows] = drawn[: len(batch) * width].reshape(-1, width)
