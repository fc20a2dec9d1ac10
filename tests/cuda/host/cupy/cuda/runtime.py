import collections
import ctypes
import threading
import weakref

from .. import memory

memcpyHostToDevice, memcpyDeviceToHost = 1, 2
streams = weakref.WeakValueDictionary()
traffic = collections.Counter()
"""The bytes that have crossed the bus, by direction."""


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, collections.defaultdict(list)


thread = _Thread()


def getDeviceCount():
    return 2


def getDevice():
    return thread.device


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
