"""Counts how much of a file never occurred in training, which shows that it is written in another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pserver.models.arrays import Array
from pserver.models.ctr.features import BIAS, Ids
from pserver.models.findings import listed


class Familiarity:
    """The columns and the rows, so far, that have no value which occurred in training."""

    def __init__(self, features: Sequence[str]) -> None:
        self._features = features
        self._known_columns = np.zeros(len(features), np.bool_)
        self._rows = self._strange_rows = self._first_strange = 0

    def add(self, lines: NDArray[np.int64], known: Array) -> None:
        """Count some rows. `known` says of each value whether it occurred, and starts with a column per feature."""
        self._known_columns |= known[:, : len(self._features)].any(axis=0)
        if len(strange := lines[~known.any(axis=1)]) and not self._strange_rows:
            self._first_strange = int(strange[0])
        self._rows += len(lines)
        self._strange_rows += len(strange)

    def add_ids(self, lines: NDArray[np.int64], ids: Ids, contains: Callable[[Ids], Array]) -> None:
        self.add(lines, contains(ids) & (ids != BIAS))

    def notes(self, rows: str = "rows") -> Iterator[str]:
        columns = zip(self._features, self._known_columns, strict=True)
        if self._rows and (unknown := [name for name, known in columns if not known]):
            yield (
                f"no value of the columns {listed(unknown)} occurred in training, in {self._rows:,} {rows}; "
                "write them as in the training file, or if each row has its own, train with --ignore for them"
            )
        if self._strange_rows:
            yield (
                f"no value occurred in training for {self._strange_rows:,} of {self._rows:,} {rows}, "
                f"the first on line {self._first_strange}"
            )
