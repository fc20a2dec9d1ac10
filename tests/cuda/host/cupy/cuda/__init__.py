import collections
import threading

from .. import memory
from . import runtime

_running = threading.RLock()


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else device

    def use(self):
        assert 0 <= self.id < runtime.getDeviceCount()
        runtime.setDevice(self.id)
        return self

    def __enter__(self):
        self._before = runtime.thread.device
        return self.use()

    def __exit__(self, *args):
        runtime.setDevice(self._before)


class Stream:
    def __init__(self, *, non_blocking=False):
        self.ptr, self.device_id, self.queue = id(self), runtime.getDevice(), collections.deque()
        runtime.streams[self.ptr] = self

    def __enter__(self):
        assert self.device_id == runtime.getDevice(), "the stream belongs to another device"
        runtime.thread.streams[self.device_id].append(self)
        return self

    def __exit__(self, *args):
        runtime.thread.streams[self.device_id].pop()

    def use(self):
        assert self.device_id == runtime.getDevice(), "the stream belongs to another device"
        runtime.thread.streams[self.device_id][-1:] = [self]

    def synchronize(self):
        runtime.raise_fault()
        with _running:
            while self.queue:
                self.queue.popleft()()


def _default_stream(number):
    with Device(number):
        return Stream()


_DEFAULT_STREAMS = [_default_stream(number) for number in range(runtime.getDeviceCount())]


def get_current_stream():
    device = runtime.getDevice()
    return (runtime.thread.streams[device] or [_DEFAULT_STREAMS[device]])[-1]


def alloc_pinned_memory(size):
    return memoryview(memory.allocate(size, "pinned"))
