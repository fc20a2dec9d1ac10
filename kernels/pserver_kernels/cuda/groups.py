"""Grouping ids on the GPU, with CuPy's stable sort and its scan. Each call works on the current stream."""

from typing import NamedTuple

import cupy
import numpy as np

from ..arrays import Array, Indices
from .device import Device, c_type, pack_size

HOT = 128
"""An id with this many rows or more is summed apart from the others."""


class Runs(NamedTuple):
    """Ids in sorted order, where each distinct one makes a run."""

    distinct: Array
    inverse: Array
    """Where each input is in `distinct`."""
    order: Array
    run_at: Array
    """The run of each place in `order`."""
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
    return Runs(distinct, inverse, order, run_at, bounds)


def sum_runs(device: Device, runs: Runs, values: Array) -> Array:
    (count, width), real = values.shape, c_type(values.dtype)
    sums = device.empty((len(runs.distinct), width), values.dtype)
    pack = pack_size(values.itemsize, width, values, sums)
    inputs = (values, width, runs.order, runs.bounds)
    device.launch(f"sum_short_runs<{real},{pack}>", len(sums), width // pack, *inputs, len(sums), HOT, sums)
    if count - len(sums) >= HOT - 1:
        device.launch(
            f"sum_hot_runs<{real}>", -(-count // HOT), width, *inputs, runs.run_at, count, HOT, sums
        )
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
