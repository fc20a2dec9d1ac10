"""The CPU behind the kernel interface."""

import importlib
from collections.abc import Sequence

import numpy as np

from ..arrays import HostArray, Indices
from ..backend import RowStore
from ..rules import RowFormat
from . import ids as id_kernels
from . import sums
from .blocks import ONE_BLOCK, block_table_of, gather


class CpuBackend:
    """The Numba kernels, behind the `Backend` interface."""

    name = "cpu"
    xp = np

    def to_host(self, array: HostArray) -> HostArray:
        return array

    def take(self, values: HostArray, index: Indices) -> HostArray:
        out = np.empty((len(index), values.shape[1]), values.dtype)
        if out.size:
            gather(block_table_of([values], ONE_BLOCK, out[0].nbytes), 0, index, out.view(np.uint8))
        return out

    def merge(self, ids: Indices, values: HostArray) -> tuple[Indices, HostArray]:
        unique, inverse, first = id_kernels.distinct(ids)
        order = np.argsort(unique)
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        out = np.empty((len(unique), values.shape[1]), values.dtype)
        block_table = block_table_of([out], ONE_BLOCK, values.shape[1] * values.itemsize)
        sums.accumulate(block_table, rank[inverse], first, values)
        return unique[order], out

    def split(self, ids: Indices, starts: Indices) -> tuple[Indices, Indices]:
        routes = id_kernels.route(ids, starts.view(np.uint64))
        return routes.order, routes.counts

    def add(self, arrays: Sequence[HostArray]) -> HostArray:
        total = arrays[0].copy() if len(arrays) == 1 else arrays[0] + arrays[1]
        for array in arrays[2:]:
            total += array
        return total

    def real_part(self, values: HostArray) -> HostArray:
        return values.real.copy()

    def peak(self, values: HostArray) -> float:
        return sums.peak(values.reshape(1, -1))

    def store(self, row_format: RowFormat, capacity: int | None) -> RowStore:
        # Imported here so that trainers, which hold no rows, never compile the optimizers.
        from .store import CpuStore

        return CpuStore(row_format, capacity)

    def warm_up(self) -> None:
        importlib.import_module(".store", __package__)

    def check_alive(self) -> None:
        pass
