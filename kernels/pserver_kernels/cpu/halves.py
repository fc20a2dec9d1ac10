"""float16 and bfloat16, held as uint16, to and from float32. Rounding is to nearest, ties to even."""

import numpy as np
from numba import types

from ..arrays import HostArray
from .jit import NONE, kernel, reads, writes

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


@kernel(NONE(reads(types.uint16), types.boolean, writes(types.uint32)))
def _widen(halves: HostArray, brain: bool, out: HostArray) -> None:
    if brain:
        for i in range(len(halves)):
            out[i] = _U(halves[i]) << _U(16)
        return
    for i in range(len(halves)):
        x = _U(_U(halves[i] & _U(0x7FFF)) << _U(13))
        tiny = np.float32(_U(x + _U(0x38800000)).view(np.float32) - np.float32(2.0**-14)).view(np.uint32)
        wide = _U(x | _U(0x7F800000)) if x >= _U(0x0F800000) else _U(x + _U(0x38000000))
        out[i] = (tiny if x < _U(0x00800000) else wide) | _U(_U(halves[i] & _U(0x8000)) << _U(16))


def narrow(values: HostArray, out: HostArray, *, brain: bool) -> bool:
    """Round real `values` into the uint16 array `out`. Returns whether every result is finite."""
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(values, np.float32)
    _narrow(single.reshape(-1).view(np.uint32), brain, out.reshape(-1))
    return not out.size or bool((out & 0x7FFF).max() < (0x7F80 if brain else 0x7C00))


def widen(halves: HostArray, *, brain: bool) -> HostArray:
    out = np.empty(halves.shape, np.float32)
    _widen(halves.reshape(-1), brain, out.reshape(-1).view(np.uint32))
    return out
