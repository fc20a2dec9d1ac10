"""Local copies of a whole table and of its gradient, whose changes are passed on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...connection import connection_of
from ...table import Table
from .. import rows
from ..gradients import Piece, merge
from ..selections import ids_of, to_host
from .stand_in import StandIn
from .watching import Call, Watcher, shares_memory, watch


class RowsCopy(Watcher):
    """A table's rows at one moment. A write to them is made on the present rows, and assigned."""

    def __init__(self, table: Table, height: int, like: torch.Tensor) -> None:
        self._table = table
        self._writes = connection_of(table).writes
        with torch.inference_mode(False):  # It may be used again in training.
            self.tensor = rows.read(table, 0, height).to(like.device, like.dtype)
        self._seen = self.tensor._version

    @property
    def is_current(self) -> bool:
        """Whether this client has written nothing else since."""
        return self._writes == connection_of(self._table).writes

    def check_unchanged(self) -> None:
        if self._seen != (version := self.tensor._version):
            self._seen, self._writes = version, -1
            raise RuntimeError(
                f"table {self._table.name!r}: its weight was changed by compiled code or an extension, which does "
                "not reach the shards; write to module.weight in plain torch"
            )

    def watched(self) -> torch.Tensor:
        return watch(self.tensor.detach(), self)

    def write(self, target: torch.Tensor, call: Call, run: Callable[[], Any]) -> Any:
        start, stop = self._span(target, call)
        was_current, self._writes = self.is_current, -1
        touched = self.tensor.data[start:stop]
        touched.copy_(rows.read(self._table, start, stop))
        try:
            result = run()
        finally:
            self._seen = self.tensor._version
        rows.write_changes(self._table, start, touched)
        if self._table.storage_dtype:  # The shards have rounded what was written.
            touched.copy_(rows.read(self._table, start, stop))
        if was_current:
            self._writes = connection_of(self._table).writes
        return result

    def _span(self, target: torch.Tensor, call: Call) -> tuple[int, int]:
        """The rows that the call can change, so that a loop over rows does not cost a whole table each time."""
        if call.name == "__setitem__" and shares_memory(part := target.detach()[call.args[1]], target):
            target = part
        if not target.numel():
            return 0, 0
        first = int(target.storage_offset())
        last = first + sum(
            (size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True)
        )
        row_bytes = self.tensor.shape[1] * self.tensor.element_size()
        return first * target.element_size() // row_bytes, last * target.element_size() // row_bytes + 1


class GradientCopy(Watcher):
    """A table's pending gradient as a dense matrix. A write to it replaces the pending gradient."""

    def __init__(self, stand_in: StandIn, height: int) -> None:
        self._stand_in = stand_in
        merged, table = stand_in.merged(), stand_in.table
        dense = np.zeros((height, table.dim), table.dtype)
        self._ids = ids_of(merged.selection)
        dense[self._ids] = merged.values
        self._tensor = torch.from_numpy(dense).to(stand_in.in_module.device, stand_in.dtype)
        self._seen = stand_in.norm.version

    @property
    def is_current(self) -> bool:
        self._stand_in.pieces()
        return self._seen == self._stand_in.norm.version

    def watched(self) -> torch.Tensor:
        return watch(self._tensor.detach(), self)

    def write(self, target: torch.Tensor, call: Call, run: Callable[[], Any]) -> Any:
        stand_in = self._stand_in
        if not self.is_current:
            raise RuntimeError(
                f"{stand_in.subject} this gradient is an earlier one; read module.weight.grad again"
            )
        result = run()
        dense = to_host(self._tensor)
        ids = np.union1d(self._ids, np.flatnonzero(dense.any(axis=1)))
        stand_in.replace_gradient(merge([Piece(ids, dense[ids])], stand_in.table))
        self._seen = stand_in.norm.version
        return result
