"""Training progress: a line per epoch on stdout, and a bar on the terminal if there is one."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

# Without a bar, a long epoch still shows signs of life.
_REPORT_SECONDS = 60.0


class Progress:
    """The loss is the epoch's mean so far on this rank; the rate counts all ranks."""

    def __init__(self, bar: tqdm[Any], epochs: int) -> None:
        self._bar, self._epochs = bar, epochs
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        self._title = f"epoch {epoch}/{self._epochs}"
        self._state = ""
        self._seen = 0
        self._started = self._reported = time.monotonic()

    def add_step(self, examples: int, loss: float) -> None:
        self._seen += examples
        now = time.monotonic()
        self._state = f"loss {loss:.4f}  {self._seen / (now - self._started):,.0f} examples/s"
        self._bar.set_postfix_str(self._state, refresh=False)
        self._bar.update()
        if self._bar.disable and now - self._reported > _REPORT_SECONDS:
            self.report(f"({self._seen:,} so far)")
            self._reported = now

    def report(self, remark: str) -> None:
        if news := "  ".join(filter(None, [self._state, remark])):
            self._bar.clear()
            print(f"{self._title}  {news}", flush=True)


@contextlib.contextmanager
def showing_progress(epochs: int, done: int, total: int | None, terminal: str | None) -> Iterator[Progress]:
    """`done` and `total` count steps. The bar goes to `terminal`, or else to stderr if that is one."""
    with contextlib.ExitStack() as stack:
        screen: TextIO = sys.stderr
        if terminal:
            with contextlib.suppress(OSError):
                screen = stack.enter_context(open(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), "w"))
        bar = tqdm(
            total=total,
            initial=done,
            unit=" steps",
            file=screen,
            disable=None,
            leave=False,
            dynamic_ncols=True,
        )
        yield Progress(stack.enter_context(bar), epochs)
