"""How kernels are compiled: ahead of their first use, cached on disk, without the GIL and without fast-math."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types

F = TypeVar("F", bound=Callable[..., Any])

FLOATS = (types.float32, types.float64)
I64 = types.int64
NONE = types.none


def reads(dtype: Any, ndim: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads. Writable arrays match it too."""
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(dtype, ndim, "C")


def kernel(*signatures: Any) -> Callable[[F], F]:
    """Compile a function for `signatures` now, or without any, for each new set of types at its first call."""

    def compile_kernel(function: F) -> F:
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        compiled = numba.njit(**options)(function)
        # Where neither the install nor the user's cache folder is writable, every process compiles.
        with contextlib.suppress(RuntimeError):
            compiled.enable_caching()
        for signature in signatures:
            compiled.compile(signature)
        if signatures:
            compiled.disable_compile()
        return cast(F, compiled)

    return compile_kernel


def helper(function: F) -> F:
    """A function that kernels call. It is compiled into them."""
    return cast(F, numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function))
