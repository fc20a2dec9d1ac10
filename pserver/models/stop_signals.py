"""Lets a process finish a save before Ctrl-C or SIGTERM ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class StopSignals:
    """The first signal unwinds the `caught` block, and then has its usual effect. A second Ctrl-C waits for nothing.

    A later SIGTERM changes nothing, since a launcher may send one right after the signal that it passes on.
    """

    def __init__(self) -> None:
        self._first: int | None = None
        self._is_put_off = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {
            number: signal.signal(number, self._on_signal)
            for number in numbers
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            try:
                yield
            finally:
                for number, handler in before.items():
                    signal.signal(number, handler)
        except SystemExit:
            if self._first:
                signal.raise_signal(self._first)
            raise

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """A signal that comes in this block acts at its end."""
        self._is_put_off = True
        try:
            yield
        finally:
            self._is_put_off = False
        self._unwind()

    def _on_signal(self, number: int, frame: object) -> None:
        if self._first is None:
            self._first = number
            if not self._is_put_off:
                self._unwind()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def _unwind(self) -> None:
        if self._first:
            raise SystemExit(128 + self._first)
