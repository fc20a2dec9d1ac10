"""Training progress: a line an epoch on stdout, and a bar on the terminal if there is one."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

from pserver_trainer.models.training import Step

# Without a bar, a long epoch still shows signs of life.
_REPORT_SECONDS = 60.0


def show_progress(
    steps: Iterable[Step], epochs: int, done: int, total: int | None, terminal: str | None
) -> None:
    """Run `steps`. The loss is the epoch's mean so far on this rank; the rate counts all ranks."""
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
        stack.enter_context(bar)

        def report(line: str) -> None:
            bar.clear()
            print(line, flush=True)

        started = reported = time.monotonic()
        for epoch, group in itertools.groupby(steps, lambda step: step.epoch):
            loss, own, seen, now, line = 0.0, 0, 0, started, ""
            for step in group:
                loss, own, seen = loss + float(step.loss.value), own + step.examples, seen + step.whole
                now = time.monotonic()
                state = f"loss {loss / own:.4f}  {seen / (now - started):,.0f} examples/s"
                line = f"epoch {epoch + 1}/{epochs}  {state}"
                bar.set_postfix_str(state, refresh=False)
                bar.update()
                if bar.disable and now - reported > _REPORT_SECONDS:
                    report(f"{line}  ({seen:,} so far)")
                    reported = now
            report(line)
            started = reported = now
