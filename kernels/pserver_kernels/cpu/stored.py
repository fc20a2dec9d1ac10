"""A table's values as they are stored, to and from its precision. An array's dtype tells how it is stored."""

import numpy as np

from ..arrays import DType, HostArray, Indices
from ..rules import RowFormat, Storage
from . import halves
from .first_values import fill_first_values


def widened(stored: HostArray, precision: DType) -> HostArray:
    """This is exact. Values that are not 16 bits wide are given back as they are."""
    if stored.itemsize != 2:
        return stored
    return halves.widen(stored.view(np.uint16), brain=stored.dtype.kind == "u").astype(precision, copy=False)


def narrowed(form: RowFormat, values: HostArray) -> HostArray:
    """Real values of the format's precision, each as the nearest that it can store. One too large becomes infinite."""
    if not form.storage:
        return values
    out = np.empty(values.shape, np.uint16)
    single = values if values.itemsize == 4 else _rounded_to_odd(values)
    halves.narrow(single, out, brain=form.storage == Storage.BFLOAT16)
    return out.view(form.stored_dtype)


def _rounded_to_odd(values: HostArray) -> HostArray:
    """As float32, with the last bit set where some were lost, so that a second rounding sees no false tie."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32)
    bits = single.view(np.uint32)
    inexact = single != values
    bits -= abs(single) > abs(values)
    bits |= inexact
    return single


def first_rows(form: RowFormat, ids: Indices) -> HostArray:
    """The first values of these ids, as they are stored."""
    values = np.empty((len(ids), form.width), form.dtype)
    fill_first_values(form.first, ids, values)
    return narrowed(form, values)


def first_state(form: RowFormat, count: int) -> HostArray:
    state = np.zeros((count, form.state_width), form.dtype)
    state[:, : form.accumulator_width] = form.accumulator
    return state
