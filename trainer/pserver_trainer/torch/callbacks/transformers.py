"""The callback for `transformers.Trainer`."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from pserver_proto.errors import CheckpointError

from ...checkpoint.manifest import NAME
from ..callers import caller
from . import tables
from .saver import Saver

_FOLDER = "pserver-tables"


class TableCheckpoints(TrainerCallback, ExportableState):
    """Saves the model's tables in each of the trainer's checkpoint folders, and restores them on a resume.

    The save begins when the trainer asks for this callback's state. That is before it writes the file that
    completes a checkpoint, and before it removes older ones, whereas `on_save` comes after both.
    Training goes on while the tables are written, unless `wait` is true or that could lose a checkpoint.
    """

    def __init__(self, *, wait: bool = False) -> None:
        self._wait = wait
        self._saver = Saver()
        self._record: dict[str, Any] = {}
        self._run: tuple[nn.Module, Any, Any, Any] | None = None
        """The model, and the trainer's arguments, state and control."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # On a resume, the trainer loads the model's state dict before any callback is told.
        for entry in tables.entries_of(kwargs["model"]):
            entry.awaits_restore = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        tables.client_of(model)
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {"args": {}, "attributes": {}})
        self._saver.finish()
        self._saver.last_whole = (
            self._restore(model, _checkpoint(args, state), saved) if state.global_step else None
        )
        for entry in tables.entries_of(model):
            entry.verify()
        self._run = model, args, state, control

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saver.has_ended:
            self._saver.finish()

    def state(self) -> dict[str, Any]:
        if self._run and caller() == "transformers.trainer":  # A new TrainerState asks too.
            model, args, state, control = self._run
            if not (checkpoint := _checkpoint(args, state).absolute()).is_dir():
                raise CheckpointError(
                    f"the trainer's checkpoint is not in {str(checkpoint)!r}, as in a hyperparameter search, "
                    "so pserver's TableCheckpoints cannot save the tables with it"
                )
            folder = checkpoint / _FOLDER
            self._saver.finish()
            wait = (
                self._wait
                or control.should_training_stop
                or _must_wait(checkpoint, self._saver.last_whole, args, state)
            )
            self._record = self._saver.save(model, folder, wait=wait) | {"folder": str(folder)}
        return {"args": {"wait": True} if self._wait else {}, "attributes": {"_record": self._record}}

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run = None
        self._saver.finish()
        if args.load_best_model_at_end and state.best_model_checkpoint:
            best = Path(state.best_model_checkpoint)
            self._restore(kwargs["model"], best, self._saved_in(best))

    def _saved_in(self, checkpoint: Path) -> Any:
        saved = json.loads((checkpoint / "trainer_state.json").read_bytes())["stateful_callbacks"]
        return saved.get(type(self).__name__, {})

    def _restore(self, model: nn.Module, checkpoint: Path, saved: dict[str, Any]) -> Path | None:
        if record := saved.get("attributes", {}).get("_record"):
            return tables.restore(
                model, [checkpoint / _FOLDER, Path(record["folder"])], record, self._last_whole
            )
        warnings.warn(
            "the checkpoint was saved without pserver's TableCheckpoints, so the tables' optimizer state "
            "is not restored",
            stacklevel=1,
        )
        return None

    def _last_whole(self, unfinished: Path) -> Path | None:
        for checkpoint in reversed(_checkpoints_in(unfinished.parent.parent)):
            with contextlib.suppress(OSError, ValueError, KeyError, CheckpointError):
                if tables.holds(checkpoint / _FOLDER, self._saved_in(checkpoint)["attributes"]["_record"]):
                    return checkpoint
        return None


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _checkpoints_in(folder: Path) -> list[Path]:
    """All that the trainer's rotation counts, in the order of their steps."""
    found = filter(Path.is_dir, folder.glob("checkpoint-*"))
    return sorted(found, key=lambda path: (len(path.name), path.name))


def _must_wait(checkpoint: Path, last_whole: Path | None, args: Any, state: Any) -> bool:
    """Whether the trainer relies on this checkpoint, or is about to destroy the last one that is whole."""
    best = Path(state.best_model_checkpoint).absolute() if state.best_model_checkpoint else None
    return bool(
        args.push_to_hub
        or (args.load_best_model_at_end and best == checkpoint)
        or (checkpoint / _FOLDER / NAME).exists()
        or not _rotation_spares(last_whole, checkpoint, best, args.save_total_limit)
    )


def _rotation_spares(last_whole: Path | None, new: Path, best: Path | None, limit: int | None) -> bool:
    """The trainer keeps the new checkpoint and the best, and then the latest up to its limit, by time or by step."""
    if limit is None or limit <= 0:
        return True
    if limit == 1:
        return False
    by_step = _checkpoints_in(new.parent)
    if len(by_step) <= limit:
        return True
    if last_whole is None:
        return False
    latest = [last_whole.parent.absolute(), new]
    by_time = sorted(by_step, key=lambda path: path.stat().st_mtime)
    return by_step[-2:] == by_time[-2:] == latest and (limit > 2 or best in (None, *latest))
