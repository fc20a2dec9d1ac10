"""The optimizer updates. Each formula gets the row `p`, its state and the summed gradient `g`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import HostArray, Indices
from ..rules import Coefficients, Rule
from .blocks import locate, look_ahead, start_of
from .jit import FLOATS, I64, NONE, kernel, reads
from .simd import Simd, pointer, row_loop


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
def _rowwise_adagrad(c: Any, denominator: Simd, p: Simd, g: Simd) -> list[Simd]:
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


_SGD, _MOMENTUM, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM, _FTRL = map(int, Rule)


@kernel(*(NONE(reads(I64), reads(I64), reads(T, 2), I64, reads(T)) for T in FLOATS))
def update(block_table: Indices, slots: Indices, gradient: HostArray, rule: int, numbers: HostArray) -> None:
    """Update each non-negative slot with its row of `gradient`. `numbers` are the Coefficients."""
    real = gradient.dtype.type
    width = gradient.shape[1]
    source = start_of(gradient)
    k = numbers
    size = width * gradient.itemsize
    shared = (k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7], k[8], k[9], k[10])
    format_1 = k[10] != 0
    c = (*shared, np.finfo(real).max)
    for i in range(len(slots)):
        look_ahead(block_table, slots, i, block_table[1])
        if slots[i] < 0:
            continue
        p, g = locate(block_table, slots[i]), source + i * size
        if rule == _SGD:
            _sgd(c, width, (p, g))
        elif rule == _MOMENTUM:
            _momentum(c, width, (p, p + size, g))
        elif rule == _ADAGRAD:
            _adagrad(c, width, (p, p + size, g))
        elif rule == _ADAM:
            _adam(c, width, (p, p + size, p + 2 * size, g))
        elif rule == _FTRL and format_1:
            _ftrl_of_format_1(c, width, (p, p + size, p + 2 * size, g))
        elif rule == _FTRL:
            _ftrl(c, width, (p, p + size, p + 2 * size, g))
        elif rule == _ROWWISE_ADAGRAD:
            scale = k[0]
            eps = k[3]
            squares = real(0)
            for column in range(width):
                scaled = gradient[i, column] * scale
                squares += scaled * scaled
            state = pointer(p + size, real)
            state[0] += squares / real(width)
            _rowwise_adagrad((*shared, np.sqrt(state[0]) + eps), width, (p, g))
