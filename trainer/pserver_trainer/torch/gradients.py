"""A table's gradient between `backward` and `step`."""

from typing import NamedTuple, Self

import numpy as np
import torch

from pserver_kernels import SelectedRows, merge_rows
from pserver_kernels.arrays import HostArray, as_real, real_dtype
from pserver_kernels.bags import Bags

from ..table import Table
from .selections import Selection, join, shape_of, to_host


class Piece(NamedTuple):
    """What one backward pass gave one lookup."""

    selection: Selection
    values: torch.Tensor
    version: int | None = None
    """Set where `values` is autograd's own tensor, which is not copied and so must not change."""

    @classmethod
    def of(cls, selection: Selection, gradient: torch.Tensor, padding_idx: int | None) -> Self:
        values = gradient.to_dense().cpu()
        values = values.detach() if values.requires_grad else values
        if padding_idx is not None and not isinstance(selection, Bags):
            keep = selection.reshape(-1) != padding_idx
            if not keep.all():
                matrix = to_host(values).reshape(len(keep), -1)
                return cls(selection.reshape(-1)[keep], torch.from_numpy(matrix.compress(keep, axis=0)))
        return cls(selection, values, None if values.is_inference() else values._version)


class Gradient:
    """The pieces that the modules of one table hold."""

    def __init__(self, table: Table, holders: list[list[Piece]]) -> None:
        self.table, self._holders = table, holders
        self._merged: tuple[Piece, SelectedRows] | None = None

    def __bool__(self) -> bool:
        return any(self._holders)

    def clear(self) -> None:
        self._merged = None
        for pieces in self._holders:
            pieces.clear()

    def _pieces(self) -> list[Piece]:
        return [piece for pieces in self._holders for piece in pieces]

    def joined(self) -> tuple[Selection, HostArray]:
        """As `client.push` takes it. A single piece is passed on as it is."""
        table, pieces = self.table, self._pieces()
        if any(piece.version not in (None, piece.values._version) for piece in pieces):
            raise ValueError(
                f"table {table.name!r}: a lookup's gradient was changed in place between backward and step; "
                "give backward a tensor of its own, or call output.register_hook(torch.clone)"
            )
        if len(pieces) == 1:
            return pieces[0].selection, to_host(pieces[0].values)
        if not pieces:
            return np.empty(0, np.int64), np.empty((0, table.dim), table.dtype)
        selections = [piece.selection for piece in pieces]
        values = [to_host(piece.values).reshape(-1, table.dim) for piece in pieces]
        return join(selections, table.dtype), np.concatenate(values)

    def merged(self) -> SelectedRows:
        """With each id once. These rows replace the pieces, so changing them changes the step."""
        pieces = self._pieces()
        if self._merged and len(pieces) == 1 and pieces[0] is self._merged[0]:
            return self._merged[1]
        selection, values = self.joined()
        values = values.reshape(int(np.prod(shape_of(selection))), self.table.dim)
        if isinstance(selection, Bags):
            values = values.repeat(np.diff(selection.bounds), axis=0)
            if len(factors := selection.factors(real_dtype(values.dtype))):
                with np.errstate(over="ignore", invalid="ignore"):
                    as_real(values)[:] *= factors[:, None]
            selection = selection.ids
        rows = merge_rows(SelectedRows(selection.reshape(-1), values, None))
        if pieces:
            self.clear()
            self._merged = Piece(rows.rows, torch.from_numpy(rows.values)), rows
            self._holders[0].append(self._merged[0])
        return rows


class TableParameter(torch.Tensor):
    """Stands for a table in a parameter group.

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
