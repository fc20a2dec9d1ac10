"""One blocking call on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Future[Any])


def in_background(call: Callable[[], T], name: str) -> Future[T]:
    """Start `call` now. Unlike an executor's thread, one that nobody waits for does not delay the exit."""
    future: Future[T] = running(Future())
    threading.Thread(target=fulfil, args=(future, call), name=name, daemon=True).start()
    return future


def running(future: F) -> F:
    """The future, which can no longer be cancelled."""
    future.set_running_or_notify_cancel()
    return future


def fulfil(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
