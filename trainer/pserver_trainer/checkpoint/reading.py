"""Reads a checkpoint's tables into memory, to use them without shards."""

import contextlib
import os
from typing import Any, Self

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, as_ids, check_range
from pserver_kernels.cpu.stored import first_rows, widened
from pserver_proto.checks import as_number

from ..attributes import TableAttributes
from .folders.chain import open_chain
from .folders.folder import Folder, folder_to_read
from .source import Source


def open_checkpoint(path: str | os.PathLike[str], *, timeout: float = 1800.0) -> "Checkpoint":
    """Open a checkpoint, which no save replaces until it is closed, unless it is in a store.

    `timeout` bounds the wait for a save.
    """
    return Checkpoint(folder_to_read(path), as_number(timeout, "timeout"))


class Checkpoint:
    """A checkpoint that is open for reading, until `close` or the end of a `with` block. Made by `open_checkpoint`."""

    def __init__(self, folder: Folder, timeout: float) -> None:
        with contextlib.ExitStack() as stack:
            chain = stack.enter_context(open_chain(folder, timeout))
            self._source = Source(chain, None, optimizer_state=False)
            self._lock: contextlib.ExitStack | None = stack.pop_all()
        self.step = self._source.manifest.step
        self.extra = self._source.extra

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def tables(self) -> list[str]:
        """The names of its tables, sorted."""
        return sorted(table.spec.name for table in self._source.tables)

    def tag(self, name: str) -> str | None:
        """A table's tag, without reading its rows."""
        return self._source.manifest.table(name).spec.tag

    def table(self, name: str) -> "CheckpointTable":
        """Read a table's weights into memory. The result stays usable after `close`."""
        if self._lock is None:
            raise ValueError(f"the checkpoint has been closed; read table {name!r} before that")
        return CheckpointTable(self._source, name)


class CheckpointTable(TableAttributes):
    """A table's weights in this process's memory. Made by `Checkpoint.table`."""

    def __init__(self, source: Source, name: str) -> None:
        table = source.manifest.table(name)
        self._spec = table.spec
        form = table.spec.row_format
        ids = np.empty(source.count(table), np.int64)
        values = np.empty((len(ids), form.width), form.stored_dtype)
        done = 0
        for records in source.records(table):
            place = slice(done, done + len(records["ids"]))
            ids[place] = records["ids"]
            values[place] = records["values"]
            done = place.stop
        order = np.argsort(ids)
        self._ids = ids[order]
        self._values = values[order]

    def contains(self, ids: Any) -> HostArray:
        """Whether each id has a stored row."""
        return self._find(self._checked(ids))[1] | self._spec.is_dense

    def pull(self, ids: Any) -> HostArray:
        """The rows of `ids`, as the shards would give them: an id that is not stored has its first values."""
        given = self._checked(ids)
        flat, form = given.reshape(-1), self._spec.row_format
        places, stored = self._find(flat)
        rows = np.empty((len(flat), form.width), form.stored_dtype)
        rows[stored] = self._values[places[stored]]
        rows[~stored] = first_rows(form, flat[~stored])
        return widened(rows, form.dtype).view(self.dtype).reshape(*given.shape, self.dim)

    def to_dense(self) -> HostArray:
        """The whole of a table that has a height."""
        if self.height is None:
            raise ValueError(f"{self._spec} has no height, so it has no dense form; use pull")
        if len(self._ids) == self.height and not self.storage_dtype:
            return self._values.view(self.dtype).copy()
        return self.pull(np.arange(self.height))

    def _checked(self, ids: Any) -> Indices:
        subject = f"{self._spec}: ids"
        given = np.asarray(as_ids(ids, subject))
        if self.height is not None:
            check_range(given, self.height, subject)
        return given

    def _find(self, ids: Indices) -> tuple[Indices, HostArray]:
        """Each id's place among the stored rows, and whether it is there."""
        places = np.searchsorted(self._ids, ids)
        return places, np.searchsorted(self._ids, ids, side="right") > places
