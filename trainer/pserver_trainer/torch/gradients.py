"""A table's gradient between `backward` and `step`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from pserver_kernels import SelectedRows, merge_rows
from pserver_kernels.arrays import HostArray, as_real, real_dtype
from pserver_kernels.bags import Bags, factors_of

from ..table import Table
from .selections import Selection, ids_of, join


class Piece(NamedTuple):
    """Part of a table's gradient, as `client.push` takes it."""

    selection: Selection
    values: HostArray
    """One row for each that the selection gives. The last axis is the table's."""

    def without(self, padding_idx: int | None) -> "Piece":
        if padding_idx is None or isinstance(self.selection, Bags):
            return self
        keep = self.selection != padding_idx
        return self if keep.all() else Piece(self.selection[keep], self.values[keep])


def stack(pieces: Sequence[Piece], table: Table) -> HostArray:
    """The pieces' values in a new matrix, each copied once whatever its strides."""
    flat = np.empty(sum([piece.values.size for piece in pieces]), table.dtype)
    start = 0
    for _, values in pieces:
        flat[start : start + values.size].reshape(values.shape)[...] = values
        start += values.size
    return flat.reshape(-1, table.dim)


def gather(pieces: Sequence[Piece], table: Table) -> Piece:
    return Piece(join([piece.selection for piece in pieces], table.dtype), stack(pieces, table))


class Gradient:
    """One table's pending gradient: the pieces that its modules have gathered since the last step."""

    def __init__(self, table: Table, holders: list[list[Piece]]) -> None:
        self.table, self._holders = table, holders
        self._merged: SelectedRows | None = None

    def __bool__(self) -> bool:
        return any(self._holders)

    def clear(self) -> None:
        self._merged = None
        for pieces in self._holders:
            pieces.clear()

    def joined(self) -> Piece:
        pieces = [piece for pieces in self._holders for piece in pieces]
        if not pieces:
            return Piece(np.empty(0, np.int64), np.empty((0, self.table.dim), self.table.dtype))
        return pieces[0] if len(pieces) == 1 else gather(pieces, self.table)

    def merged(self) -> SelectedRows:
        """With each id once. These rows replace the pieces, so changing them changes the step."""
        selection, values = self.joined()
        if self._merged is not None and self._merged.values is values:
            return self._merged
        if isinstance(selection, Bags):
            values = values.repeat(np.diff(selection.bounds), axis=0)
            if len(factors := factors_of(selection, real_dtype(values.dtype))):
                with np.errstate(over="ignore", invalid="ignore"):
                    as_real(values)[:] *= factors[:, None]
        rows = merge_rows(SelectedRows(ids_of(selection).reshape(-1), values, None))
        if self:
            self.clear()
            self._merged = rows
            self._holders[0].append(Piece(rows.rows, rows.values))
        return rows


class TableParameter(torch.Tensor):
    """An empty tensor that stands for a table in a parameter group.

    Its `grad` is the merged gradient's values, as real numbers. `GradScaler` checks and unscales them in place
    like any other. They are merged only when asked for, so a plain step pays nothing for this.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    gradient: Gradient

    @classmethod
    def of(cls, gradient: Gradient) -> "TableParameter":
        parameter = torch.empty(0, device="cpu").as_subclass(cls)
        parameter.gradient = gradient
        return parameter

    @property
    def grad(self) -> torch.Tensor | None:
        return torch.from_numpy(as_real(self.gradient.merged().values))

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            raise TypeError(
                f"the gradient of {self.gradient.table!r} can only be changed in place, or set to None"
            )
        self.gradient.clear()
