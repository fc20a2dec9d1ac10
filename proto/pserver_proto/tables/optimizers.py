"""Optimizer specs. In the equations, `p` is a touched row and `g` its merged gradient."""

import contextlib
import functools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, fields

import numpy as np

from pserver_kernels.arrays import DType
from pserver_kernels.errors import BadType, BadValue
from pserver_kernels.rules import Coefficients, Rule

from ..checks import as_number, check_fields


@dataclass(frozen=True)
class Optimizer:
    """The base of the optimizer specs.

    `decay` is decoupled weight decay: `p *= 1 - lr * decay` on touched rows, before the update.
    """

    lr: float
    _: KW_ONLY
    decay: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", check_rate(self, self.lr, type(self).__name__))
        check_fields(self, *(field.name for field in fields(self) if field.name not in ("lr", "betas")))

    @property
    def _rule(self) -> Rule:
        raise BadType("optimizer must be SGD, Adagrad, RowwiseAdagrad, Adam, RowwiseAdam or FTRL")

    def _terms(self, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr}


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent.

    `p -= lr * g`. With momentum, `u = momentum * u + g` and `p -= lr * u`.
    """

    lr: float = 1e-3
    momentum: float = 0.0

    @property
    def _rule(self) -> Rule:
        return Rule.MOMENTUM if self.momentum else Rule.SGD

    def _terms(self, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr, "beta1": self.momentum}


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """The optimizer whose steps shrink with each number's summed squares.

    `s += g**2`; `p -= lr * g / (sqrt(s) + eps)`.
    """

    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    @property
    def _rule(self) -> Rule:
        return Rule.ADAGRAD

    def _terms(self, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr, "eps": self.eps}


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one `s` per row: `s += mean(g**2)`."""

    @property
    def _rule(self) -> Rule:
        return Rule.ROWWISE_ADAGRAD


@dataclass(frozen=True)
class Adam(Optimizer):
    """The optimizer with running means of the gradient and of its square.

    As `torch.optim.SparseAdam`, where `t` counts the steps that have named the table:

    `m = b1 * m + (1 - b1) * g`; `v = b2 * v + (1 - b2) * g**2`;
    `p -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = type(self).__name__
        if np.shape(self.betas) != (2,):
            raise BadType(f"{kind}: betas is {self.betas!r}, expected two numbers")
        betas = tuple(as_number(beta, f"{kind}: betas[{i}]", below=1) for i, beta in enumerate(self.betas))
        object.__setattr__(self, "betas", betas)

    @property
    def _rule(self) -> Rule:
        return Rule.ADAM

    def _terms(self, lr: float, step: int) -> dict[str, float]:
        b1, b2 = self.betas
        rate = lr * math.sqrt(1 - _power(b2, step)) / (1 - _power(b1, step))
        return {"rate": rate, "eps": self.eps, "beta1": b1, "beta2": b2, "rest1": 1 - b1, "rest2": 1 - b2}


@dataclass(frozen=True)
class RowwiseAdam(Adam):
    """Adam with one `v` per row: `v = b2 * v + (1 - b2) * mean(g**2)`. With `b1 = 0` it stores no `m`."""

    @property
    def _rule(self) -> Rule:
        return Rule.ROWWISE_ADAM if self.betas[0] else Rule.ROWWISE_ADAM_WITHOUT_MOMENTUM


@dataclass(frozen=True)
class FTRL(Optimizer):
    """Follow the regularized leader, which makes sparse weights.

    `n' = n + g**2`; `z += g - p * (sqrt(n') - sqrt(n)) / lr`; `n = n'`;

    `p = 0` if `abs(z) <= l1`, else `(sign(z) * l1 - z) / (sqrt(n') / lr + 2 * l2)`.

    If a new rate, an assign or `decay` has left `z` standing for another weight than `p`, then `z` is first
    derived from `p`. So with `l1 = l2 = 0` this is Adagrad, under any schedule and from any weight.
    """

    lr: float = 1e-2
    l1: float = 0.0
    l2: float = 0.0
    _: KW_ONLY
    initial_accumulator_value: float = 0.0

    @property
    def _rule(self) -> Rule:
        return Rule.FTRL

    def _terms(self, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr, "l1": self.l1, "twice_l2": 2 * self.l2}


def _power(base: float, exponent: int) -> float:
    """By squaring, since the last bit of the C library's `pow` differs between machines."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


def rule_of(optimizer: Optimizer) -> Rule:
    """The kernel that makes this optimizer's update."""
    return optimizer._rule


_replays_format_1 = ContextVar("replays_format_1", default=False)


@contextlib.contextmanager
def rules_of_format(log_format: int) -> Iterator[None]:
    """Within this block, this thread's updates give the bits that they gave when a log of this format was written."""
    token = _replays_format_1.set(log_format == 1)
    try:
        yield
    finally:
        _replays_format_1.reset(token)


def coefficients(optimizer: Optimizer, lr: float, step: int, scale: float) -> Coefficients:
    """The numbers for a table's `step`-th update, counting from 1."""
    numbers = _coefficients(optimizer, lr, step if isinstance(optimizer, Adam) else 1, scale)
    return numbers._replace(format_1=1.0) if _replays_format_1.get() else numbers


@functools.lru_cache(64)
def _coefficients(optimizer: Optimizer, lr: float, step: int, scale: float) -> Coefficients:
    return Coefficients(scale=scale, keep=1 - lr * optimizer.decay, **optimizer._terms(lr, step))


_MAX_RATE = 1e15
MIN_FTRL_RATE = 1e-18


def check_rate(optimizer: Optimizer, lr: object, subject: str) -> float:
    """A rate that cannot turn an accepted gradient into an infinite update."""
    if not isinstance(optimizer, FTRL):
        return as_number(lr, f"{subject}: lr", below=_MAX_RATE)
    try:
        return as_number(lr, f"{subject}: lr", MIN_FTRL_RATE, _MAX_RATE)
    except BadValue as error:
        raise BadValue(f"{error}; the range starts above 0 because FTRL divides by it") from None


def check_precision(optimizer: Optimizer, precision: DType, subject: str) -> None:
    """Refuse settings that overflow in a table's precision, or let a zero gradient divide zero by zero."""
    limits = np.finfo(precision)
    for name, value in vars(optimizer).items():
        if name != "betas" and value > float(limits.max) / 2:
            raise BadValue(f"{subject}: {name} is {value}, too large for {precision}")
    eps, least = getattr(optimizer, "eps", 1.0), float(limits.tiny)
    if max(eps, getattr(optimizer, "initial_accumulator_value", 0.0)) < least:
        settings = "eps or initial_accumulator_value" if isinstance(optimizer, Adagrad) else "eps"
        raise BadValue(
            f"{subject}: eps is {eps}, so in {precision} a zero gradient would give NaN; "
            f"expected {settings} to be at least {least}"
        )


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.__name__: kind for kind in (SGD, Adagrad, RowwiseAdagrad, Adam, RowwiseAdam, FTRL)
}
