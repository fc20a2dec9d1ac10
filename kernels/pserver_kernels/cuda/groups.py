"""Grouping ids on the GPU, with CuPy's stable sort and its scan. Each call works on the current stream."""

from typing import NamedTuple

import cupy
import numpy as np

from ..arrays import Array, Indices
from .device import THREADS, Device, c_type, pack_size
from .sources import ROWS_AT_ONCE

HOT = 128
"""An id with this many rows or more is summed apart from the others."""
_HOT_BLOCKS = 2048
"""Only the GPU knows how many ids are hot, so this many blocks share whatever work there is."""


class Runs(NamedTuple):
    """Ids in sorted order, where each distinct one makes a run."""

    distinct: Array
    inverse: Array
    """Where each input is in `distinct`."""
    order: Array
    bounds: Array
    """Run r is `order[bounds[r]:bounds[r + 1]]`."""


def find_runs(device: Device, ids: Array) -> Runs:
    count = len(ids)
    if not count:
        return Runs(*(device.empty((0,), np.int64) for _ in Runs._fields))
    order, marks = cupy.argsort(ids), device.empty((count,), np.int64)
    device.launch("mark_runs", count, 1, ids, order, count, marks)
    run_at = cupy.cumsum(marks)
    runs = int(run_at[-1]) + 1
    distinct, bounds, inverse = (device.empty((size,), np.int64) for size in (runs, runs + 1, count))
    device.launch("list_runs", count, 1, ids, order, run_at, count, distinct, bounds, inverse)
    return Runs(distinct, inverse, order, bounds)


def sum_runs(device: Device, runs: Runs, values: Array) -> Array:
    (count, width), real = values.shape, c_type(values.dtype)
    sums = device.empty((len(runs.distinct), width), values.dtype)
    pack = pack_size(values.itemsize, width, values, sums)
    hot_runs = cupy.zeros((1 + count // HOT,), np.uint64)
    arrays, threads = (values, width, runs.order, runs.bounds, hot_runs, sums), -(-len(sums) // ROWS_AT_ONCE)
    device.launch(f"sum_short_runs<{real},{pack}>", threads, width // pack, *arrays, len(sums), HOT)
    if count - len(sums) >= HOT - 1:
        device.launch(f"sum_hot_runs<{real}>", _HOT_BLOCKS, THREADS, *arrays)
    return sums


def split(device: Device, ids: Array, starts: Indices) -> tuple[Array, Indices]:
    count, sections = len(ids), len(starts)
    if not count:
        return device.empty((0,), np.int64), np.zeros(sections, np.int64)
    found = device.empty((count,), np.int32)
    ends = device.empty((sections,), np.int64)
    device.launch(
        "find_sections", count, 1, ids, count, device.upload(starts.view(np.int64)), sections, found
    )
    order = cupy.argsort(found)
    device.launch("end_sections", sections, 1, found, order, count, sections, ends)
    return order, np.diff(ends.get(), prepend=0)
