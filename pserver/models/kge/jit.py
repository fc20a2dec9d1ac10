"""Compiles the graph models' inner loops."""

import contextlib
import inspect
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, except that a file which cannot be read or written only costs a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(*_CACHE_ERRORS):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(*_CACHE_ERRORS):
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` at its first call, and cache it on disk if there is a place to write."""
    # Numba reuses the numbered files of one name, so a race or a failed write could leave other code in them.
    machine = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    function.__qualname__ += f"_{zlib.crc32(machine + Path(inspect.getfile(function)).read_bytes()):08x}"
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)  # `enable_caching` takes no other class.
    return compiled  # type: ignore[no-any-return]
