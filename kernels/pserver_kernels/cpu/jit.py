"""How kernels are compiled: ahead of their first use, cached on disk, without the GIL and without fast-math."""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

F = TypeVar("F", bound=Callable[..., Any])

FLOATS = (types.float32, types.float64)
I64 = types.int64
NONE = types.none
# Kernels allocate nothing, so they can do without Numba's runtime, which would count references, atomically, at
# each call of a helper.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


def reads(dtype: Any, ndim: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads. Writable arrays match it too."""
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(dtype, ndim, "C")


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, except that a file which cannot be read or written only costs a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(*_CACHE_ERRORS):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(*_CACHE_ERRORS):
            super().save_overload(signature, compiled)


@functools.cache
def _digest() -> str:
    """Part of the name of each kernel's cache files, which covers the sources and the model of CPU.

    Numba watches only a kernel's own file, and not those of its helpers. It also numbers the files of one name
    without a lock, so two machines that share a cache could each write their code under the other's number.
    """
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "arrays.py", folder.parent / "rules.py"]
    machine = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    return f"{zlib.crc32(machine + b''.join(path.read_bytes() for path in sources)):08x}"


def kernel(*signatures: Any) -> Callable[[F], F]:
    """Compile a function for `signatures` now, or without any, for each new set of types at its first call."""

    def compile_kernel(function: F) -> F:
        function.__qualname__ += f"_{_digest()}"
        compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
        # Where neither the install nor the user's cache folder is writable, every process compiles.
        with contextlib.suppress(RuntimeError):
            compiled._cache = _OptionalCache(function)  # `enable_caching` takes no other class.
        for signature in signatures:
            compiled.compile(signature)
        if signatures:
            compiled.disable_compile()
        return cast(F, compiled)

    return compile_kernel


def helper(function: F) -> F:
    """A function that kernels call. It is compiled into them."""
    return cast(F, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))
