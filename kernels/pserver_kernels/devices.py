"""Chooses the kernels for a device or an array. A backend's modules are imported when it is first asked for."""

import functools
from typing import Any

from .arrays import is_cupy
from .backend import Backend


@functools.cache
def get_backend(device: str) -> Backend:
    """The kernels of "cpu", "cuda" or "cuda:K"."""
    if device == "cpu":
        from .cpu.backend import CpuBackend

        return CpuBackend()
    kind, colon, number = device.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"device is {device!r}, expected 'cpu', 'cuda' or 'cuda:K'")
    from .cuda import open_device

    return open_device(int(number or 0))


def backend_of(*arrays: object) -> Backend:
    """The kernels of the first array that is on a GPU, else those of the CPU."""
    gpu: Any = next(filter(is_cupy, arrays), None)
    return get_backend("cpu" if gpu is None else f"cuda:{gpu.device.id}")
