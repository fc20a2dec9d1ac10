"""Loading into a table whose spec is not the saved one: what may differ."""

import dataclasses
from typing import Any

from pserver_proto.errors import CheckpointError
from pserver_proto.tables.spec import TableSpec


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
    keys = ("height", "sections", "placement", "reduce", "expire_after", "tag", "tier")
    free: dict[str, Any] = {key: getattr(present, key) for key in keys}
    if not optimizer_state:
        free["optimizer"] = present.optimizer
    elif type(saved.optimizer) is type(rule := present.optimizer):
        free["optimizer"] = dataclasses.replace(saved.optimizer, lr=rule.lr, decay=rule.decay)
    if saved.is_dense:
        free["init"] = present.init
    # The storage may differ too. It is taken out of both, since one's may not suit the other's `init`.
    wanted = dataclasses.replace(saved, **free, storage_dtype=None)
    if difference := dataclasses.replace(present, storage_dtype=None).differences(wanted, shards):
        raise CheckpointError(f"{saved} exists with another spec: {difference}; drop it first")
    return dataclasses.replace(present, tag=saved.tag)
