"""Rank 0's saves to the run folder, most of which go on beside the training."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from pserver import Client, PServerError
from pserver.models.history import History
from pserver.models.run_folder import RunFolder
from pserver.models.stop_signals import StopSignals


class _Save(NamedTuple):
    """A save in the background, with the step and the history that it holds."""

    outcome: Future[None]
    step: int
    history: History


class Saver:
    """Saves one run. The folder's metrics are written once their checkpoint is whole, so they are never ahead of it."""

    def __init__(self, client: Client, folder: RunFolder, history: History, every: float) -> None:
        self._client, self._folder, self._history = client, folder, history
        self._every = every
        self._saved_at = time.monotonic()
        self._under_way: _Save | None = None
        self._last_has_failed = False
        self._signals = StopSignals()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The block in which the training runs. However it ends, a save that is under way is finished first."""
        with self._signals.caught():
            try:
                yield
            finally:
                with self._signals.put_off():
                    self._finish()

    def after_step(self) -> None:
        """Save if it is time to, without ever waiting for an earlier save."""
        if self._under_way:
            if self._under_way.outcome.done():
                with self._signals.put_off():
                    self._finish()
        elif time.monotonic() - self._saved_at >= self._every:
            self.save(wait=False)

    def save(self, *, wait: bool) -> None:
        """Save the present step. After a failure it always waits, since only such a save is sure to get through."""
        client, history = self._client, self._history
        with self._signals.put_off():
            self._finish()
            wait = wait or self._last_has_failed
            if outcome := client.save(self._folder.checkpoint, extra=history.to_bytes(), wait=wait):
                self._under_way = _Save(outcome, client.step, copy.deepcopy(history))
            else:
                self._note_whole(client.step, history)

    def keep_if_best(self) -> None:
        """Keep the epoch that has just ended, if no other has so good a validation figure.

        Call this before the epoch's own save: a run that resumes from that never ends the epoch again.
        """
        history = self._history
        if history.best() is not history.epochs[-1]:
            return
        # A run that resumed from its shards may lack the kept epoch in its history.
        kept = self._folder.best_epoch()
        if kept is None or history.epochs[-1]["valid"]["mrr"] > kept["valid"]["mrr"]:
            with self._signals.put_off():
                self._finish()
                self._client.save(self._folder.best, extra=history.to_bytes())

    def _finish(self) -> None:
        save, self._under_way = self._under_way, None
        if not save:
            return
        try:
            save.outcome.result()
        except PServerError as error:
            if isinstance(error.__cause__, OSError):
                raise  # The disk would refuse the next save too.
            self._last_has_failed = True
            # The launcher holds a rank's stderr back until the rank ends.
            print(
                f"warning: step {save.step:,} was not saved, so training will wait for the next save: "
                f"{error}",
                flush=True,
            )
        else:
            self._note_whole(save.step, save.history)

    def _note_whole(self, step: int, history: History) -> None:
        self._folder.write_metrics(step, history, None)
        self._saved_at = time.monotonic()
        self._last_has_failed = False
