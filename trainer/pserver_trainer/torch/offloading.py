"""Moves the embeddings of an existing model onto the shards."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from pserver_kernels.arrays import as_integer
from pserver_proto.errors import TableConflict
from pserver_proto.tables.initializers import Initializer
from pserver_proto.tables.optimizers import Optimizer

from ..client import Client
from ..table import Table
from . import torchrec
from .choosing import Choice, Local, choose
from .drop_in import stepping
from .drop_in.module import convert
from .drop_in.stand_in import StandIn
from .modules import EmbeddingBag, RemoteModule, like_torch_embedding
from .remote import remotes_in, source_of
from .uploading import upload

M = TypeVar("M", bound=nn.Module)


def offload(
    model: M,
    client: Client,
    *,
    optimizer: Optimizer | Mapping[str, Optimizer],
    exclude: Iterable[str] = (),
    prefix: str = "",
    include: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    init: Initializer | None = None,
    drop_in: bool = False,
    weight_limit: int = 256 << 20,
    wait: bool = True,
) -> M:
    """Move the weights of the `nn.Embedding` and `nn.EmbeddingBag` modules of `model` to tables, and return it.

    Each table is named `prefix` plus its module's name. `include`, `exclude`, and the keys of `optimizer` and
    `options` are such names, or patterns as for `fnmatch`. `options` holds more arguments for `client.table`.
    A table that has been written keeps its rows. Any other takes the model's, or on the meta device those of
    `init`. With `drop_in`, stock optimizers train the tables, and those of up to `weight_limit` bytes have a
    `.weight` and are in the state dict. With `wait=False`, an optimizer's step leaves the push to the background.
    Collective in sync mode.
    """
    if not isinstance(model, nn.Module) or not isinstance(client, Client):
        raise TypeError(
            f"the arguments are a {type(model).__name__} and a {type(client).__name__}, "
            "expected an nn.Module and what pserver.connect returns"
        )
    limit = as_integer(weight_limit, "weight_limit")
    choices = choose(
        model,
        include=include,
        exclude=exclude,
        optimizer=optimizer,
        init=init,
        options={} if options is None else options,
        drop_in=drop_in,
    )
    if drop_in:
        _warn_of_lone_client(client)
    try:
        tables = [
            client.table(prefix + (next(iter(each.modules)) or "weight"), **each.spec) for each in choices
        ]
    except TableConflict as error:
        raise TableConflict(f"{error}; give offload another prefix, or call client.drop_table") from None
    if client.mode != "read":
        upload(client, choices, tables)
    for choice, table in zip(choices, tables, strict=True):
        if drop_in:
            _drop_in(client, choice, table, limit)
        else:
            replacements = {module: _replacement(module, table) for module in choice.modules.values()}
            for name, module in choice.modules.items():
                model = put(model, name, replacements[module])
    for remote in remotes_in(model):
        if remote.table in tables:
            source_of(remote).waits = wait
    torchrec.batch_lookups(model)
    return model


def _warn_of_lone_client(client: Client) -> None:
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if client.mode != "read" and client.world_size == 1 < ranks:
        warnings.warn(
            f"torch.distributed has {ranks} ranks, but this client is in no job with the others, so the tables "
            "will not train as a local model would; connect every rank to the same shards with mode='sync'",
            stacklevel=3,
        )


def put(model: M, name: str, module: nn.Module) -> M:
    """Returns the model, which is `module` itself if the name is empty."""
    if not name:
        return module  # type: ignore[return-value]
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, module)
    return model


def _drop_in(client: Client, choice: Choice, table: Table, limit: int) -> None:
    modules = list(dict.fromkeys(choice.modules.values()))
    stand_in = StandIn(client, table, modules[0]._parameters)
    convert(modules, stand_in, limit)
    stepping.enrol(stand_in)
    stepping.note_replaced(choice.weight, stand_in.subject, "offload")


def _replacement(module: Local, table: Table) -> RemoteModule:
    remote: RemoteModule
    if isinstance(module, nn.EmbeddingBag):
        mode: Any = module.mode
        remote = EmbeddingBag(
            table, mode, padding_idx=module.padding_idx, include_last_offset=module.include_last_offset
        )
    else:
        remote = like_torch_embedding(table, module.padding_idx)
    return remote.requires_grad_(module.weight.requires_grad).train(module.training)
