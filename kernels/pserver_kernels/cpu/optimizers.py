"""The optimizer updates. Each formula gets the row `p`, its state and the summed gradient `g`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..arrays import HostArray, Indices
from ..rules import Coefficients, Rule, Storage
from .blocks import locate, look_ahead, start_of
from .halves import widen_row
from .jit import FLOATS, I64, NONE, helper, kernel, reads, writes
from .rounding import round_row
from .simd import Simd, pointer, row_loop, sums_of_squares


def _rule(formula: Callable[..., list[Simd]]) -> Any:
    """A row loop that decays the row and scales the gradient before it applies `formula`."""

    def prepared(numbers: list[Any], p: Simd, *rest: Simd) -> list[Simd]:
        c: Any = Coefficients(*numbers[:-1])
        return formula(c, numbers[-1], p * c.keep, *rest[:-1], rest[-1] * c.scale)

    return row_loop(prepared)


@_rule
def _sgd(c: Any, _: Simd, p: Simd, g: Simd) -> list[Simd]:
    return [p - c.rate * g]


@_rule
def _momentum(c: Any, _: Simd, p: Simd, u: Simd, g: Simd) -> list[Simd]:
    u = c.beta1 * u + g
    return [p - c.rate * u, u]


@_rule
def _adagrad(c: Any, _: Simd, p: Simd, s: Simd, g: Simd) -> list[Simd]:
    s = s + g * g
    return [p - c.rate * g / (s.sqrt() + c.eps), s]


@_rule
def _divided_step(c: Any, denominator: Simd, p: Simd, g: Simd) -> list[Simd]:
    return [p - c.rate * g / denominator]


@_rule
def _adam(c: Any, _: Simd, p: Simd, m: Simd, v: Simd, g: Simd) -> list[Simd]:
    m = c.beta1 * m + c.rest1 * g
    v = c.beta2 * v + c.rest2 * (g * g)
    return [p - c.rate * m / (v.sqrt() + c.eps), m, v]


def _ftrl_weight(c: Any, n: Simd, z: Simd) -> Simd:
    """The weight that FTRL's state stands for at this rate."""
    return abs(z).if_at_most(c.l1, z.constant(0.0), (c.l1.with_sign_of(z) - z) / _ftrl_divisor(c, n))


def _ftrl_divisor(c: Any, n: Simd) -> Simd:
    divisor: Simd = n.sqrt() / c.rate + c.twice_l2
    return divisor


def _ftrl_matching_z(c: Any, p: Simd, n: Simd, z: Simd) -> Simd:
    """A `z` that stands for `p`. The stored one does not after a new rate, an assign or a decay."""
    zero = p.constant(0.0)
    derived = zero - (p * _ftrl_divisor(c, n) + c.l1.with_sign_of(p))
    derived = abs(p).if_at_most(zero, c.l1.with_sign_of(z), derived)
    matching = abs(_ftrl_weight(c, n, z) - p).if_at_most(zero, z, derived)
    # A zero z has no history. It leaves out l1 and l2, so that they act on first values and can make them zero.
    return abs(z).if_at_most(zero, zero - p * (n.sqrt() / c.rate), matching)


def _ftrl_advance(c: Any, largest: Simd, p: Simd, n: Simd, z: Simd, g: Simd) -> tuple[Simd, Simd]:
    """The next `n` and `z`."""
    # An infinite n would make the next difference of roots NaN, so it stops at the largest finite number.
    grown = n + g * g
    grown = grown.if_at_most(largest, grown, largest)
    return grown, z + (g - p * (grown.sqrt() - n.sqrt()) / c.rate)


@_rule
def _ftrl(c: Any, largest: Simd, p: Simd, n: Simd, z: Simd, g: Simd) -> list[Simd]:
    zero = p.constant(0.0)
    n, z = _ftrl_advance(c, largest, p, n, _ftrl_matching_z(c, p, n, z), g)

    def if_usable(then: Simd, otherwise: Simd) -> Simd:
        """`z` cannot stand for a weight before any gradient has come, or if it has overflowed."""
        return n.if_at_most(zero, otherwise, abs(z).if_at_most(largest, then, otherwise))

    return [if_usable(_ftrl_weight(c, n, z), p), n, if_usable(z, zero)]


@_rule
def _ftrl_of_format_1(c: Any, largest: Simd, p: Simd, n: Simd, z: Simd, g: Simd) -> list[Simd]:
    """Stored logs depend on these bits, so neither this nor the functions that it calls may change."""
    zero = p.constant(0.0)
    n, z = _ftrl_advance(c, largest, p, n, z, g)
    # The divisor is zero only where g * g underflowed and there is no l2.
    return [_ftrl_divisor(c, n).if_at_most(zero, zero, _ftrl_weight(c, n, z)), n, z]


@_rule
def _rowwise_adam(c: Any, denominator: Simd, p: Simd, m: Simd, g: Simd) -> list[Simd]:
    m = c.beta1 * m + c.rest1 * g
    return [p - c.rate * m / denominator, m]


@helper
def _mean_square(real: Any, width: int, gradient: int, scale: Any) -> Any:
    """Column `c` is added to the sum number `c % 8`, and those are added in pairs, so that they can share a vector."""
    row, whole = pointer(gradient, real), width & -8
    s0, s1, s2, s3, s4, s5, s6, s7 = sums_of_squares(gradient, whole, scale)
    if whole < width:
        s0 += _square(row, whole, width, scale)
        s1 += _square(row, whole + 1, width, scale)
        s2 += _square(row, whole + 2, width, scale)
        s3 += _square(row, whole + 3, width, scale)
        s4 += _square(row, whole + 4, width, scale)
        s5 += _square(row, whole + 5, width, scale)
        s6 += _square(row, whole + 6, width, scale)
    return (((s0 + s1) + (s2 + s3)) + ((s4 + s5) + (s6 + s7))) / real(width)


@helper
def _square(row: Any, column: int, width: int, scale: Any) -> Any:
    scaled = row[column] * scale if column < width else scale - scale
    return scaled * scaled


_SGD, _MOMENTUM, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM, _FTRL, _ROWWISE_ADAM, _ = map(int, Rule)
_BFLOAT16 = int(Storage.BFLOAT16)


@helper
def _update_row(real: Any, rule: int, k: Any, width: int, p: int, state: int, g: int) -> None:
    """`k` are the Coefficients. The last three are the addresses of the values, the state and the gradient."""
    scale, eps, beta2, rest2, format_1 = k[0], k[3], k[5], k[7], k[10]
    largest = np.finfo(real).max
    c, second = (*k, largest), state + width * (np.finfo(real).bits // 8)
    if rule == _SGD:
        _sgd(c, width, (p, g))
    elif rule == _MOMENTUM:
        _momentum(c, width, (p, state, g))
    elif rule == _ADAGRAD:
        _adagrad(c, width, (p, state, g))
    elif rule == _ADAM:
        _adam(c, width, (p, state, second, g))
    elif rule == _FTRL and format_1:
        _ftrl_of_format_1(c, width, (p, state, second, g))
    elif rule == _FTRL:
        _ftrl(c, width, (p, state, second, g))
    elif rule == _ROWWISE_ADAGRAD:
        squares = real(0)
        for column in range(width):
            scaled = pointer(g, real)[column] * scale
            squares += scaled * scaled
        s = pointer(state, real)
        s[0] += squares / real(width)
        _divided_step((*k, np.sqrt(s[0]) + eps), width, (p, g))
    else:
        v = pointer(second if rule == _ROWWISE_ADAM else state, real)
        mean = beta2 * v[0] + rest2 * _mean_square(real, width, g, scale)
        # An infinite v would never decay. A loaded one times a beta2 of zero is NaN, which `min` would keep.
        v[0] = mean if mean <= largest else largest
        if rule == _ROWWISE_ADAM:
            _rowwise_adam((*k, np.sqrt(v[0]) + eps), width, (p, state, g))
        else:
            _divided_step((*k, np.sqrt(v[0]) + eps), width, (p, g))


@helper
def _update_rows(
    block_table: Indices,
    slots: Indices,
    gradient: HostArray,
    seeds: HostArray,
    rule: int,
    storage: int,
    state_offset: int,
    n: HostArray,
    wide: HostArray,
) -> None:
    real, width, brain = gradient.dtype.type, gradient.shape[1], storage == _BFLOAT16
    k = (n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10])
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, block_table[1])
        if slots[i] < 0:
            continue
        row, g = locate(block_table, slots[i]), start_of(gradient) + i * width * gradient.itemsize
        p = start_of(wide) if storage else row
        if storage:
            widen_row(real, brain, width, p, row)
        _update_row(real, rule, k, width, p, row + state_offset, g)
        if storage:
            round_row(real, brain, width, p, row, seeds[i])


@kernel(
    *(
        NONE(reads(I64), reads(I64), reads(T, 2), reads(types.uint32), I64, I64, I64, reads(T), writes(T))
        for T in FLOATS
    )
)
def update(
    block_table: Indices,
    slots: Indices,
    gradient: HostArray,
    seeds: HostArray,
    rule: int,
    storage: int,
    state_offset: int,
    numbers: HostArray,
    wide: HostArray,
) -> None:
    """Update each non-negative slot with its row of `gradient`. `numbers` are the Coefficients.

    With 16-bit storage, each row is widened into `wide`, updated there, and rounded back with its seed.
    """
    # Called with a constant, the loop of a table that does not round is compiled without the code that does.
    # For a plain 0, Numba would translate the helper a second time.
    if storage:
        _update_rows(block_table, slots, gradient, seeds, rule, storage, state_offset, numbers, wide)
    else:
        _update_rows(block_table, slots, gradient, seeds, rule, np.int64(0), state_offset, numbers, wide)  # type: ignore[arg-type]
