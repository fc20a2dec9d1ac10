"""Loading into a table whose spec is not the saved one: what may differ, and what that does to the rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.first_values import fill_first_values
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import ROW_FILE_BYTES
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records


def target_spec(saved: TableSpec, present: TableSpec | None, shards: int, optimizer_state: bool) -> TableSpec:
    """The spec to load into. A table that exists keeps its own, which must suit the saved rows.

    The tag comes with the optimizer state, since the weights alone may be the start of another run.
    """
    if not optimizer_state:
        saved = dataclasses.replace(saved, tag=present.tag if present else None)
    if present is None:
        fits = saved.sections is None or len(saved.sections) == shards
        return saved if fits else dataclasses.replace(saved, sections=None)
    if present.height is not None and (saved.height is None or saved.height > present.height):
        raise CheckpointError(
            f"{saved} exists with height {present.height}, which cannot hold the saved one, {saved.height}; "
            "drop it first"
        )
    keys = ("height", "sections", "placement", "reduce", "expire_after", "tag")
    free: dict[str, Any] = {key: getattr(present, key) for key in keys}
    if not optimizer_state:
        free["optimizer"] = present.optimizer
    elif type(saved.optimizer) is type(rule := present.optimizer):
        free["optimizer"] = dataclasses.replace(saved.optimizer, lr=rule.lr, decay=rule.decay)
    if saved.is_dense:
        free["init"] = present.init
    if difference := present.differences(dataclasses.replace(saved, **free), shards):
        raise CheckpointError(f"{saved} exists with another spec: {difference}; drop it first")
    return dataclasses.replace(present, tag=saved.tag)


def unsaved_ids(saved: TableSpec, target: TableSpec) -> range:
    """The ids that a table which stores every row may not find in the checkpoint."""
    return range(_always_stored(saved), _always_stored(target))


def _always_stored(spec: TableSpec) -> int:
    return spec.height if spec.is_dense and spec.height else 0


class FirstRows:
    """New rows for the ids that a checkpoint lacks.

    No id may come twice, since a copy of any of a load's messages may reach its shard after the later ones.
    """

    def __init__(self, saved: TableSpec, target: TableSpec) -> None:
        self._unsaved, self._form = unsaved_ids(saved, target), target.row_format
        self._found = np.zeros(0 if saved.is_dense else len(self._unsaved), np.bool_)

    def leave_out(self, saved_ids: Indices) -> None:
        if len(self._found):
            self._found[saved_ids] = True

    def __iter__(self) -> Iterator[Records]:
        unsaved, form, found = self._unsaved, self._form, self._found
        piece = max(ROW_FILE_BYTES // (form.row_bytes + 8), 1)
        for start in unsaved[::piece]:
            ids = np.arange(start, min(start + piece, unsaved.stop))
            ids = ids[~found[ids]] if len(found) else ids
            values = np.empty((len(ids), form.width), form.dtype)
            fill_first_values(form.first, ids, values)
            yield {"ids": ids, "values": values}
