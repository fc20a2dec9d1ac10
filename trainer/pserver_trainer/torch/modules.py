"""Embedding modules whose weights are a table."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import numpy as np
import torch
from torch import nn

from pserver_kernels.arrays import HostArray, as_integer
from pserver_kernels.bags import Bags

from ..connection import connection_of
from ..table import Table
from .gradients import Piece
from .lookups import Batch, Lookup
from .prefetching import Prefetcher
from .selections import Selection, host_ids, to_host, without_id


class _Puller(nn.Module):
    """A module whose forward pass is one pull, which `prefetch` may start early."""

    def __init__(self) -> None:
        super().__init__()
        self._prefetcher = Prefetcher()

    def _lookups(self, *args: Any, **kwargs: Any) -> list[Lookup]:
        raise NotImplementedError

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pull(self, *args: Any) -> list[torch.Tensor]:
        batch = Batch(self._lookups(*args))
        return batch.outputs(self._prefetcher.rows(batch)) if batch.lookups else []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Start the pull of a coming call with these arguments. Its rows may lack this client's next step."""
        if lookups := self._lookups(*args, **kwargs):
            self._prefetcher.start(Batch(lookups))

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a pserver.torch.{type(self).__name__} holds a connection, so it cannot be pickled or copied; "
            "save model.state_dict() with client.save(path, extra=...), and build the model again after connecting"
        )


class RemoteModule(_Puller):
    """A module whose weights are on the shards. It has no parameters, so DDP and dense optimizers pass it by."""

    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(f"table is {table!r}, expected what client.table returns")
        self.table = table
        self.num_embeddings, self.embedding_dim = table.height, table.dim
        self.padding_idx = None if padding_idx is None else _padding_id(table, padding_idx)
        self.requires_grad = True
        self._pieces: list[Piece] = []

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def _lookup(self, selection: Selection, device: torch.device) -> Lookup:
        records = self.requires_grad and connection_of(self.table).session.mode != "read"
        return Lookup(self.table, selection, device, self._pieces if records else None)

    @property
    def _subject(self) -> str:
        return f"table {self.table.name!r}:"

    def extra_repr(self) -> str:
        return repr(self.table) + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "weight":
                raise AttributeError(
                    f"the weights of {self.table!r} are on the shards; use .table.to_dense() to read them, "
                    ".table.assign() to set them, and .requires_grad_(False) to freeze them"
                )
            return super().__getattr__(name)


def pieces_of(module: RemoteModule) -> list[Piece]:
    """The list in which the module's gradients gather until the step."""
    return module._pieces


def _padding_id(table: Table, given: int) -> int:
    subject = f"table {table.name!r}: padding_idx"
    if table.height is None:
        return (as_integer(given, subject, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
    return as_integer(given, subject, -table.height, table.height - 1) % table.height


class Embedding(RemoteModule):
    """An `nn.Embedding` on the shards. `padding_idx` reads as zeros and gets no gradient."""

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)
        self._zero_padding = True

    def _lookups(self, input: torch.Tensor) -> list[Lookup]:
        lookup = self._lookup(host_ids(input, f"{self._subject} input"), input.device)
        lookup.padding_idx, lookup.zero_padding = self.padding_idx, self._zero_padding
        return [lookup]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._pull(input)[0]  # type: ignore[no-any-return]


def like_torch_embedding(table: Table, padding_idx: int | None) -> Embedding:
    """An Embedding that gives the stored row for `padding_idx`, as torch does. That need not be zeros."""
    module = Embedding(table, padding_idx)
    module._zero_padding = False
    return module


class EmbeddingBag(RemoteModule):
    """An `nn.EmbeddingBag` on the shards. `padding_idx` is left out of its bag, and of the count in a mean."""

    def __init__(
        self,
        table: Table,
        mode: Literal["sum", "mean"] = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(table, padding_idx)
        if mode not in ("sum", "mean"):
            raise ValueError(f"{self._subject} mode is {mode!r}, expected 'sum' or 'mean'")
        self.mode, self.include_last_offset = mode, include_last_offset

    def _lookups(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> list[Lookup]:
        # A copy, since the caller may refill its tensor before the step.
        ids = host_ids(input, f"{self._subject} input").copy()
        weights = per_sample_weights
        starts = None if offsets is None else host_ids(offsets, f"{self._subject} offsets")
        if starts is not None and self.include_last_offset:
            if starts.ndim != 1 or starts[-1:].tolist() != [ids.size]:
                raise ValueError(
                    f"{self._subject} offsets end with {starts.reshape(-1)[-1:].tolist()}, but with "
                    f"include_last_offset they must be a vector that ends with the number of ids, {ids.size}"
                )
            starts = starts[:-1]
        if weights is not None:
            self._check_weights(weights, input)
        # The gradient of the weights needs each id's row, so then torch does the pooling.
        learned = weights is not None and (weights.requires_grad or weights.is_complex())
        fixed = None if weights is None or learned else self._own_weights(weights)
        try:
            bags = Bags(ids, starts, weights=fixed, mode=self.mode)
        except ValueError as error:
            raise ValueError(f"{self._subject} {error}") from None
        kept = bags if self.padding_idx is None else without_id(bags, self.padding_idx)
        if weights is None or not learned:
            return [self._lookup(kept, input.device)]
        weights = weights.reshape(-1)
        if self.padding_idx is not None:
            weights = weights[torch.from_numpy(bags.ids != self.padding_idx)]
        lookup = self._lookup(kept.ids, input.device)
        lookup.finish = functools.partial(_pool, kept, weights)
        return [lookup]

    def _check_weights(self, weights: object, input: torch.Tensor) -> None:
        subject = f"{self._subject} per_sample_weights"
        if self.mode != "sum":
            raise ValueError(f"{subject} need mode='sum', but the mode is {self.mode!r}")
        if not isinstance(weights, torch.Tensor):
            raise TypeError(f"{subject} is a {type(weights).__name__}, expected a tensor")
        if weights.is_complex() and self.table.dtype.kind != "c":
            raise TypeError(f"{subject} are complex, but the table's dtype is {self.table.dtype}")
        if weights.shape != input.shape:
            raise ValueError(
                f"{subject} have shape {tuple(weights.shape)}, expected that of the input, {tuple(input.shape)}"
            )

    @staticmethod
    def _own_weights(weights: torch.Tensor) -> HostArray:
        return to_host(weights.to("cpu", torch.promote_types(weights.dtype, torch.float32), copy=True))

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._pull(input, offsets, per_sample_weights)[0]  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _pool(bags: Bags, weights: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    owners = torch.from_numpy(np.repeat(np.arange(len(bags)), np.diff(bags.bounds))).to(rows.device)
    weighted = rows * weights.to(rows.dtype).unsqueeze(1)
    return rows.new_zeros(len(bags), rows.shape[1]).index_add(0, owners, weighted)


class EmbeddingCollection(_Puller):
    """Many features, served by one pull per shard. Features may share a table or a module.

    It maps `{feature: input}` to `{feature: rows}`. An input is a tensor, or a tuple of its module's arguments.
    """

    def __init__(self, modules: Mapping[str, Embedding | EmbeddingBag]) -> None:
        super().__init__()
        if not isinstance(modules, Mapping | nn.ModuleDict):
            raise TypeError(
                f"modules is a {type(modules).__name__}, expected a dict of feature names to modules"
            )
        self._features: dict[str, RemoteModule] = {}
        for feature, module in modules.items():
            if not isinstance(module, RemoteModule):
                raise TypeError(
                    f"feature {feature!r} is a {type(module).__module__}.{type(module).__name__}, "
                    "expected a pserver.torch.Embedding or EmbeddingBag"
                )
            self._features[feature] = module
        if len({connection_of(module.table) for module in self._features.values()}) > 1:
            raise ValueError("the features' tables belong to several clients; make one collection per client")
        # A ModuleDict would refuse features such as "items", "type" and "user.id".
        self.members = nn.ModuleList(self._features.values())

    def __getitem__(self, feature: str) -> RemoteModule:
        return self._features[feature]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for module in self._features.values():
            module.requires_grad_(requires_grad)
        return self

    def _present(self, inputs: Mapping[str, Any]) -> list[str]:
        """In the collection's order, which is also the step's, so that the push reuses the pull's routing."""
        return [feature for feature in self._features if feature in inputs]

    def _lookups(self, inputs: Mapping[str, Any]) -> list[Lookup]:
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"the input is a {type(inputs).__name__}, expected a dict of feature names to ids"
            )
        for feature in inputs.keys() - self._features.keys():
            raise ValueError(f"there is no feature {feature!r}; the collection has {list(self._features)}")
        lookups = []
        for feature in self._present(inputs):
            given = inputs[feature]
            # A DataLoader's collation turns a tuple into a list.
            arguments = given if isinstance(given, (tuple, list)) else (given,)
            try:
                (lookup,) = self._features[feature]._lookups(*arguments)
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, ValueError) else TypeError
                raise kind(f"feature {feature!r} of {error}") from None
            lookup.feature = feature
            lookups.append(lookup)
        return lookups

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        pulled = self._pull(inputs)
        rows = dict(zip(self._present(inputs), pulled, strict=True))
        return {feature: rows[feature] for feature in inputs}
