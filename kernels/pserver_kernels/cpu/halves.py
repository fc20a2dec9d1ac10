"""float16 and bfloat16, held as uint16, to and from float32. Rounding is to nearest, ties to even."""

from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from .blocks import locate, look_ahead, start_of
from .jit import FLOATS, I64, NONE, helper, kernel, reads, writes
from .words import Words, widening_loop

_U = np.uint32


@kernel(NONE(reads(types.uint32), types.boolean, writes(types.uint16)))
def _narrow(bits: HostArray, brain: bool, out: HostArray) -> None:
    if brain:
        for i in range(len(bits)):
            x = bits[i]
            rounded = _U(x + _U(0x7FFF) + _U(_U(x >> _U(16)) & _U(1))) >> _U(16)
            out[i] = _U(0x7FC0) if _U(x & _U(0x7FFFFFFF)) > _U(0x7F800000) else _U(rounded)
        return
    for i in range(len(bits)):
        x = _U(bits[i] & _U(0x7FFFFFFF))
        # Adding 0.5 makes the hardware round a subnormal half into the low bits.
        tiny = _U(np.float32(x.view(np.float32) + np.float32(0.5)).view(np.uint32) - _U(0x3F000000))
        normal = _U(_U(x + _U(0xC8000FFF) + _U(_U(x >> _U(13)) & _U(1))) >> _U(13))
        huge = _U(0x7E00) if x > _U(0x7F800000) else _U(0x7C00)
        half = huge if x >= _U(0x47800000) else tiny if x < _U(0x38800000) else normal
        out[i] = half | _U(_U(bits[i] >> _U(16)) & _U(0x8000))


@widening_loop
def _widen_bfloat16(half: Words) -> Words:
    return half << 16


@widening_loop
def _widen_float16(half: Words) -> Words:
    x = (half & 0x7FFF) << 13
    tiny = (x + 0x38800000).float_minus(2.0**-14)
    wide = x.if_below(0x0F800000, x + 0x38000000, x | 0x7F800000)
    return x.if_below(0x00800000, tiny, wide) | (half & 0x8000) << 16


@helper
def widen_row(real: Any, brain: bool, width: int, floats: int, halves: int) -> None:
    """Fill the floats of type `real` at one address from the halves at another."""
    if brain:
        _widen_bfloat16(real, width, (floats, halves), 0)
    else:
        _widen_float16(real, width, (floats, halves), 0)


@kernel(NONE(reads(types.uint16), types.boolean, writes(types.float32)))
def _widen(halves: HostArray, brain: bool, out: HostArray) -> None:
    widen_row(np.float32, brain, len(halves), start_of(out), start_of(halves))


@kernel(*(I64(reads(I64), types.boolean, reads(I64), writes(T, 2)) for T in FLOATS))
def gather_widened(block_table: Indices, brain: bool, slots: Indices, out: HostArray) -> int:
    """As `blocks.gather`, from rows of halves."""
    width, skipped = out.shape[1], 0
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, 2 * width)
        if slots[i] >= 0:
            target = start_of(out) + i * width * out.itemsize
            widen_row(out.dtype.type, brain, width, target, locate(block_table, slots[i]))
        else:
            skipped += 1
    return skipped


def narrow(values: HostArray, out: HostArray, *, brain: bool) -> bool:
    """Round real `values` into the uint16 array `out`. Returns whether every result is finite."""
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(values, np.float32)
    _narrow(single.reshape(-1).view(np.uint32), brain, out.reshape(-1))
    return not out.size or bool((out & 0x7FFF).max() < (0x7F80 if brain else 0x7C00))


def widen(halves: HostArray, *, brain: bool) -> HostArray:
    out = np.empty(halves.shape, np.float32)
    _widen(np.ascontiguousarray(halves).reshape(-1), brain, out.reshape(-1))
    return out
