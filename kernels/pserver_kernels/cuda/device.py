"""One GPU: its memory, and compiling and launching kernels on it."""

import math
from collections.abc import Iterable
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from ..arrays import Array, DType, HostArray
from ..errors import DeviceError, one_line
from .sources import CACHE_REMEDY, KERNELS, OPTIONS, source_of

THREADS = 256
MAX_BLOCKS = 1 << 20
"""Kernels stride over whatever a grid this large does not cover."""
PACK_BYTES = 16

_FILES = {name: file for file, names in KERNELS.items() for name in names}


class Device:
    """One GPU, with its memory and its compiled kernels.

    Each thread has its own current GPU, so the other methods need `current` or `use` first.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.name = f"cuda:{number}"
        self._kernels: dict[str, Any] = {}

    def current(self) -> Any:
        """A context manager, for threads that belong to the user."""
        return cupy.cuda.Device(self.number)

    def use(self) -> None:
        """For pserver's own threads. Switching back, as `current` does, would open a context on GPU 0."""
        cupy.cuda.Device(self.number).use()

    def load(self, files: Iterable[str]) -> None:
        """Compile the kernels of `files`, or fetch them from CuPy's disk cache."""
        for file in files:
            if KERNELS[file][0] in self._kernels:
                continue
            try:
                module = cupy.RawModule(code=source_of(file), options=OPTIONS, name_expressions=KERNELS[file])
                self._kernels.update({name: module.get_function(name) for name in KERNELS[file]})
            except Exception as error:  # CuPy's errors for a missing library or header share no other base.
                cache = f"; {CACHE_REMEDY}" if isinstance(error, OSError) else ""
                raise DeviceError(
                    f"device {self.name}: CuPy cannot load the kernels of {file} ({one_line(error)}); "
                    "it needs free GPU memory and the CUDA toolkit, which pip install 'cupy-cuda12x[ctk]' or "
                    f"'cupy-cuda13x[ctk]' provides{cache}"
                ) from error

    def launch(self, name: str, rows: int, columns: int, *arguments: Any) -> None:
        """Queue a kernel on the current stream, with a thread for each column of each row.

        An argument is an array on this device, a NumPy scalar of the parameter's type, or an int for an i64.
        """
        if not rows or not columns:
            return
        if name not in self._kernels:
            self.load([_FILES[name]])
        across = min(columns, THREADS)
        down = THREADS // across
        values = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
        self._kernels[name]((min(-(-rows // down), MAX_BLOCKS),), (across, down), values)

    def empty(self, shape: tuple[int, ...], dtype: npt.DTypeLike, purpose: str = "an array") -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < 1 << 60:  # CuPy's own arithmetic would overflow near 2**63.
            try:
                return cupy.empty(shape, dtype)
            except MemoryError:
                pass
        free, total = cupy.cuda.runtime.memGetInfo()
        raise MemoryError(
            f"device {self.name} has no room for {purpose} of {size / 2**20:,.1f} MiB: {free >> 20:,} MiB of "
            f"{total >> 20:,} are free; use more shards on more GPUs, a smaller table or batch, or an "
            "optimizer with less state"
        )

    def upload(self, host: HostArray) -> Array:
        """A copy that is ready for any stream."""
        array = self.empty(host.shape, host.dtype)
        if host.size:
            array.set(np.ascontiguousarray(host))
        self.wait()
        return array

    def wait(self) -> None:
        """Finish the current stream, which may still be using memory that CuPy's pool has just handed out."""
        cupy.cuda.get_current_stream().synchronize()


def pinned_bytes(size: int) -> HostArray:
    """Host memory that the GPU copies to and from without the CPU. `size` is positive."""
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def c_type(dtype: DType) -> str:
    return {"f": "float", "d": "double", "e": "u16", "H": "u16"}[dtype.char]


def pack_size(itemsize: int, width: int, *arrays: Array) -> int:
    """The elements that a thread moves at once: 16 bytes of them if every row of `arrays` is aligned."""
    offsets = [width * itemsize, *(array.data.ptr for array in arrays)]
    return 1 if any(offset % PACK_BYTES for offset in offsets) else PACK_BYTES // itemsize
