"""Embedding modules that have no parameter, and whose weights are a table."""

import warnings
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from pserver_kernels.arrays import as_integer

from ..table import Table
from .calls import bags_lookup, rows_lookup
from .capture import outside_graphs
from .lookups import Lookup
from .remote import Remote
from .sources import Source


class RemoteModule(Remote):
    """A module whose weights are on the shards. It has no parameters, so DDP and dense optimizers pass it by."""

    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(f"table is {table!r}, expected what client.table returns")
        self._source = Source(table)
        self._has_warned = False
        self.num_embeddings, self.embedding_dim = table.height, table.dim
        self.padding_idx = None if padding_idx is None else _padding_id(table, padding_idx)

    @property
    def requires_grad(self) -> bool:
        return self._source.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._source.requires_grad = requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @outside_graphs
    def _rows(self, *arguments: torch.Tensor | None) -> torch.Tensor:
        served = self._source.take_served(*arguments)
        return self._pull(*arguments)[0] if served is None else served

    def extra_repr(self) -> str:
        return repr(self.table) + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "state_dict() leaves out the rows of pserver's tables; save them with client.save, "
                "or use pserver.torch.offload(..., drop_in=True)",
                stacklevel=1,
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "weight":
                raise AttributeError(
                    f"the weights of {self.table!r} are on the shards; use pserver.torch.offload(..., drop_in=True) "
                    "for a .weight, or .table.to_dense() to read them, .table.assign() to set them, "
                    "and .requires_grad_(False) to freeze them"
                )
            return super().__getattr__(name)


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
        lookup = rows_lookup(self._source, input, self.padding_idx)
        lookup.zero_padding = self._zero_padding
        return [lookup]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._rows(input)


def like_torch_embedding(table: Table, padding_idx: int | None) -> Embedding:
    """An Embedding that gives the stored row for `padding_idx`, as torch does. That need not be zeros."""
    module = Embedding(table, padding_idx)
    module._zero_padding = False
    return module


def hides_padding_row(module: RemoteModule) -> bool:
    return isinstance(module, Embedding) and module._zero_padding and module.padding_idx is not None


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
            raise ValueError(f"{self._source.subject} mode is {mode!r}, expected 'sum' or 'mean'")
        self.mode, self.include_last_offset = mode, include_last_offset

    def _lookups(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> list[Lookup]:
        lookup = bags_lookup(
            self._source,
            input,
            offsets,
            per_sample_weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
        return [lookup]

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._rows(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
