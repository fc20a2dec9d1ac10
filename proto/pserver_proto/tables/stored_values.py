"""Values on their way into a table that may keep them in 16 bits."""

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.errors import BadValue
from pserver_kernels.rules import LARGEST_HALVES

from .spec import TableSpec


def check_storable(spec: TableSpec, ids: Indices, values: HostArray) -> None:
    """Refuse finite components that are past the largest number that the table stores. There is one row per id."""
    largest = LARGEST_HALVES.get(spec.row_format.storage)
    if largest is None or (-largest <= values.min(initial=0) and values.max(initial=0) <= largest):
        return
    for row, column in np.argwhere(np.isfinite(values) & (abs(values) > largest))[:1]:
        raise BadValue(
            f"{spec}: id {ids[row]} is given {values[row, column]:g}, past {largest:g}, "
            f"the largest {spec.storage_dtype}; use a wider storage_dtype"
        )


def largest_stored(spec: TableSpec) -> float:
    return LARGEST_HALVES.get(spec.row_format.storage) or float(np.finfo(spec.precision).max)


def to_stored(spec: TableSpec, ids: Indices, values: HostArray) -> HostArray:
    """Components, in the table's precision or in any storage, as the nearest that this table stores."""
    from pserver_kernels.cpu.stored import narrowed, widened

    if values.dtype == spec.row_format.stored_dtype:
        return values
    values = widened(values, spec.precision)
    check_storable(spec, ids, values)
    return narrowed(spec.row_format, values)
