"""A module that serves many features with one pull."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from ..connection import connection_of
from .capture import outside_graphs
from .drop_in.module import has_own_forward
from .lookups import Lookup
from .remote import Puller, Remote, lookup_of


class EmbeddingCollection(Puller):
    """Many features, served by one pull per shard. Features may share a table or a module.

    It maps `{feature: input}` to `{feature: rows}`. An input is a tensor, or a tuple of its module's arguments.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        if not isinstance(modules, Mapping | nn.ModuleDict):
            raise TypeError(
                f"modules is a {type(modules).__name__}, expected a dict of feature names to modules"
            )
        self._features: dict[str, Remote] = {}
        for feature, module in modules.items():
            if not isinstance(module, Remote):
                raise TypeError(
                    f"feature {feature!r} is a {type(module).__module__}.{type(module).__name__}, "
                    "expected a pserver.torch.Embedding or EmbeddingBag, or a module that has been offloaded"
                )
            if has_own_forward(module):
                raise TypeError(
                    f"feature {feature!r} is a {type(module).__name__} with code or hooks of its own, "
                    "which a collection would not run; call it by itself"
                )
            self._features[feature] = module
        if len({connection_of(module.table) for module in self._features.values()}) > 1:
            raise ValueError("the features' tables belong to several clients; make one collection per client")
        # A ModuleDict would refuse features such as "items", "type" and "user.id".
        self.members = nn.ModuleList(self._features.values())

    def __getitem__(self, feature: str) -> Remote:
        return self._features[feature]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for module in self._features.values():
            module.requires_grad_(requires_grad)
        return self

    def _present(self, inputs: Mapping[str, Any]) -> list[str]:
        """In the collection's order, so that the sum of a table's gradients does not depend on the input's."""
        return [feature for feature in self._features if feature in inputs]

    def _lookups(self, inputs: Mapping[str, Any]) -> list[Lookup]:
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"the input is a {type(inputs).__name__}, expected a dict of feature names to ids"
            )
        for feature in inputs.keys() - self._features.keys():
            raise ValueError(f"there is no feature {feature!r}; the collection has {list(self._features)}")
        return [
            feature_lookup(feature, self._features[feature], *_arguments(inputs[feature]))
            for feature in self._present(inputs)
        ]

    @outside_graphs
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        pulled = self._pull(inputs)
        rows = dict(zip(self._present(inputs), pulled, strict=True))
        return {feature: rows[feature] for feature in inputs}


def feature_lookup(feature: str, module: Remote, *arguments: Any) -> Lookup:
    """A lookup whose errors name the feature."""
    try:
        lookup = lookup_of(module, *arguments)
    except (ValueError, TypeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"feature {feature!r} of {error}") from None
    lookup.feature = feature
    return lookup


def _arguments(given: Any) -> tuple[Any, ...] | list[Any]:
    # A DataLoader's collation turns a tuple into a list.
    return given if isinstance(given, (tuple, list)) else (given,)


def features_of(collection: EmbeddingCollection) -> list[str]:
    return list(collection._features)


class LocalCollection(nn.Module):
    """What `onload` makes of an EmbeddingCollection: the same call, on plain modules."""

    def __init__(self, features: list[str], members: nn.ModuleList) -> None:
        super().__init__()
        self._places = {feature: place for place, feature in enumerate(features)}
        self.members = members

    def __getitem__(self, feature: str) -> nn.Module:
        return self.members[self._places[feature]]

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {feature: self[feature](*_arguments(given)) for feature, given in inputs.items()}
