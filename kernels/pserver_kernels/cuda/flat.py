"""Launches of the kernels on flat arrays. Each is queued on the current stream."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array, DType, HostArray, real_dtype
from .device import THREADS, Device, c_type, pack_size

_PEAK_THREADS = 1024 * THREADS
"""Enough to fill a GPU. Each thread ends with an atomic, so more would only add those."""


def add(device: Device, arrays: Sequence[Array]) -> Array:
    out = device.empty(arrays[0].shape, arrays[0].dtype)
    pack = pack_size(out.itemsize, 0, out, *arrays)
    total = arrays[0]
    for start in range(1, max(len(arrays), 2), 3):
        terms = [total, *arrays[start : start + 3]]
        unused = [total] * (4 - len(terms))
        name = f"add<{c_type(out.dtype)},{pack}>"
        device.launch(name, -(-out.size // pack), 1, *terms, *unused, out, len(terms), out.size)
        total = out
    return out


def real_part(device: Device, values: Array) -> Array:
    out = device.empty(values.shape, real_dtype(values.dtype))
    pack = pack_size(out.itemsize, 0, out, values)
    name = f"real_part<{c_type(out.dtype)},{pack}>"
    device.launch(name, -(-out.size // pack), 1, values.view(out.dtype), out, out.size)
    return out


def empty_bins(dtype: DType) -> HostArray:
    """What `raise_bins` starts from. Column 0 is for the even places of an array and column 1 for the odd."""
    return np.zeros((THREADS, 2), dtype)


def raise_bins(device: Device, values: Array, bins: Array) -> None:
    """Make the largest entry in each column of `bins` the largest magnitude at those places of `values`."""
    pack, bits = pack_size(values.itemsize, 0, values), f"u{values.itemsize}"
    threads = min(-(-values.size // pack), _PEAK_THREADS)
    name = f"peak<u{8 * values.itemsize},{pack}>"
    device.launch(name, threads, 1, values.view(bits), values.size, bins.view(bits), len(bins))


def largest(bins: HostArray) -> float:
    """Compared as integers, because arithmetic on a signalling NaN makes NumPy warn."""
    return float(bins.view(f"u{bins.itemsize}").max().view(bins.dtype))
