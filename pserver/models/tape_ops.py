"""The further operations that both kinds of model put on the tape, each with the rule for its gradient."""

from __future__ import annotations

import numpy as np

from pserver.autograd import Tensor, einsum, record


def scale(x: Tensor, factor: float) -> Tensor:
    """x·factor, in the dtype of x."""
    return einsum("...,->...", x, np.asarray(factor, x.value.dtype))


def softplus(x: Tensor) -> Tensor:
    """ln(1 + exp(x)): the log loss of the logit -x for a positive label."""
    value = np.logaddexp(0, x.value)
    return record("softplus", value, (x, lambda g: g * np.exp(x.value - value)))
