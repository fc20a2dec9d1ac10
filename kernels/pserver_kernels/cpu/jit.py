"""How kernels are compiled: ahead of their first use, cached on disk, without the GIL and without fast-math."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types

F = TypeVar("F", bound=Callable[..., Any])

FLOATS = (types.float32, types.float64)
I64 = types.int64
NONE = types.none
# Kernels allocate nothing, so they can do without Numba's runtime, which would count references, atomically, at
# each call of a helper.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def reads(dtype: Any, ndim: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads. Writable arrays match it too."""
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(dtype, ndim, "C")


@functools.cache
def _sources_digest() -> str:
    """Part of each kernel's cache key. Numba watches only a kernel's own file, and not those of its helpers."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "arrays.py", folder.parent / "rules.py"]
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


def kernel(*signatures: Any) -> Callable[[F], F]:
    """Compile a function for `signatures` now, or without any, for each new set of types at its first call."""

    def compile_kernel(function: F) -> F:
        function.__qualname__ += f"_{_sources_digest()}"
        compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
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
    return cast(F, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))
