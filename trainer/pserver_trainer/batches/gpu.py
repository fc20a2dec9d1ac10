"""Pulls and pushes of CuPy arrays. Repeats are dealt with on the GPU, so only distinct rows cross the bus."""

from collections.abc import Callable
from typing import Any

from pserver_kernels.arrays import Array, HostArray, as_real, flat
from pserver_kernels.cuda.backend import CudaBackend
from pserver_kernels.devices import backend_of


def device_of(array: Array) -> Any:
    """A context in which the array's GPU is current, whatever this thread's is."""
    return _backend(array).device.current()


def hand_over(array: Array) -> Callable[[], None]:
    """Finish this thread's work on the array's GPU. Returns what a thread of pserver's must call before it goes on.

    That thread then stays on the GPU, since going back to its default would open a context on GPU 0. It also
    takes this thread's stream: CuPy gives freed memory at once to the stream that allocated it, so a result from
    any other stream could be overwritten while the caller's kernels still read it.
    """
    backend = _backend(array)
    with backend.device.current():
        stream = backend.xp.cuda.get_current_stream()
        stream.synchronize()

    def take_over() -> None:
        backend.device.use()
        stream.use()

    return take_over


def pull_ids(ids: Array) -> tuple[HostArray, Callable[[HostArray], Array]]:
    """The distinct ids, and a function that makes the result of the pull from their rows."""
    backend = _backend(ids)
    with backend.device.current():
        distinct, inverse = backend.distinct(flat(ids))

    def spread(rows: HostArray) -> Array:
        with backend.device.current():
            result = backend.take(backend.xp.asarray(rows), inverse).reshape(*ids.shape, rows.shape[1])
            backend.device.wait()  # The caller may read the result on any stream.
        return result

    return backend.to_host(distinct), spread


def merged_gradient(ids: Array, values: Array) -> tuple[HostArray, HostArray]:
    """The distinct ids and the sums of their rows of the matrix `values`, on the host.

    The ids ascend, which also splits them: each height section is one stretch of the result.
    """
    backend = _backend(values)
    with backend.device.current():
        ids = backend.xp.asarray(ids)
        distinct, sums = backend.merge(flat(ids), as_real(flat(values).reshape(values.shape)))
    return backend.to_host(distinct), backend.to_pinned(sums).view(values.dtype)


def _backend(array: Array) -> CudaBackend:
    backend = backend_of(array)
    assert isinstance(backend, CudaBackend)
    return backend
