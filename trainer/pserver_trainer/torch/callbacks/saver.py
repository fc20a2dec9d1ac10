"""Saves a model's tables while its trainer goes on."""

import logging
import secrets
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from pserver_proto.errors import PServerError

from . import tables

logger = logging.getLogger("pserver")

_FORMAT = 1
_SHORT_SECONDS = 0.5
"""A save that ends this soon is waited for, so that small tables are never missing from a checkpoint."""


class Saver:
    """The saves of one callback, on the rank that writes the checkpoints. At most one is under way."""

    def __init__(self) -> None:
        self._under_way: tuple[Future[None], Path] | None = None
        self._last_has_failed = False
        self.last_whole: Path | None = None
        """The folder of the last save that is known to have ended well."""

    @property
    def is_busy(self) -> bool:
        """Whether there is a save that `finish` has yet to look at."""
        return self._under_way is not None

    @property
    def has_ended(self) -> bool:
        """Whether there is such a save, and `finish` would not have to wait for it."""
        return self._under_way is not None and self._under_way[0].done()

    def save(self, model: nn.Module, folder: Path, *, wait: bool) -> dict[str, Any]:
        """Returns the record for the trainer's checkpoint, whose `id` is also the `extra` of the tables' one.

        After a failure it always waits, since only such a save is sure to get through.
        """
        self.finish()
        save_id = secrets.token_hex(8)
        outcome = tables.client_of(model).save(
            folder, extra=save_id.encode(), tables=tables.names_in(model), wait=wait or self._last_has_failed
        )
        if outcome:
            outcome.add_done_callback(_report)
            self._under_way = outcome, folder
            futures.wait([outcome], _SHORT_SECONDS)
        else:
            self.last_whole, self._last_has_failed = folder, False
        return {"format": _FORMAT, "id": save_id}

    def finish(self) -> bool:
        """Wait for the save under way, and say whether the last one is whole. A fault of the disk is raised."""
        if self._under_way:
            outcome, folder = self._under_way
            error = outcome.exception()
            self._under_way, self._last_has_failed = None, error is not None
            if error is None:
                self.last_whole = folder
            elif not isinstance(error, PServerError) or isinstance(error.__cause__, OSError):
                raise error
        return not self._last_has_failed


def _report(outcome: Future[None]) -> None:
    """The trainer may never call again. Taking the error also keeps it from the user's own next save."""
    if error := outcome.exception():
        logger.warning(
            "the trainer's last checkpoint lacks its tables and cannot be resumed from, so training will wait "
            "for the next save: %s",
            error,
        )
