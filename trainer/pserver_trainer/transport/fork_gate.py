"""Keeps this process's other threads out of gRPC while one of them forks.

gRPC prepares for a fork only if no thread is inside it. Otherwise the child inherits a poller that belongs to
threads which it does not have, and its own connections fail or crash. There is no lock here, since an exception
from a signal handler could leave one held.
"""

import os
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.0005
_PATIENCE_SECONDS = 5.0
"""After this the fork goes ahead, since most children never use gRPC."""

_inside: dict[int, Callable[[], None] | None] = {}
"""The threads that are in gRPC, each with the function that ends its wait."""
_forking: set[int] = set()


def enter(wake: Callable[[], None] | None = None) -> None:
    """Call this before going into gRPC, and `leave` afterwards. It returns once no fork is under way.

    A thread that may wait for long passes `wake`. The forking thread calls that, and the woken one must then
    call `enter` again.
    """
    thread = threading.get_ident()
    _inside[thread] = wake
    while _forking and thread not in _forking:
        leave()
        time.sleep(_POLL_SECONDS)
        _inside[thread] = wake


def leave() -> None:
    _inside.pop(threading.get_ident(), None)


def _close() -> None:
    _forking.add(threading.get_ident())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for wake in _others():
        if wake:
            wake()
    while _others() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _others() -> list[Callable[[], None] | None]:
    return [wake for thread, wake in _inside.copy().items() if thread not in _forking]


def _open_in_parent() -> None:
    _forking.discard(threading.get_ident())


def _open_in_child() -> None:
    _inside.clear()
    _forking.clear()


os.register_at_fork(before=_close, after_in_parent=_open_in_parent, after_in_child=_open_in_child)
