"""Brings a model's tables back from the shards, as plain torch modules."""

import os
from typing import TypeVar

from torch import nn

from pserver_proto.limits import size_text

from ..table import Table
from . import rows, torchrec
from .collection import EmbeddingCollection, LocalCollection, features_of
from .drop_in import stepping
from .drop_in.module import DropIn, revert
from .drop_in.stand_in import StandIn
from .modules import EmbeddingBag, RemoteModule, hides_padding_row
from .offloading import put
from .remote import Remote, remotes_in, source_of

M = TypeVar("M", bound=nn.Module)


def onload(model: M) -> M:
    """Give every remote module of `model` its rows as a local weight, in place, and return the model.

    Modules that share a table share the weight. The tables stay on the shards, and so does their optimizer state.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, expected an nn.Module")
    weights = _weights(remotes_in(model))
    local: dict[nn.Module, nn.Module] = {}
    for module, weight in weights.items():
        source = source_of(module)
        if isinstance(module, DropIn) and isinstance(source, StandIn):
            stepping.withdraw(source)
            revert(module, weight)
        elif isinstance(module, RemoteModule):
            local[module] = _plain(module, weight)
    named = list(model.named_modules(remove_duplicate=False))
    for _, module in named:
        if isinstance(module, EmbeddingCollection):
            local[module] = LocalCollection(features_of(module), module.members).train(module.training)
    for name, module in named:
        if module in local:
            model = put(model, name, local[module])
    torchrec.unbatch_lookups(model)
    return model


def _weights(modules: list[Remote]) -> dict[Remote, nn.Parameter]:
    """All are pulled before any module changes."""
    heights = {}
    for module in modules:
        source = source_of(module)
        if module.table.height is None:
            raise ValueError(
                f"{source.subject} it has no height, so it cannot be a weight; use client.export"
            )
        if isinstance(source, StandIn) and source.sharded is not None:
            raise ValueError(
                f"{source.subject} its module belongs to FSDP2; build a plain model, and load the state dict into it"
            )
        _check_fits(module.table, module.table.height)
        heights[module] = module.table.height
    shared: dict[object, nn.Parameter] = {}
    weights = {}
    for module, height in heights.items():
        source = source_of(module)
        zeroed = (
            module.padding_idx if isinstance(module, RemoteModule) and hides_padding_row(module) else None
        )
        trains = source.parameter.requires_grad if isinstance(source, StandIn) else source.requires_grad
        key = source if isinstance(source, StandIn) else (module.table.name, zeroed, trains)
        if key not in shared:
            values = rows.read(module.table, 0, height)
            if zeroed is not None:
                values[zeroed] = 0
            shared[key] = nn.Parameter(
                values.to(source.parameter) if isinstance(source, StandIn) else values, trains
            )
        weights[module] = shared[key]
    return weights


def _check_fits(table: Table, height: int) -> None:
    size = height * table.dim * table.dtype.itemsize
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"table {table.name!r}: as a weight it takes {size_text(size)}, over this machine's "
            f"{size_text(memory)}; leave it on the shards, or write it to a file with client.export"
        )


def _plain(module: RemoteModule, weight: nn.Parameter) -> nn.Module:
    height, dim = weight.shape
    plain: nn.Embedding | nn.EmbeddingBag
    if isinstance(module, EmbeddingBag):
        plain = nn.EmbeddingBag(
            height,
            dim,
            mode=module.mode,
            include_last_offset=module.include_last_offset,
            padding_idx=module.padding_idx,
            _weight=weight,
        )
    else:
        plain = nn.Embedding(height, dim, module.padding_idx, _weight=weight)
    plain.weight = weight
    return plain.train(module.training)
