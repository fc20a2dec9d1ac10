"""A stand-in for the part of CuPy that pserver uses, for machines with no GPU. Put its parent on PYTHONPATH.

The real kernel sources run on the host under shim.h. It is stricter than a GPU, so that faults which real
hardware shows only now and then always show here:

- Work queued on a stream does not run until something waits for that stream.
- New memory holds garbage and ends at a page that faults. A misaligned load traps.
- Arrays do not mix with NumPy's, nor with those of another device, and a launch checks its argument types.
- There are two devices, of HOST_CUPY_BYTES each.
- Once the file HOST_CUPY_FAULT appears, a wait fails with the CUDA error whose number it holds.
"""

import numpy as np

from . import cuda
from .arrays import from_host, ndarray, new_array, on_device
from .kernels import RawModule

__all__ = ["RawModule", "cuda", "ndarray"]
__version__ = "14.1.0"


def empty(shape, dtype=float):
    return new_array(shape, dtype)


def zeros(shape, dtype=float):
    array = new_array(shape, dtype)
    cuda.get_current_stream().queue.append(lambda: array.contents.fill(0))
    return array


def asarray(a, dtype=None):
    if not isinstance(a, ndarray):
        return from_host(np.asarray(a, dtype, order="C"))
    if a.device.id != cuda.runtime.getDevice():
        return from_host(np.asarray(a.get(), dtype))
    return a.astype(dtype or a.dtype, copy=False)


def copyto(dst, src):
    on_device(np.copyto, dst, src)


def argsort(a):
    return on_device(np.argsort, a, kind="stable")


def cumsum(a):
    return on_device(np.cumsum, a)


def concatenate(tup):
    return on_device(np.concatenate, tuple(tup))


def unique(ar, *, return_inverse=False):
    return on_device(np.unique, ar, return_inverse=return_inverse)
