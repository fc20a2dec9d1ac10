"""A GPU behind the kernel interface. Kernels on CuPy arrays run on the caller's current stream."""

from collections.abc import Sequence

import cupy

from ..arrays import Array, HostArray, Indices
from ..backend import RowStore
from ..errors import DeviceError, one_line
from ..rules import RowFormat
from . import flat, groups
from .device import Device, pack_size, pinned_bytes
from .pipeline import Pipeline
from .sources import KERNELS, ROWS_AT_ONCE
from .store import CudaStore

_STORE_FILES = [file for file in KERNELS if file != "groups.cu"]


class CudaBackend:
    """The CUDA kernels of one GPU, behind the `Backend` interface."""

    xp = cupy

    def __init__(self, number: int) -> None:
        self.device = Device(number)
        self.name = self.device.name
        self._pipelines = Pipeline(self.device), Pipeline(self.device)

    def to_host(self, array: Array) -> HostArray:
        with self.device.current():
            host: HostArray = array.get()
        return host

    def to_pinned(self, array: Array) -> HostArray:
        """As `to_host`, but without the driver's extra copy. CuPy keeps the buffer for the next call."""
        if not array.size:
            return self.to_host(array)
        with self.device.current():
            out: HostArray = pinned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
            array.get(out=out)
        return out

    def distinct(self, ids: Array) -> tuple[Array, Array]:
        """Each int64 id once, ascending, and where each input is among them."""
        with self.device.current():
            return groups.find_runs(self.device, ids)[:2]

    def take(self, values: Array, index: Array) -> Array:
        count, size = len(index), values.shape[1] * values.itemsize
        with self.device.current():
            out = self.device.empty((count, values.shape[1]), values.dtype)
            word, width = ("char", size) if size % 4 or values.data.ptr % 4 else ("u32", size // 4)
            pack = pack_size(4, width, values, out) if word == "u32" else 1
            threads = -(-count // ROWS_AT_ONCE)
            self.device.launch(
                f"take<{word},{pack}>", threads, width // pack, values, index, count, width, out
            )
        return out

    def merge(self, ids: Array, values: Array) -> tuple[Array, Array]:
        with self.device.current():
            runs = groups.find_runs(self.device, ids)
            return runs.distinct, groups.sum_runs(self.device, runs, values)

    def split(self, ids: Array, starts: Indices) -> tuple[Array, Indices]:
        with self.device.current():
            return groups.split(self.device, ids, starts)

    def add(self, arrays: Sequence[Array]) -> Array:
        with self.device.current():
            return flat.add(self.device, arrays)

    def real_part(self, values: Array) -> Array:
        with self.device.current():
            return flat.real_part(self.device, values)

    def peak(self, values: Array) -> float:
        with self.device.current():
            bins = self.device.upload(flat.empty_bins(values.dtype))
            flat.raise_bins(self.device, values, bins)
            return flat.largest(bins.get())

    def store(self, row_format: RowFormat, capacity: int | None) -> RowStore:
        # Loading takes GPU memory, so it cannot wait for an update that is already promised.
        self.warm_up()
        return CudaStore(self.device, *self._pipelines, row_format, capacity)

    def warm_up(self) -> None:
        try:
            self.device.use()
            for pipeline in self._pipelines:
                pipeline.prepare(1)
            self.device.load(_STORE_FILES)
        except DeviceError:
            raise
        except (MemoryError, RuntimeError) as error:
            raise DeviceError(
                f"device {self.name} cannot start ({one_line(error)}); "
                "see in nvidia-smi whether other processes fill or hold it"
            ) from error

    def check_alive(self) -> None:
        # CUDA reports an error that has spoiled the context at every later call, and any other error once.
        try:
            self.device.use()
            cupy.cuda.runtime.deviceSynchronize()
        except RuntimeError as error:
            raise DeviceError(
                f"device {self.name} has failed ({one_line(error)}), and only a new process can use it again; "
                "if this repeats, look for Xid errors in dmesg"
            ) from error
