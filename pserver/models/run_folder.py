"""The folder of `pserver train --out`. docs/training.md gives its format."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pserver import Checkpoint, open_checkpoint
from pserver.models.files import TEMPORARY, replace_file, sync_folder
from pserver.models.history import History
from pserver.models.plot import Chart, draw
from pserver.models.recipe import Recipe, digest
from pserver.models.run_tag import is_of_run
from pserver.models.spreadsheet import write_csv

FORMAT = 1
_KIND = "pserver run"
_RECIPE, _NAMES, _METRICS, _CURVE = "run.json", "names.json", "metrics.json", "curve.svg"
_LOCK = "run.lock"
_NAME_LISTS = ("entities", "relations")
_GRAPH_FILES = (_NAMES, *(f"{kind}.csv" for kind in _NAME_LISTS))
_DYING_SECONDS = 1.0  # how long a run that was just killed may still hold its lock


class RunFolder:
    """The folder that keeps one run. `run.json` is written first, and makes it ours.

    The checkpoint alone says how far the run has come.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint"
        self.best = path / "best-epoch"

    @contextlib.contextmanager
    def locked(self, recipe: Recipe, names: Mapping[str, list[str]]) -> Iterator[None]:
        """Make the folder `recipe`'s, or refuse, and keep other runs out of it meanwhile."""
        if not self._exists():
            self.path.mkdir(parents=True, exist_ok=True)
        with self._exclusive():
            if not self.resumes(recipe):
                self._start(recipe)
            if names:
                self._write_json(_NAMES, names)
            for kind in _NAME_LISTS if names else ():
                if not (path := self.path / f"{kind}.csv").exists():  # It may have a user's notes in it.
                    write_csv(path, ["id", "name"], enumerate(names[kind]))
            yield

    def resumes(self, recipe: Recipe) -> bool:
        """Whether the folder has results of `recipe`. It raises if it has anything else, and writes nothing."""
        if not (self._exists() and self._has_results()):
            return False
        if difference := self.recipe().difference(recipe):
            raise ValueError(
                f"{self.path} holds a run with {difference}; "
                "repeat its command (--epochs may grow), or choose another --out"
            )
        return True

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Earlier releases lock only the folder, which on NFS other hosts do not see. So a file is locked too."""
        with _lock(self.path, os.O_RDONLY, self.path):
            if not (self.path / _LOCK).exists():
                self._has_results()  # Someone else's folder must not be left with our file in it.
            with _lock(self.path / _LOCK, os.O_RDWR | os.O_CREAT, self.path):
                yield

    def features(self) -> list[str]:
        """The columns that the folder's run was trained on, if it holds one."""
        return self.recipe().features if (self.path / _RECIPE).is_file() else []

    def recipe(self) -> Recipe:
        path = self.path / _RECIPE
        if not path.is_file():
            raise ValueError(
                f"{self.path} has no {_RECIPE}, expected a folder that `pserver train --out` wrote"
            )
        body = _read_json(path)
        if body.get("kind") != _KIND:
            raise ValueError(f"{path} is another program's file; choose another folder")
        if isinstance(body.get("format"), int) and body["format"] > FORMAT:
            raise ValueError(f"{path} has format {body['format']}, newer than {FORMAT}; upgrade pserver")
        if body.pop("checksum", None) != digest(body):
            raise ValueError(f"{path} is damaged or was edited: its checksum does not match")
        return Recipe(body["task"], body["settings"], body["data"], body["features"])

    def names(self) -> dict[str, list[str]]:
        """A graph's entities and relations, each in the order of their ids, and any that training lacks."""
        names, digests = _read_json(self.path / _NAMES), self.recipe().data
        if any(digest(names.get(kind)) != digests[kind] for kind in _NAME_LISTS):
            raise ValueError(f"{self.path / _NAMES} is damaged or was edited; train again to restore it")
        return names

    @contextlib.contextmanager
    def open_checkpoint(self, *, best: bool = False) -> Iterator[Checkpoint]:
        """The last checkpoint, or that of the `best` epoch, which no save replaces meanwhile."""
        path = self.best if best else self.checkpoint
        if best and not _is_saved(path):
            raise ValueError(f"{self.path} has kept no best epoch; leave out --best to use its last")
        if not _is_saved(path):
            raise ValueError(f"{self.path} has no checkpoint yet; let its `pserver train` run until it saves")
        with open_checkpoint(path) as checkpoint:
            if not is_of_run(checkpoint, self.recipe()):
                raise ValueError(f"{path} is not of the run that {self.path / _RECIPE} describes")
            yield checkpoint

    def best_epoch(self) -> dict[str, Any] | None:
        """The figures of the epoch that is kept as the best, if one is."""
        return self.progress(best=True)[1].best()

    def progress(self, *, best: bool = False) -> tuple[int, History]:
        """The step of the last checkpoint or the `best`, and the history up to it."""
        path = self.best if best else self.checkpoint
        if not _is_saved(path):
            return 0, History()
        with self.open_checkpoint(best=best) as checkpoint:
            try:
                return checkpoint.step, History.from_bytes(checkpoint.extra or b"")
            except (ValueError, TypeError):
                raise ValueError(f"{path} was not saved by `pserver train`") from None

    def write_metrics(self, step: int, history: History, result: Mapping[str, Any] | None) -> None:
        """Write the figures and their plot. A run that has not finished has no `result`."""
        curve = history.curve(step)
        self._write_json(
            _METRICS, {"steps": step, "result": result, "epochs": history.epochs, "curve": curve}
        )
        charts = [Chart("Training loss", "step", curve)]
        if valid := [(each["epoch"], each["valid"]["mrr"]) for each in history.epochs if each["valid"]]:
            charts.append(Chart("MRR of the valid triples", "epoch", valid))
        replace_file(self.path / _CURVE, [draw(charts).encode()])

    def owns(self, path: Path) -> bool:
        """Whether `path`, which is resolved, is part of the stored run."""
        parts = (_RECIPE, _LOCK, _METRICS, _CURVE, self.checkpoint.name, self.best.name, *_GRAPH_FILES)
        return any(path.is_relative_to((self.path / name).resolve()) for name in parts)

    def _exists(self) -> bool:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, expected a folder for the results")
        return self.path.exists()

    def _has_results(self) -> bool:
        """Raises if the folder is someone else's."""
        if (self.path / _RECIPE).exists():
            self.recipe()
            return _is_saved(self.checkpoint) or _is_saved(self.best) or (self.path / _METRICS).exists()
        if others := sorted({path.name for path in self.path.iterdir()} - {_RECIPE + TEMPORARY, _LOCK}):
            raise ValueError(
                f"{self.path} holds {others[0]!r} and no run of `pserver train`; choose a new or empty folder"
            )
        return False

    def _start(self, recipe: Recipe) -> None:
        for name in _GRAPH_FILES:
            (self.path / name).unlink(missing_ok=True)
        body = {"kind": _KIND, "format": FORMAT, **asdict(recipe)}
        self._write_json(_RECIPE, body | {"checksum": digest(body)})
        with contextlib.suppress(PermissionError):
            sync_folder(self.path.resolve().parent)

    def _write_json(self, name: str, body: Mapping[str, Any]) -> None:
        replace_file(self.path / name, [json.dumps(body, indent=1, ensure_ascii=False).encode(), b"\n"])


def _is_saved(checkpoint: Path) -> bool:
    return (checkpoint / "manifest.json").exists()


@contextlib.contextmanager
def _lock(path: Path, flags: int, folder: Path) -> Iterator[None]:
    """Lock `path` to keep other runs out of `folder`, where its file system has locks."""
    descriptor = os.open(path, flags, 0o666)
    try:
        deadline = time.monotonic() + _DYING_SECONDS
        while _is_locked_by_another(descriptor):
            if time.monotonic() > deadline:
                raise ValueError(f"{folder} is in use by another run; stop it, or choose another --out")
            time.sleep(_DYING_SECONDS / 20)
        yield
    finally:
        os.close(descriptor)


def _is_locked_by_another(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read_json(path: Path) -> dict[str, Any]:
    try:
        body = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return body if isinstance(body, dict) else {}
