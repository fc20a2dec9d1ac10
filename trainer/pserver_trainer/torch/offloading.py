"""Moves the embeddings of an existing model onto the shards."""

import logging
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn

from pserver_proto.tables.initializers import Zeros
from pserver_proto.tables.optimizers import Optimizer

from ..client import Client
from ..connection import connection_of
from ..protocol.tables import sections_of
from ..table import Table
from .modules import EmbeddingBag, RemoteModule, like_torch_embedding
from .selections import to_host

M = TypeVar("M", bound=nn.Module)
Local: TypeAlias = nn.Embedding | nn.EmbeddingBag
logger = logging.getLogger("pserver")

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_CHUNK_BYTES = 64 << 20
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def offload(
    model: M, client: Client, *, optimizer: Optimizer, exclude: Iterable[str] = (), prefix: str = ""
) -> M:
    """Replace the `nn.Embedding` and `nn.EmbeddingBag` modules of `model`, in place, and return it.

    Each weight becomes a table, named `prefix` plus its module's name, and the modules named in `exclude` stay.
    A table that has been trained keeps its rows; any other takes the model's. Collective in sync mode.
    """
    if not isinstance(model, nn.Module) or not isinstance(client, Client):
        raise TypeError(
            f"the arguments are a {type(model).__name__} and a {type(client).__name__}, "
            "expected an nn.Module and what pserver.connect returns"
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is {optimizer!r}, expected a spec such as pserver.Adagrad(lr=0.1)")
    chosen = _choose(model, {exclude} if isinstance(exclude, str) else set(exclude))
    for name, module in chosen.items():
        if problem := _unsupported(module) or _tie(module, model, chosen.values()):
            raise ValueError(
                f"module {name!r} {problem}; change that, or keep it local with exclude=[{name!r}]"
            )

    tables: dict[torch.Tensor, Table] = {}
    for name, module in chosen.items():
        if (weight := module.weight) not in tables:
            tables[weight] = client.table(
                prefix + (name or "weight"),
                height=weight.shape[0],
                dim=weight.shape[1],
                dtype=str(weight.dtype).removeprefix("torch."),
                optimizer=optimizer,
                init=Zeros(),
            )
    if client.mode != "read":
        _upload(client, tables)

    remote = {module: _replacement(module, tables[module.weight]) for module in chosen.values()}
    for name, module in chosen.items():
        if not name:
            return remote[module]  # type: ignore[return-value]
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, remote[module])
    return model


def _choose(model: nn.Module, exclude: set[str]) -> dict[str, Local]:
    """The modules to replace, under every name that each has."""
    found = {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, Local)}
    if unknown := sorted(exclude - found.keys()):
        raise ValueError(f"exclude names {unknown}, but the model's embeddings are {list(found)}")
    staying = {found[name] for name in exclude}
    if not (chosen := {name: module for name, module in found.items() if module not in staying}):
        raise ValueError(f"the {type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to offload")
    return chosen


def _unsupported(module: Local) -> str:
    weight = module.weight
    if type(module) not in (nn.Embedding, nn.EmbeddingBag) or "forward" in vars(module):
        return f"is a {type(module).__name__} with code of its own, which would be lost"
    if module.max_norm is not None:
        return "has max_norm, which changes rows as it reads them"
    if module.scale_grad_by_freq:
        return "has scale_grad_by_freq, which is not supported"
    if isinstance(module, nn.EmbeddingBag) and module.mode == "max":
        return "has mode='max', expected 'sum' or 'mean'"
    if weight.dtype not in _DTYPES:
        return f"has dtype {weight.dtype}, expected one of {', '.join(map(str, _DTYPES))}"
    if weight.is_meta:
        return "is on the meta device, so it has no weights to keep"
    hooks = [getattr(module, kind) for kind in _HOOKS]
    if any(hooks) or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return "has hooks, which would be lost"
    return ""


def _tie(module: Local, model: nn.Module, chosen: Iterable[Local]) -> str:
    """Sharing survives only among the replaced modules, and only where they hold the same Parameter."""
    weight, leaving = module.weight, set(chosen)
    for owner_name, owner in model.named_modules():
        for name, other in owner.named_parameters(owner_name, recurse=False):
            if other is weight:
                tied = owner not in leaving
            else:
                tied = _same_memory(other, weight) and (weight.requires_grad or other.requires_grad)
            if tied:
                return f"shares its weight with {name!r}, and the two would drift apart"
    return ""


def _same_memory(other: torch.Tensor, weight: torch.Tensor) -> bool:
    plain = type(other) is nn.Parameter and other.layout == torch.strided
    return plain and other.data_ptr() == weight.data_ptr() != 0


def _upload(client: Client, tables: dict[torch.Tensor, Table]) -> None:
    # No step can pass without this rank, so every rank of a job finds the same tables trained.
    infos = connection_of(client).describe()
    for weight, table in tables.items():
        if any(section.steps for section in sections_of(infos, table.name).values()):
            logger.warning(
                "table %r has been trained, so it keeps its rows rather than the model's", table.name
            )
            continue
        rows = max(1, _CHUNK_BYTES // (table.dim * table.dtype.itemsize + 8))
        for start in range(0, len(weight), rows):
            # As in DDP, rank 0's weights count. The other ranks join each round with no rows.
            chunk = to_host(weight.detach()[start : start + (rows if client.rank == 0 else 0)])
            table.assign(np.arange(start, start + len(chunk)), chunk)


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
