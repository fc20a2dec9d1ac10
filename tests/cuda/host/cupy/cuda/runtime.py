import collections
import ctypes
import os
import threading
import weakref
from pathlib import Path

from .. import memory

memcpyHostToDevice, memcpyDeviceToHost = 1, 2
streams = weakref.WeakValueDictionary()
traffic = collections.Counter()
"""The bytes that have crossed the bus, by direction."""
contexts = set()
"""Each thread's name with each device that it has made current, which opens a context there."""
_FATAL = (700, 719)
_fault_file = os.environ.get("HOST_CUPY_FAULT")
_lasting = []


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def raise_fault():
    """The file is taken once. As in CUDA, a fatal error then comes at every wait, and another only at this one."""
    if _fault_file and (path := Path(_fault_file)).exists():
        status = int(path.read_text())
        path.unlink()
        if status not in _FATAL:
            raise CUDARuntimeError(status)
        _lasting.append(status)
    if _lasting:
        raise CUDARuntimeError(_lasting[0])


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, collections.defaultdict(list)


thread = _Thread()


def getDeviceCount():
    return 2


def getDevice():
    return thread.device


def setDevice(device):
    thread.device = device
    contexts.add((threading.current_thread().name, device))


def deviceSynchronize():
    for stream in list(streams.values()):
        if stream.device_id == thread.device:
            stream.synchronize()


def getDeviceProperties(device):
    return {"name": b"the host stand-in, which is no GPU"}


def memGetInfo():
    return memory.capacity - memory.used(thread.device), memory.capacity


def memcpyAsync(dst, src, size, kind, stream):
    device = streams[stream].device_id
    places = {memcpyHostToDevice: (device, "pinned"), memcpyDeviceToHost: ("pinned", device)}[kind]

    def copy():
        assert (memory.place_of(dst, size), memory.place_of(src, size)) == places
        ctypes.memmove(dst, src, size)
        traffic[kind] += size

    streams[stream].queue.append(copy)
