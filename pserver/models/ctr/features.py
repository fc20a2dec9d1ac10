"""Turns a click log into batches of labels and 64-bit feature ids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pserver import hash_ids
from pserver.models.readers.cells import parse_label, parse_number
from pserver.models.readers.click_files import Block, ClickFile
from pserver.models.readers.delimited import clean

_UNLABELLED_ROWS = 4096
_BIAS = hash_ids("", salt="")


class Batch(NamedTuple):
    """One rank's share of a batch of examples."""

    labels: NDArray[np.bool_]
    ids: NDArray[np.int64]  # a row per example: one id per feature, and a constant one for the bias
    whole: int  # the examples of all ranks


class ClickData:
    """The examples of one file. The id of a value is `hash_ids(value, salt=column name)`."""

    def __init__(self, file: ClickFile, numeric: Sequence[str]) -> None:
        self.file = file
        self.features = sorted(file.features)
        self.numeric = sorted(numeric)
        self._negative: float | None = None

    def batches(self, size: int, rank: int = 0, world_size: int = 1, skip: int = 0) -> Iterator[Batch | None]:
        """Yield a rank's share of each run of `size` rows, in file order; None for the first `skip` runs.

        Every rank yields the same number of batches, so its share of the last may be empty.
        """
        labels = np.empty(0, np.bool_)
        ids = np.empty((0, len(self.features) + 1), np.int64)
        share = len(range(rank, size, world_size))
        rows = done = 0
        for block in itertools.chain(self.file.blocks(), [None]):
            if block is not None:
                numbers = np.arange(rows, rows + len(block.origins))
                rows += len(numbers)
                mine = np.flatnonzero((numbers % size % world_size == rank) & (numbers >= skip * size))
                if len(mine):
                    labels = np.concatenate([labels, self._labels(block)[mine]])
                    ids = np.concatenate([ids, self._ids(block.take(mine))])
            complete = rows // size if block is not None else math.ceil(rows / size)
            for number in range(done, complete):
                if number < skip:
                    yield None
                    continue
                yield Batch(labels[:share], ids[:share], min(size, rows - number * size))
                labels, ids = labels[share:], ids[share:]
            done = complete

    def unlabelled(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Yield the lines of some rows and their ids, in file order, with or without labels in the file."""
        for block in self.file.blocks():
            if not self.file.has_header and self.file.label in self.file.names:
                self._labels(block)  # Only their values show that the first column holds labels.
            for start in range(0, len(block.origins), _UNLABELLED_ROWS):
                some = block.take(np.arange(start, min(start + _UNLABELLED_ROWS, len(block.origins))))
                yield some.origins, self._ids(some)

    def _labels(self, block: Block) -> NDArray[np.bool_]:
        texts, index = _distinct(block.columns[self.file.label])
        values = [parse_label(text) for text in texts]
        for i, value in enumerate(values):
            if value is None:
                cause = f"the label is {texts[i]!r}, expected 0 or 1, -1 or 1, or true or false"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause)
            if value < 1 and self._negative not in (None, value):
                cause = "the labels include both 0 and -1; write every negative label the same way"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause)
            if value < 1:
                self._negative = value
        labels: NDArray[np.bool_] = (np.array(values) == 1)[index]
        return labels

    def _ids(self, block: Block) -> NDArray[np.int64]:
        ids = np.full((len(block.origins), len(self.features) + 1), _BIAS)
        for j, name in enumerate(self.features):
            texts, index = _distinct(block.columns[name])
            if name in self.numeric:
                values = _buckets(self._numbers(block, name, texts, index))
            else:
                values = list(map(clean, texts))
            ids[:, j] = hash_ids(values, salt=name)[index]
        return ids

    def _numbers(self, block: Block, name: str, texts: list[str], index: Any) -> NDArray[np.float64]:
        numbers = np.empty(len(texts))
        for i, text in enumerate(texts):
            try:
                numbers[i] = parse_number(text, european=self.file.separator == ";")
            except ValueError as error:
                cause = f"column {name!r} holds {text!r}, {error}"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause) from None
        return numbers


def open_clicks(
    train: Path, test: Path, label: str | None = None, numeric: Sequence[str] | None = None
) -> tuple[ClickData, ClickData]:
    """Open both files, and check their columns and first rows."""
    first, second = ClickFile(train, label), ClickFile(test, label)
    if odd := sorted(set(first.features) ^ set(second.features)):
        has, lacks = (train, test) if odd[0] in first.features else (test, train)
        raise ValueError(f"{lacks}: found no column {odd[0]!r}, which {has} has; the files must match")
    numbers = first.numeric if numeric is None else [clean(name).casefold() for name in numeric]
    if unknown := [name for name in numbers if name not in first.features]:
        raise ValueError(f"{train}: --numeric names {unknown[0]!r}, expected some of {first.features}")
    pair = ClickData(first, numbers), ClickData(second, numbers)
    for data in pair:
        next(data.batches(1))
    return pair


def _distinct(column: Any) -> tuple[list[str], NDArray[np.int32]]:
    """Return a column's distinct values, in order of first use, and each row's position among them."""
    encoded = pa.concat_arrays(column.chunks).dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()


def _buckets(numbers: NDArray[np.float64]) -> list[str]:
    """Name each number's bucket: tenths within ±2, and floor(ln(|v|)²) with its sign beyond."""
    sizes = np.abs(numbers)
    logarithmic = 21 + np.floor(np.log(np.maximum(sizes, 2)) ** 2)
    buckets = np.sign(numbers) * np.where(sizes > 2, logarithmic, np.round(np.minimum(sizes, 2) * 10))
    return list(map(str, (buckets + 0.0).tolist()))  # Adding zero turns -0.0 into 0.0.
