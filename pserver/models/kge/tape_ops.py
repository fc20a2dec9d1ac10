"""The operations that only the graph models put on the tape, each with the rule for its gradient."""

import numpy as np

from pserver.autograd import Tensor, record
from pserver.models.arrays import Array
from pserver.models.kge import distances as pairwise
from pserver.models.kge import softmax


def as_real(z: Tensor) -> Tensor:
    """Complex rows as real rows of twice the width, whose dot product is Re(Σ a·conj(b))."""
    value = np.ascontiguousarray(z.value).view(z.value.real.dtype)
    return record("as_real", value, (z, lambda g: np.ascontiguousarray(g).view(z.value.dtype)))


def modulus(z: Tensor) -> Tensor:
    """|z|, with a zero gradient at 0."""
    value = np.abs(z.value)
    return record("modulus", value, (z, lambda g: z.value * (g / np.where(value > 0, value, np.inf))))


def cubed_norm(z: Tensor) -> Tensor:
    """Σ |z|³."""
    size = np.abs(z.value)
    return record("cubed_norm", np.vdot(size * size, size), (z, lambda g: z.value * (3 * g * size)))


def phasor(angle: Tensor) -> Tensor:
    """exp(i·angle). The rule's gradient is complex; the tape keeps its real part."""
    value = np.cos(angle.value) + 1j * np.sin(angle.value)
    return record("phasor", value, (angle, lambda g: g * np.conj(1j * value)))


def cross_entropy(queries: Tensor, rows: Tensor, targets: Array) -> Tensor:
    """Σᵢ -ln(softmax(rows @ queries[i])[targets[i]]), in float32."""
    loss, for_queries, for_rows = softmax.cross_entropy(queries.value, rows.value, targets)
    edges = (queries, lambda g: g * for_queries), (rows, lambda g: g * for_rows)
    return record("cross_entropy", np.float32(loss), *edges)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Σₖ |a[i, k] - b[j, k]| for every pair of complex rows."""
    return record(
        "distances",
        pairwise.distances(a.value, b.value),
        (a, lambda g: pairwise.distances_gradient(a.value, b.value, g)),
        (b, lambda g: pairwise.distances_gradient(b.value, a.value, g.T)),
    )
