"""Makes many reads of a file at once, through Linux's asynchronous I/O.

A solid-state disk is several times as fast with many reads in flight, and a thread for each would cost more than
the read. Python has no binding of these calls, and containers usually forbid `io_uring`.
"""

import ctypes
import errno
import functools
import os
import platform
import threading

import numpy as np

from pserver_kernels.arrays import Indices, address_of

_IN_FLIGHT = 128
_SYSTEM_CALLS = {
    "x86_64": {"setup": 206, "getevents": 208, "submit": 209},
    "aarch64": {"setup": 0, "submit": 2, "getevents": 4},
}
_REQUEST = np.dtype(
    [
        ("before", "V20"),
        ("descriptor", "u4"),
        ("address", "i8"),
        ("size", "i8"),
        ("offset", "i8"),
        ("after", "V16"),
    ]
)
"""`struct iocb`. With its other fields zero, it is a plain read."""
_RESULT = 2
"""Which of the four numbers of a `struct io_event` is the count of bytes, or a negative error."""

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int) -> int:
    number = _SYSTEM_CALLS[platform.machine()][name]
    while (result := int(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return result


class Reader:
    """A queue of reads. It lasts as long as its process, since the system takes long to remove one."""

    def __init__(self) -> None:
        if platform.machine() not in _SYSTEM_CALLS:
            raise OSError(errno.ENOSYS, f"the disk tier runs on {' and '.join(_SYSTEM_CALLS)} only")
        context = ctypes.c_long()
        _call("setup", _IN_FLIGHT, ctypes.addressof(context))
        self._context = context.value
        self._lock = threading.Lock()

    def read(self, descriptor: int, offsets: Indices, sizes: Indices, addresses: Indices) -> None:
        """Fill the memory at each address, or raise OSError. Either way, no read is in flight afterwards."""
        count = len(offsets)
        requests, events = np.zeros(count, _REQUEST), np.empty((count, 4), np.int64)
        requests["descriptor"], requests["address"] = descriptor, addresses
        requests["size"], requests["offset"] = sizes, offsets
        pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(count)
        with self._lock:
            self._run(pointers, events)
        if (code := -int(events[:, _RESULT].min(initial=0))) > 0:
            raise OSError(code, os.strerror(code))
        if events[:, _RESULT].sum() != sizes.sum():
            raise OSError(errno.EIO, "it has been cut short")

    def _run(self, pointers: Indices, events: Indices) -> None:
        sent = done = 0
        try:
            while sent < len(pointers):
                batch = min(len(pointers) - sent, _IN_FLIGHT // 4)
                sent += _call("submit", self._context, batch, address_of(pointers[sent:]))
                if sent - done > _IN_FLIGHT * 3 // 4:
                    done += self._collect(_IN_FLIGHT // 4, events[done:sent])
        finally:
            while done < sent:
                done += self._collect(sent - done, events[done:sent])

    def _collect(self, at_least: int, events: Indices) -> int:
        return _call("getevents", self._context, at_least, len(events), address_of(events), 0)


@functools.cache
def reader_of(pid: int) -> Reader:
    """A forked child cannot use its parent's."""
    return Reader()
