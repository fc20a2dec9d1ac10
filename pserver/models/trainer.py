"""One rank of `pserver train`. Rank 0 also reports, saves and measures the result."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import pserver
from pserver import Client
from pserver.models.findings import Findings
from pserver.models.history import History
from pserver.models.progress import Progress, showing_progress
from pserver.models.run_folder import RunFolder
from pserver.models.run_tag import check_shards, tag_of
from pserver.models.saver import Saver
from pserver.models.training import Model, Task, train


def check_folder(task: Task, out: Path, trainers: int) -> None:
    """Raise now what the ranks would raise once the shards have started."""
    with RunFolder(out).locked(task.recipe(trainers), task.names):
        pass


def run_rank(
    task: Task,
    *,
    addresses: str | None,
    epochs: int,
    out: Path | None,
    save_every: float,
    terminal: str | None,
) -> tuple[dict[str, Any], Findings] | None:
    """Train as the rank that the environment names. Rank 0 returns the final metrics, and what to tell."""
    folder = RunFolder(out) if out else None
    rank = _from_environment("RANK")
    recipe = task.recipe(_from_environment("WORLD_SIZE"))
    with contextlib.ExitStack() as stack:
        if folder and rank == 0:
            stack.enter_context(folder.locked(recipe, task.names))
        # Read before joining: a checkpoint that is saved later is never ahead of the job, so the ranks agree.
        saved, history = folder.progress() if folder else (0, History())
        job = os.environ.get("PSERVER_JOB") or "train"
        with pserver.connect(addresses, mode="read") as reader:
            trained = check_shards(reader, recipe, task.table_names, saving=folder is not None)
        client = stack.enter_context(pserver.connect(addresses, mode="sync", job=job))
        if trained and not (client.step or saved):
            client.close()  # Every rank finds the same, so the job ends and blocks no other.
            raise ValueError(
                "the shards hold this model's trained tables, but another job has run since, so their step is "
                "lost; give the --out that has its checkpoint, or use a new --data-dir or fresh shards"
            )
        model = task.build(client, tag_of(recipe))
        if folder and saved > client.step:
            client.load(folder.checkpoint)
        if rank == 0:
            _Leader(client, model, history, folder, save_every).train(epochs, terminal)
        else:
            _follow(client, model, epochs)
        if client.step > epochs * model.steps_per_epoch:
            raise ValueError(f"the run is at step {client.step:,}, past --epochs {epochs}; raise it")
        if rank:
            return None
        metrics, findings = task.measure()
        metrics["steps"] = client.step
        if folder:
            folder.write_metrics(client.step, history, metrics)
            if best := folder.best_epoch():
                findings.shown.append(
                    f"best   epoch {best['epoch']}, with valid MRR {best['valid']['mrr']:.4f}, "
                    "is kept for `pserver predict --best`"
                )
        return metrics, findings


def _follow(client: Client, model: Model, epochs: int) -> None:
    for epoch in range(epochs):
        for _ in train(client, model.epoch(epoch)):
            pass


class _Leader:
    """Rank 0's training. No step is taken without it, so each of its saves is of its own last step."""

    def __init__(
        self, client: Client, model: Model, history: History, folder: RunFolder | None, save_every: float
    ) -> None:
        self._client, self._model = client, model
        self._history = history
        self._saver = Saver(client, folder, history, save_every) if folder else None

    def train(self, epochs: int, terminal: str | None) -> None:
        client, model = self._client, self._model
        if client.step:
            print(f"resuming after step {client.step:,}", flush=True)
        with (
            self._saver.running() if self._saver else contextlib.nullcontext(),
            showing_progress(
                epochs, client.step, epochs * model.steps_per_epoch or None, terminal
            ) as progress,
        ):
            for epoch in range(1, epochs + 1):
                self._train_epoch(epoch, progress, is_last=epoch == epochs)
            if self._saver and not epochs and not client.step:
                self._saver.save(wait=True)

    def _train_epoch(self, epoch: int, progress: Progress, *, is_last: bool) -> None:
        client = self._client
        model = self._model
        history = self._history
        progress.start_epoch(epoch)
        for step in train(client, model.epoch(epoch - 1)):
            history.add_step(epoch, client.step, float(step.loss.value), step.examples)
            progress.add_step(step.whole, history.loss(epoch) or 0.0)
            if self._saver:
                self._saver.after_step()
        if client.step == epoch * model.steps_per_epoch and not history.has_ended(epoch):
            valid = model.validate() if self._saver else None
            history.end_epoch(epoch, client.step, valid)
            if self._saver:
                self._saver.keep_if_best()
                self._saver.save(wait=is_last)
            progress.report(f"valid MRR {valid['mrr']:.4f}" if valid else "")


def _from_environment(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise ValueError(f"train: {name} is {text!r}, expected a whole number; set both RANK and WORLD_SIZE")
    return int(text)
