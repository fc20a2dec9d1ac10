"""Device arrays: NumPy arrays in a wrapper that host code cannot read."""

import math
import operator
from types import SimpleNamespace

import numpy as np

from . import cuda, memory
from .cuda import runtime


class ndarray:
    __array_ufunc__ = None

    def __init__(self, contents, device):
        self.contents, self.device = contents, device
        self.data = SimpleNamespace(ptr=contents.ctypes.data)
        for name in ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size"):
            setattr(self, name, getattr(contents, name))

    def __deepcopy__(self, memo):
        return on_device(np.copy, self)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self.contents)

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def get(self, *, out=None):
        with self.device:
            cuda.get_current_stream().synchronize()
        runtime.traffic[runtime.memcpyDeviceToHost] += self.nbytes
        if out is None:
            return self.contents.copy()
        assert (out.dtype, out.shape) == (self.dtype, self.shape)
        out[...] = self.contents
        return out

    def set(self, arr):
        assert (arr.dtype, arr.shape) == (self.dtype, self.shape)
        check_device(self)
        runtime.traffic[runtime.memcpyHostToDevice] += self.nbytes
        snapshot = arr.copy()
        cuda.get_current_stream().queue.append(lambda: np.copyto(self.contents, snapshot))

    def _viewed(self, function, *args, **kwargs):
        """A view needs no device work, and so must not wait for any."""
        with np.errstate(all="ignore"):
            result = function(self.contents, *args, **kwargs)
        if isinstance(result, np.ndarray) and (not result.size or np.may_share_memory(result, self.contents)):
            return ndarray(result, self.device)
        return on_device(function, self, *args, **kwargs)

    def view(self, dtype):
        return self._viewed(np.ndarray.view, dtype)

    def reshape(self, *shape):
        return self._viewed(np.ndarray.reshape, *shape)

    def ravel(self):
        return self._viewed(np.ndarray.ravel)

    def astype(self, dtype, order="K", *, copy=True):
        return self._viewed(np.ndarray.astype, dtype, order=order, copy=copy)

    @property
    def real(self):
        return self._viewed(np.real)

    def __getitem__(self, key):
        if isinstance(key, ndarray):
            return on_device(operator.getitem, self, key)
        return self._viewed(operator.getitem, key)

    def __setitem__(self, key, value):
        on_device(operator.setitem, self, key, value)

    def __iadd__(self, other):
        on_device(operator.iadd, self, other)
        return self

    def __sub__(self, other):
        return on_device(operator.sub, self, other)

    def __ge__(self, other):
        return on_device(operator.ge, self, other)

    def max(self):
        return on_device(np.max, self)

    def argmax(self):
        return on_device(np.argmax, self)


def check_device(array):
    if array.device.id != runtime.getDevice():
        raise ValueError(f"the array is on device {array.device.id}, but {runtime.getDevice()} is current")


def new_array(shape, dtype):
    shape = shape if isinstance(shape, tuple) else (shape,)
    raw = memory.allocate(math.prod(shape) * np.dtype(dtype).itemsize, runtime.getDevice())
    memory.streams[raw.ctypes.data] = cuda.get_current_stream()
    return ndarray(raw.view(dtype).reshape(shape), cuda.Device())


def from_host(host):
    array = new_array(host.shape, host.dtype)
    array.set(host)
    return array


def on_device(function, *args, **kwargs):
    """Run a NumPy function on device arrays, after what the current stream already holds."""

    def unwrap(value):
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(value, ndarray):
            check_device(value)
            return value.contents
        return tuple(map(unwrap, value)) if isinstance(value, tuple) else value

    def wrap(value):
        if value is None or isinstance(value, tuple):
            return value and tuple(map(wrap, value))
        array = new_array(value.shape, value.dtype)
        array.contents[...] = value
        return array

    cuda.get_current_stream().synchronize()
    return wrap(function(*unwrap(args), **kwargs))
