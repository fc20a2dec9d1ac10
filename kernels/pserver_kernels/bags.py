"""Ragged bags of ids, whose rows are pooled into one row per bag."""

from typing import Any, Literal

import numpy as np

from .arrays import DType, HostArray, Indices, as_ids, as_values
from .errors import BadType, BadValue
from .selected_rows import check_finite


class Bags:
    """Groups of ids, each pooled into one row.

    Bag `b` holds `ids[offsets[b]:offsets[b + 1]]`, and the last runs to the end, as in `nn.EmbeddingBag`.

    Without offsets, `ids` is a matrix with one bag per row. A bag's value is the sum of its rows, each times its
    weight; `mode="mean"` divides that by the number of ids. An empty bag gives zeros. `bounds` holds the offsets,
    and then the number of ids.
    """

    __slots__ = ("bounds", "ids", "mode", "weights")

    def __init__(
        self, ids: Any, offsets: Any = None, *, weights: Any = None, mode: Literal["sum", "mean"] = "sum"
    ) -> None:
        if mode not in ("sum", "mean"):
            raise BadValue(f"mode is {mode!r}, expected 'sum' or 'mean'")
        given = np.asarray(as_ids(ids))
        self.mode = mode
        self.ids: Indices = given.reshape(-1)
        self.bounds = _even_bounds(given) if offsets is None else _ragged_bounds(given, offsets)
        self.bounds.flags.writeable = False
        values = None
        if weights is not None:
            values = np.asarray(as_values(weights, "weights"))
            if values.dtype.kind == "c":
                raise BadType(f"weights have dtype {values.dtype}, expected real numbers")
            if values.shape != given.shape:
                raise BadValue(f"weights have shape {values.shape}, expected that of ids, {given.shape}")
            check_finite(values, "weights")
        self.weights: HostArray | None = None if values is None else values.reshape(-1)

    def __setattr__(self, name: str, value: object) -> None:
        # Kernels trust the bounds to suit the ids and the weights.
        if hasattr(self, name):
            raise AttributeError(f"{name} of Bags cannot be changed; make new Bags")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.bounds) - 1


def factors_of(bags: Bags, dtype: DType) -> HostArray:
    """What each id's row is multiplied by; empty where that is 1 throughout."""
    factors = bags.weights
    if bags.mode == "mean":
        sizes = np.diff(bags.bounds)
        factors = (1 if factors is None else factors) / np.repeat(sizes, sizes)
    return np.empty(0, dtype) if factors is None else np.ascontiguousarray(factors, dtype)


def _even_bounds(ids: Indices) -> Indices:
    if ids.ndim != 2:
        raise BadValue(f"ids have shape {ids.shape}: without offsets, expected a matrix with one bag per row")
    return np.arange(len(ids) + 1, dtype=np.int64) * np.int64(ids.shape[1])


def _ragged_bounds(ids: Indices, offsets: Any) -> Indices:
    starts = np.asarray(as_ids(offsets, "offsets"))
    if ids.ndim != 1 or starts.ndim != 1:
        raise BadValue(f"ids and offsets have shapes {ids.shape} and {starts.shape}, expected two vectors")
    bounds = np.append(starts, len(ids))
    if bounds[0] != 0:
        raise BadValue(f"offsets start with {starts[:1].tolist()}, expected 0 for the first bag")
    wrong = np.flatnonzero((starts > bounds[1:]) | (starts < 0))
    if len(wrong):
        raise BadValue(
            f"offsets[{wrong[0]}] is {starts[wrong[0]]}, expected offsets that rise from 0 to at most {len(ids)}"
        )
    return bounds
