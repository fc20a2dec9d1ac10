"""Serves each of TorchRec's collections with one pull.

A hook pulls the rows of all the features before the collection's own `forward` runs. That then calls its modules
one by one as usual, and each finds its result waiting.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..connection import connection_of
from .capture import outside_graphs
from .collection import feature_lookup
from .drop_in.module import has_own_forward
from .lookups import Batch
from .remote import Remote, remotes_in, source_of
from .sources import Served

_HOOKS = "pserver_hooks"


def _collections(model: nn.Module) -> list[nn.Module]:
    library = sys.modules.get("torchrec.modules.embedding_modules")
    kinds = (library.EmbeddingBagCollection, library.EmbeddingCollection) if library else ()
    return [module for module in model.modules() if isinstance(module, kinds)]


def batch_lookups(model: nn.Module) -> None:
    for collection in _collections(model):
        if remotes_in(collection) and _HOOKS not in vars(collection):
            vars(collection)[_HOOKS] = (
                collection.register_forward_pre_hook(_serve, with_kwargs=True),
                collection.register_forward_hook(_forget, always_call=True),
            )


def unbatch_lookups(model: nn.Module) -> None:
    for collection in _collections(model):
        for hook in vars(collection).pop(_HOOKS, ()):
            hook.remove()


def _calls(collection: Any, features: Any) -> Iterator[tuple[str, Remote, tuple[Any, ...]]]:
    """The calls that the collection will make. `to_dict` gives it the same tensors as here."""
    is_pooled = hasattr(collection, "embedding_bags")
    modules = collection.embedding_bags if is_pooled else collection.embeddings
    jagged = features.to_dict()
    for config in collection.embedding_bag_configs() if is_pooled else collection.embedding_configs():
        if isinstance(module := modules[config.name], Remote) and not has_own_forward(module):
            for name in config.feature_names:
                ids = jagged[name]
                bags = (
                    (ids.offsets(), ids.weights() if collection.is_weighted() else None) if is_pooled else ()
                )
                yield name, module, (ids.values(), *bags)


@outside_graphs
def _serve(collection: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    features = args[0] if args else kwargs.get("features")
    if not isinstance(features, sys.modules["torchrec.sparse.jagged_tensor"].KeyedJaggedTensor):
        return
    calls = list(_calls(collection, features))
    if len({connection_of(module.table) for _, module, _ in calls}) == 1:
        batch = Batch([feature_lookup(name, module, *arguments) for name, module, arguments in calls])
        for (_, module, arguments), rows in zip(calls, batch.pull(), strict=True):
            source_of(module).served[id(arguments[0])] = Served(arguments, rows)


@outside_graphs
def _forget(collection: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    for module in remotes_in(collection):
        source_of(module).served.clear()
