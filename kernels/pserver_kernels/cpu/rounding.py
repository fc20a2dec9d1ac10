"""Stochastic rounding to 16 bits: a number goes to either neighbour, with a chance in proportion to its nearness.

The random bits are a hash of the table's name, the id, the column and the table's step. Logs replay through that
hash, version 1, so it never changes. A number past the largest finite one becomes that one.
"""

from typing import Any

import numpy as np
from numba import types
from xxhash import xxh64_intdigest

from ..arrays import HostArray, Indices
from .ids import GOLDEN, mix
from .jit import I64, NONE, helper, kernel, reads, writes
from .words import Words, narrowing_loop

_U = np.uint64
_FIRST_NAN = 0x7F800001


@kernel(NONE(types.uint64, reads(I64), types.uint64, writes(types.uint32)))
def _seeds(key: Any, ids: Indices, step: Any, out: HostArray) -> None:
    for i in range(len(ids)):
        out[i] = mix(mix(mix(_U(ids[i])) ^ key) + step * GOLDEN) >> _U(32)


def rounding_seeds(table: str, ids: Indices, step: int) -> HostArray:
    """A uint32 for each id, for the table's `step`-th update, counting from 1."""
    out = np.empty(len(ids), np.uint32)
    _seeds(_U(xxh64_intdigest(table.encode())), ids, _U(step), out)
    return out


def _random_16_bits(column: Words, seed: Words) -> Words:
    x = seed + column * 0x9E3779B9
    x = (x ^ x >> 16) * 0x7FEB352D
    return (x ^ x >> 15) * 0x846CA68B >> 16


@narrowing_loop
def _to_bfloat16(bits: Words, column: Words, seed: Words) -> Words:
    size = bits & 0x7FFFFFFF
    half = size.at_most(0x7F7F0000) + _random_16_bits(column, seed) >> 16
    return size.if_below(_FIRST_NAN, half | bits >> 16 & 0x8000, 0x7FC0)


@narrowing_loop
def _to_float16(bits: Words, column: Words, seed: Words) -> Words:
    size, random = bits & 0x7FFFFFFF, _random_16_bits(column, seed)
    normal = (size.at_most(0x477FE000) + 0xC8000000 + (random >> 3)) >> 13
    # Below 2**-14 the halves are evenly spaced, 2**-24 apart.
    tiny = (size.at_most(0x38800000).fixed_point(2.0**40) + random) >> 16
    return size.if_below(_FIRST_NAN, size.if_below(0x38800000, tiny, normal) | bits >> 16 & 0x8000, 0x7E00)


@helper
def round_row(real: Any, brain: bool, width: int, floats: int, halves: int, seed: int) -> None:
    """Fill the halves at one address from the floats of type `real` at another."""
    if brain:
        _to_bfloat16(real, width, (floats, halves), seed)
    else:
        _to_float16(real, width, (floats, halves), seed)
