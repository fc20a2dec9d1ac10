"""The callback for Lightning."""

import glob
import secrets
import shutil
import traceback
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy

from ...checkpoint.manifest import NAME
from . import tables
from .saver import Saver

_KEY = "pserver_tables"
_TOKEN_BYTES = 4
_SUFFIX = f".tables-{'[0-9a-f]' * 2 * _TOKEN_BYTES}"


class TableCheckpoints(Callback):
    """Saves the model's tables beside each of the trainer's checkpoints, and restores and removes them with it.

    Training goes on while the tables of a `ModelCheckpoint` are written, unless `wait` is true.
    """

    _wait = False  # A subclass need not call `__init__`.

    def __init__(self, *, wait: bool = False) -> None:
        self._wait = wait

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if type(strategy).save_checkpoint is not Strategy.save_checkpoint:
            raise TypeError(
                f"pserver's TableCheckpoints does not work with {type(strategy).__name__}, which writes its own "
                "checkpoints; use a single device or DDP, or call client.save and client.load yourself"
            )
        present = strategy.checkpoint_io
        strategy.checkpoint_io = _WithTables(
            present.inner if isinstance(present, _WithTables) else present, trainer, pl_module, self._wait
        )

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if isinstance(io := trainer.strategy.checkpoint_io, _WithTables) and io.saver.has_ended:
            io.finish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(io := trainer.strategy.checkpoint_io, _WithTables):
            io.finish()


class _WithTables(CheckpointIO):
    """Lightning tells its callbacks neither where a checkpoint goes nor when one is removed, but it tells this.

    Each save has a folder of its own, so whatever dies, a checkpoint file names no other tables than its own.
    While a save is under way, no older checkpoint is removed or overwritten.
    """

    def __init__(self, inner: CheckpointIO, trainer: Trainer, model: LightningModule, wait: bool) -> None:
        self.inner = inner
        self.saver = Saver()
        self._trainer, self._model = trainer, model
        self._wait = wait
        self._replaced: list[Any] = []
        """The checkpoints to remove once the save under way is whole."""

    def finish(self) -> None:
        """Wait for the save under way. If it has failed, the checkpoints that it was to replace stay."""
        replaced, self._replaced = self._replaced, []
        if self.saver.finish():
            for path in replaced:
                self.remove_checkpoint(path)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.finish()
        file = _local(path)
        folder = file.with_name(f"{file.name}.tables-{secrets.token_hex(_TOKEN_BYTES)}")
        wait = self._wait or file.exists() or not _is_routine_save() or _is_ending(self._trainer)
        record = self.saver.save(self._model, folder, wait=wait) | {"folder": folder.name}
        self.inner.save_checkpoint(checkpoint | {_KEY: record}, path, storage_options=storage_options)
        _remove_tables(path, but=folder)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.inner.load_checkpoint(path, *args, **kwargs)
        if record := checkpoint.get(_KEY):
            folder = _local(path).resolve().with_name(record["folder"])
            tables.restore(self._model, [folder], record, _last_whole)
        else:
            warnings.warn(
                f"{str(path)!r} was saved without pserver's TableCheckpoints, so the tables' optimizer state "
                "is not restored",
                stacklevel=1,
            )
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        if self.saver.is_busy:
            self._replaced.append(path)
        else:
            self.inner.remove_checkpoint(path)
            _remove_tables(path)

    def teardown(self) -> None:
        try:
            self.finish()
        finally:
            self.inner.teardown()


def _is_routine_save() -> bool:
    """Whether a `ModelCheckpoint` is saving. Whoever else calls `save_checkpoint` expects a whole one on its return."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "lightning.pytorch.callbacks.model_checkpoint" in callers


def _is_ending(trainer: Trainer) -> bool:
    """Whether no step will follow, so that waiting costs nothing and no later save could make up for a failure."""
    epochs = trainer.current_epoch + trainer.is_last_batch
    return (
        trainer.interrupted
        or trainer.should_stop
        or 0 <= trainer.max_steps <= trainer.global_step
        or (trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs)
    )


def _last_whole(unfinished: Path) -> Path | None:
    manifests = unfinished.parent.glob(f"*{_SUFFIX}/{NAME}")
    newest_first = sorted(manifests, key=lambda manifest: -manifest.stat().st_mtime_ns)
    return next(filter(Path.exists, (manifest.parent.with_suffix("") for manifest in newest_first)), None)


def _local(path: Any) -> Path:
    if "://" in str(path):
        raise ValueError(f"pserver's TableCheckpoints needs a local or mounted folder, not {str(path)!r}")
    return Path(path).expanduser()


def _remove_tables(path: Any, but: Path | None = None) -> None:
    file = _local(path)
    for folder in file.parent.glob(glob.escape(file.name) + _SUFFIX):
        if folder != but:
            shutil.rmtree(folder)
