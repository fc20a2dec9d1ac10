"""RawModule, by way of the host's C++ compiler."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from . import cuda
from .arrays import check_device, ndarray

_HERE = Path(__file__).parent
_COMPILE = [
    *(os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off"),
    *("-fno-strict-aliasing", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"),
    *("-x", "c++", "-"),
]


def _build(source):
    folder = _HERE / "build"
    folder.mkdir(exist_ok=True)
    library = folder / f"{hashlib.sha256(repr((_COMPILE, source)).encode()).hexdigest()[:32]}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            subprocess.run([*_COMPILE, "-o", partial], input=source.encode(), check=True)
            partial.rename(library)
    return ctypes.CDLL(library)


class RawModule:
    def __init__(self, *, code, options, name_expressions):
        assert isinstance(options, tuple)
        self._names = list(name_expressions)
        exports = "".join(f"EXPORT({number}, {name})\n" for number, name in enumerate(self._names))
        self._library = _build((_HERE / "shim.h").read_text() + code + exports)

    def get_function(self, name):
        number = self._names.index(name)
        signature = self._library[f"signature_{number}"]
        signature.restype = ctypes.c_char_p
        return RawKernel(name, signature().decode().split(), self._library[f"launch_{number}"])


class RawKernel:
    def __init__(self, name, parameters, launch):
        self._name, self._parameters, self._launch = name, parameters, launch

    def __call__(self, grid, block, args):
        (blocks,), (x, y) = grid, block
        assert isinstance(args, tuple) and 0 < blocks < 2**31 and 0 < x * y <= 1024
        words = b"".join(self._word(*pair) for pair in zip(self._parameters, args, strict=True))
        # `args` stay alive until the kernel has run, as memory does in a pool that belongs to a stream.
        cuda.get_current_stream().queue.append(lambda args=args: self._launch(blocks, x, y, words))

    def _word(self, parameter, value):
        if isinstance(value, ndarray):
            check_device(value)
            assert value.flags.c_contiguous
            kind, value = "*" if parameter == "*" else "*" + value.dtype.str[1:], np.uint64(value.data.ptr)
        else:
            kind = value.dtype.str[1:]
        assert kind == parameter, f"{self._name} takes {self._parameters}, but got {kind} for {parameter}"
        return value.tobytes().ljust(8, b"\0")
