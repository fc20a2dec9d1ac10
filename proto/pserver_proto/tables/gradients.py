"""Rules for the rows of a write that a trainer applies before sending, and a shard again on arrival."""

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.cpu.ids import distinct
from pserver_kernels.errors import BadValue

from .spec import TableSpec


def check_gradient(spec: TableSpec, ids: Indices, values: HostArray) -> None:
    """Refuse a merged gradient that could poison the table, naming the id. Complex `values` are unprojected."""
    for bad, problem in (
        (~np.isfinite(values), "is not finite"),
        (
            np.abs(values.real) >= spec.gradient_limit,
            f"is so large that its square overflows {spec.precision}",
        ),
    ):
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise BadValue(f"{spec}: the gradient of id {ids[row]} {problem}: it holds {values[row, column]}")


def last_of_each(ids: Indices, values: HostArray) -> tuple[Indices, HostArray]:
    """The rows that an assign sets: of a repeated id, the last."""
    first = distinct(np.ascontiguousarray(ids[::-1])).first
    return (ids, values) if first.all() else (ids[first[::-1]], values[first[::-1]])
