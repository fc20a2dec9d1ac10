"""Finds and restores the tables of one model, with their optimizer state."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from pserver_proto.errors import CheckpointError

from ...checkpoint.manifest import NAME
from ...checkpoint.reading import open_checkpoint
from ...client import Client
from ...connection import connection_of
from ..drop_in.module import DropIn, shared_of
from ..drop_in.state_dicts import StateEntry
from ..remote import remotes_in


def client_of(model: nn.Module) -> Client:
    connections = {connection_of(module.table) for module in remotes_in(model)}
    if not connections:
        raise ValueError(
            f"the {type(model).__name__} has no tables for pserver's callback; call pserver.torch.offload first"
        )
    if len(connections) > 1:
        raise ValueError(
            "the model's tables belong to several clients, and pserver's callback saves only one's"
        )
    return Client(connections.pop())


def entries_of(model: nn.Module) -> list[StateEntry]:
    return [shared_of(module).entry for module in model.modules() if isinstance(module, DropIn)]


def names_in(model: nn.Module) -> list[str]:
    return sorted({module.table.name for module in remotes_in(model)})


def holds(folder: Path, record: Mapping[str, Any]) -> bool:
    """Whether the folder has the finished save that a trainer's checkpoint records."""
    if not (folder / NAME).exists():
        return False
    with open_checkpoint(folder) as checkpoint:
        return bool(checkpoint.extra == record["id"].encode())


def restore(
    model: nn.Module, places: list[Path], record: Mapping[str, Any], last_whole: Callable[[Path], Path | None]
) -> Path:
    """Load the model's tables from whichever folder has this record's save, and return it. Every rank calls it.

    Given a folder whose save is unfinished, `last_whole` finds the trainer's checkpoint to use instead.
    """
    client = client_of(model)
    with connection_of(client).copies.turn():  # This process may still be writing them.
        found = next((folder for folder in places if holds(folder, record)), None)
    if found is None:
        for folder in places:
            if folder.is_dir() and not (folder / NAME).exists():
                other = last_whole(folder)
                advice = (
                    f"the last whole checkpoint is {str(other)!r}"
                    if other
                    else "no checkpoint beside it is whole"
                )
                raise CheckpointError(
                    f"the tables of this checkpoint are unfinished, since their save to {str(folder)!r} "
                    f"failed or was cut off; {advice}"
                )
        raise CheckpointError(
            f"the tables that were saved with this checkpoint are not in {str(places[0])!r}; "
            "move that folder together with the checkpoint"
        )
    # An asynchronous load is not collective, so one process makes it while the others wait.
    takes_turns = client.mode != "sync" and dist.is_available() and dist.is_initialized()
    if takes_turns:
        connection_of(client).wait_for_pushes()  # One in the background would land on the restored rows.
        dist.barrier()
    if not (takes_turns and dist.get_rank()):
        client.load(found, tables=names_in(model))
    if takes_turns:
        dist.barrier()
    return found
