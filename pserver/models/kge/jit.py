"""Compiles the graph models' inner loops."""

import contextlib
from collections.abc import Callable

import numba


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` at its first call, and cache it on disk if there is a place to write."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled  # type: ignore[no-any-return]
