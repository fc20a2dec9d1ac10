"""Moving host arrays through a GPU in pieces, with buffers that are allocated once.

Pieces alternate between two streams. While one is on the bus or in a kernel, the CPU fills or empties the
pinned buffer of the other.
"""

import itertools
import threading
from collections.abc import Callable

import cupy
import numpy as np

from ..arrays import Array, HostArray, address_of
from .device import Device, pinned_bytes

_ALIGNMENT = 256
_SPARE_BYTES = 16 << 10
"""Room in a piece for alignment and for arrays whose size does not depend on its rows."""
PIECE_BYTES = (4 << 20) - _SPARE_BYTES
"""CuPy rounds pinned buffers up to a power of two."""


class StagingStream:
    """A stream, with a pinned buffer and a device buffer of the same layout."""

    def __init__(self, device: Device, size: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pinned = pinned_bytes(size)
        self._buffer = device.empty((size,), np.uint8, "a transfer buffer")
        self._used = 0
        self._results: list[tuple[HostArray, HostArray]] = []
        device.wait()

    def send(self, host: HostArray, target: Array | None = None) -> Array:
        """Queue a copy of `host` to `target`, by default an array that lasts until the piece is finished."""
        pinned, mirror = self._take(host)
        target = mirror if target is None else target
        np.copyto(pinned, host)
        self._copy(target.data.ptr, address_of(pinned), host.nbytes, cupy.cuda.runtime.memcpyHostToDevice)
        return target

    def blank(self, like: HostArray) -> Array:
        """An uninitialised array that lasts until the piece is finished."""
        return self._take(like)[1]

    def receive(self, array: Array, out: HostArray) -> None:
        """Queue a copy of an array that `send` or `blank` made. `finish` completes it."""
        start = array.data.ptr - self._buffer.data.ptr
        pinned = self._pinned[start : start + out.nbytes].view(out.dtype).reshape(out.shape)
        self._copy(address_of(pinned), array.data.ptr, out.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
        self._results.append((out, pinned))

    def finish(self) -> None:
        used, results = self._used, self._results
        self._used = 0
        self._results = []
        if used:
            self.stream.synchronize()
        for out, pinned in results:
            np.copyto(out, pinned)

    def _take(self, like: HostArray) -> tuple[HostArray, Array]:
        span = slice(self._used, self._used + like.nbytes)
        self._used = span.stop + -span.stop % _ALIGNMENT
        return (
            self._pinned[span].view(like.dtype).reshape(like.shape),
            self._buffer[span].view(like.dtype).reshape(like.shape),
        )

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        cupy.cuda.runtime.memcpyAsync(target, source, size, kind, self.stream.ptr)


class Pipeline:
    """Two staging streams, which one thread uses at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._staging: list[StagingStream] = []
        self._piece_bytes = 0

    def prepare(self, row_bytes: int) -> None:
        """Allocate all that `run` needs for rows of up to this size."""
        size = max(row_bytes, PIECE_BYTES)
        self._device.use()
        with self._lock:
            if size > self._piece_bytes:
                self._staging = [StagingStream(self._device, size + _SPARE_BYTES) for _ in range(2)]
                self._piece_bytes = size

    def run(self, rows: int, row_bytes: int, queue: Callable[[StagingStream, slice], None]) -> None:
        """Call `queue(staging, piece)` for each piece of `range(rows)`, and wait for all that it queued.

        It may take `row_bytes` per row from the stream, and no empty array. Pieces may run at the same time.
        """
        self._device.use()
        with self._lock:
            step = max(1, self._piece_bytes // row_bytes)
            try:
                for staging, start in zip(itertools.cycle(self._staging), range(0, rows, step)):
                    staging.finish()
                    with staging.stream:
                        queue(staging, slice(start, min(start + step, rows)))
            finally:
                for staging in self._staging:
                    staging.finish()
