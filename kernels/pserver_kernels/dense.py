"""Operations on values, whether they stand alone or inside selected rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from .arrays import TABLE_DTYPES, Array, as_real, is_cupy
from .backend import backend_of

if TYPE_CHECKING:
    from .selected_rows import SelectedRows


def as_values(values: Any, subject: str = "values") -> Array:
    array = values if is_cupy(values) else np.asarray(values)
    if array.dtype.kind not in "iufc":
        raise TypeError(f"{subject} have dtype {array.dtype}, expected numbers")
    return array


def flat(values: Array) -> Array:
    return values.astype(values.dtype, order="C", copy=False).reshape(-1)


def _is_sparse(x: object) -> bool:
    return hasattr(x, "with_values")


def complex_to_real(grad: "SelectedRows | Array", dtype: npt.DTypeLike) -> "SelectedRows | Array":
    """`grad` as the gradient of a value of `dtype`.

    A real value keeps the real part of a complex gradient. A complex value keeps a complex gradient, and a
    real gradient gains a zero imaginary part. Values that already have `dtype` are not copied.
    """
    if _is_sparse(grad):
        return grad.with_values(complex_to_real(grad.values, dtype))
    values, target = as_values(grad), np.dtype(dtype)
    if target.kind not in "fc":
        raise TypeError(f"dtype is {target}, expected a floating-point or complex dtype")
    if values.dtype.kind == "c" and target.kind == "f":
        if values.dtype in TABLE_DTYPES:
            values = backend_of(values).real_part(flat(values)).reshape(values.shape)
        else:
            values = values.real
    return values.astype(target, copy=False)


def check_finite(x: "SelectedRows | Array", subject: str) -> None:
    """Raise ValueError, naming `subject` and the first bad element, if either component is NaN or infinite."""
    values = x.values if _is_sparse(x) else as_values(x)
    backend = backend_of(values)
    if values.dtype in TABLE_DTYPES and np.isfinite(backend.peak(as_real(flat(values)))):
        return
    host = backend.to_host(values)
    bad = np.argwhere(~np.isfinite(host))
    if len(bad):
        position = tuple(int(axis) for axis in bad[0])
        raise ValueError(f"{subject}: element {list(position)} is {host[position]}, expected a finite number")
