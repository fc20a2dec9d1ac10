"""Lookups, sums and the parts of complex numbers.

The gradient of a real loss L at z = x + iy is ∂L/∂x + i·∂L/∂y. The tape casts each gradient to its
value's dtype, which keeps the real part for a real value, so no rule needs to.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

import pserver_kernels as kernels
from pserver_kernels.arrays import as_ids, check_range
from pserver_trainer.autograd.tensor import Array, Operand, RemoteTable, Tensor, as_tensor, pulled, record


def lookup(table: RemoteTable | Tensor, ids: ArrayLike, *, rows: Array | None = None) -> Tensor:
    """Return the rows at `ids` of a table on the shards, or of a Tensor. The gradient stays sparse.

    `rows`, for a table on the shards, are those rows if the caller has already pulled them.
    """
    index = as_ids(ids).copy()
    if isinstance(table, Tensor):
        if rows is not None:
            raise ValueError("lookup: rows= is for a table on the shards, not for a Tensor")
        return _take(table, index)
    if not hasattr(table, "pull"):
        raise TypeError(f"lookup: the table is a {type(table).__name__}, expected a table or a Tensor")
    if rows is None:
        rows = table.pull(ids)
    elif rows.shape[:-1] != index.shape:
        raise ValueError(f"lookup: rows has shape {rows.shape}, expected the ids' {index.shape} and a width")
    return pulled(table, index, rows)


def _take(table: Tensor, ids: Array) -> Tensor:
    if not table.value.ndim:
        raise ValueError("lookup: the table is a scalar, expected an array of rows")
    height, *row_shape = table.value.shape

    def sparse(values: Array) -> kernels.SelectedRows:
        return kernels.SelectedRows(ids.reshape(-1), values.reshape(ids.size, *row_shape), height)

    check_range(ids, height, "lookup: ids")
    return record("lookup", table.value.take(ids, axis=0), (table, sparse))


def add_n(inputs: Iterable[Operand]) -> Tensor:
    """Sum values of one shape, in order. Nothing is broadcast."""
    tensors = [as_tensor(x) for x in inputs]
    total = np.asarray(kernels.add_n([x.value for x in tensors]))
    return record("add_n", total, *((x, lambda g: g) for x in tensors))


def real(z: Operand) -> Tensor:
    """The real part, in the same precision. A real value is its own real part."""
    z = as_tensor(z)
    return record("real", z.value.real, (z, lambda g: g))


def imag(z: Operand) -> Tensor:
    """The imaginary part of a complex value, in the same precision."""
    z = as_tensor(z)
    if z.value.dtype.kind != "c":
        raise TypeError(f"imag: the value is {z.value.dtype}, expected complex64 or complex128")
    return record("imag", z.value.imag, (z, lambda g: 1j * g))


def conj(z: Operand) -> Tensor:
    """The complex conjugate. A real value is its own conjugate."""
    z = as_tensor(z)
    return record("conj", z.value.conj(), (z, np.conj))
