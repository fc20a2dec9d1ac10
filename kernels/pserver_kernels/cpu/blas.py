"""Limits the threads of NumPy's BLAS, which has read its environment long before a program can say what it needs."""

import ctypes
import importlib

_SETTERS = (
    *(f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")),
    "MKL_Set_Num_Threads",
    "bli_thread_set_num_threads",
    "flexiblas_set_num_threads",
)


def use_one_thread() -> bool:
    """Returns whether the library is known. Call it in the thread that multiplies: OpenMP's limit is per thread."""
    try:
        # A search of this module for a symbol also covers the libraries that it is linked with.
        library = ctypes.CDLL(importlib.import_module("numpy.linalg._umath_linalg").__file__)
    except (ImportError, OSError):
        return False
    setters = [getattr(library, name) for name in _SETTERS if hasattr(library, name)]
    for setter in setters:
        setter(ctypes.c_int64(1))
    return bool(setters)
