"""Selected rows, and the operations on them and on dense gradients. All work on NumPy or CuPy arrays."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from .arrays import (
    TABLE_DTYPES,
    Array,
    DType,
    as_ids,
    as_integer,
    as_real,
    as_values,
    check_range,
    flat,
    is_cupy,
)
from .devices import backend_of
from .errors import BadType, BadValue


class SelectedRows:
    """An array of zeros, `height` rows tall, with each row of `values` added at its id in `rows`.

    Ids may repeat, in any order. With `height=None` every 64-bit id is legal. The arrays are not copied.
    """

    __slots__ = ("height", "rows", "values")

    def __init__(self, rows: Any, values: Any, height: int | None) -> None:
        self.height = None if height is None else as_integer(height, "height")
        self.rows: Array = as_ids(rows, "rows")
        self.values: Array = as_values(values)
        if is_cupy(self.rows) != is_cupy(self.values):
            xp = backend_of(self.values, self.rows).xp
            self.rows = xp.asarray(self.rows)
            self.values = xp.asarray(self.values)
        if self.rows.ndim != 1:
            raise BadValue(f"rows have shape {self.rows.shape}, expected one dimension")
        if self.values.shape[:1] != self.rows.shape:
            raise BadValue(f"there are {len(self.rows)} rows, but values have shape {self.values.shape}")
        if self.height is not None:
            check_range(self.rows, self.height, "rows")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of the dense array that this stands for."""
        return (self.height, *self.values.shape[1:])

    @property
    def dtype(self) -> DType:
        dtype: DType = self.values.dtype
        return dtype

    def with_values(self, values: Array) -> "SelectedRows":
        """The same rows with other values."""
        return SelectedRows(self.rows, values, self.height)

    def to_dense(self) -> Array:
        if self.height is None:
            raise BadValue("selected rows without a height have no dense form")
        merged = merge_rows(self)
        dense = backend_of(self.values).xp.zeros(self.shape, self.dtype)
        dense[merged.rows] = merged.values
        return dense

    def __repr__(self) -> str:
        return f"SelectedRows({len(self.rows)} rows, shape={self.shape}, dtype={self.dtype})"


def _matrix(x: SelectedRows) -> Array:
    return flat(x.values).reshape(len(x.rows), math.prod(x.values.shape[1:]))


def merge_rows(x: SelectedRows) -> SelectedRows:
    """Sum repeats in the order given. The result's ids ascend, and a row that sums to zero stays."""
    if not isinstance(x, SelectedRows):
        raise BadType(f"merge_rows takes SelectedRows, not {type(x).__name__}")
    x = x.with_values(x.values)  # Kernels trust the arrays, which the caller may have replaced.
    backend = backend_of(x.values)
    if x.dtype in TABLE_DTYPES and x.values.size:
        rows, sums = backend.merge(x.rows, as_real(_matrix(x)))
        return SelectedRows(rows, sums.view(x.dtype).reshape(len(rows), *x.values.shape[1:]), x.height)
    rows, inverse = backend.xp.unique(x.rows, return_inverse=True)
    sums = np.zeros((len(rows), *x.values.shape[1:]), x.dtype)
    np.add.at(sums, backend.to_host(inverse), backend.to_host(x.values))
    return SelectedRows(rows, sums, x.height)


def split_selected_rows(x: SelectedRows | Array, height_sections: Iterable[int]) -> list[Any]:
    """Cut `x` into one part per section, with ids renumbered from the section's start.

    Order and repeats survive, and empty sections are returned too. A dense array splits at the same bounds.
    """
    heights = [as_integer(size, f"height_sections[{i}]") for i, size in enumerate(height_sections)]
    x = x.with_values(x.values) if isinstance(x, SelectedRows) else as_values(x)
    height = x.shape[0] if x.shape else None
    if not heights or sum(heights) != height:
        raise BadValue(f"height_sections {heights} sum to {sum(heights)}, expected the height, {height}")
    starts = np.cumsum([0, *heights[:-1]], dtype=np.int64)
    if not isinstance(x, SelectedRows):
        return [x[start : start + size] for start, size in zip(starts.tolist(), heights, strict=True)]
    backend = backend_of(x.values)
    order, counts = backend.split(x.rows, starts)
    rows = x.rows[order]
    values = backend.take(_matrix(x), order).reshape(x.values.shape)
    ends = np.cumsum(counts).tolist()
    return [
        SelectedRows(rows[begin:end] - start, values[begin:end], size)
        for begin, end, start, size in zip([0, *ends[:-1]], ends, starts.tolist(), heights, strict=True)
    ]


def add_n(xs: Iterable[SelectedRows | Array]) -> SelectedRows | Array:
    """Add inputs of one logical shape, left to right, each one's repeats merged first.

    The result is merged SelectedRows if every input is sparse, and dense otherwise. Inputs stay unchanged.
    """
    inputs = [x if isinstance(x, SelectedRows) else as_values(x) for x in xs]
    if not inputs:
        raise BadValue("add_n needs at least one input")
    for position, x in enumerate(inputs):
        if x.shape != inputs[0].shape:
            raise BadValue(f"add_n: input {position} has shape {x.shape}, but input 0 has {inputs[0].shape}")
    dtype = np.result_type(*(x.dtype for x in inputs))
    backend = backend_of(*(x.values if isinstance(x, SelectedRows) else x for x in inputs))
    xp = backend.xp
    terms = [
        merge_rows(x.with_values(xp.asarray(x.values, dtype)))
        if isinstance(x, SelectedRows)
        else xp.asarray(x, dtype)
        for x in inputs
    ]
    sparse = [term for term in terms if isinstance(term, SelectedRows)]
    if len(sparse) == len(terms):
        rows = xp.concatenate([x.rows for x in sparse])
        values = xp.concatenate([x.values for x in sparse])
        return merge_rows(SelectedRows(rows, values, sparse[0].height))
    if not sparse and dtype in TABLE_DTYPES:
        return backend.add([as_real(flat(term)) for term in terms]).view(dtype).reshape(inputs[0].shape)
    total = xp.zeros(inputs[0].shape, dtype)
    for term in terms:
        if isinstance(term, SelectedRows):
            total[term.rows] += term.values
        else:
            total += term
    return total


def complex_to_real(grad: SelectedRows | Array, dtype: npt.DTypeLike) -> SelectedRows | Array:
    """`grad` as the gradient of a value of `dtype`.

    A real value keeps the real part of a complex gradient. A complex value keeps a complex gradient, and a
    real gradient gains a zero imaginary part. Values that already have `dtype` are not copied.
    """
    if isinstance(grad, SelectedRows):
        return grad.with_values(complex_to_real(grad.values, dtype))
    values, target = as_values(grad), np.dtype(dtype)
    if target.kind not in "fc":
        raise BadType(f"dtype is {target}, expected a floating-point or complex dtype")
    if values.dtype.kind == "c" and target.kind == "f":
        if values.dtype in TABLE_DTYPES:
            values = backend_of(values).real_part(flat(values)).reshape(values.shape)
        else:
            values = values.real
    return values.astype(target, copy=False)


def check_finite(x: SelectedRows | Array, subject: str) -> None:
    """Raise ValueError, naming `subject` and the first bad element, if either component is NaN or infinite."""
    values = x.values if isinstance(x, SelectedRows) else as_values(x)
    backend = backend_of(values)
    if values.dtype in TABLE_DTYPES and np.isfinite(backend.peak(as_real(flat(values)))):
        return
    host = backend.to_host(values)
    bad = np.argwhere(~np.isfinite(host))
    if len(bad):
        position = tuple(int(axis) for axis in bad[0])
        raise BadValue(f"{subject}: element {list(position)} is {host[position]}, expected a finite number")
