"""Turns a click log into batches of labels and 64-bit feature ids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pserver import hash_ids
from pserver.models.readers.cells import clean, parse_label, parse_number
from pserver.models.readers.click_files import Block, ClickFile

Ids = NDArray[np.int64]
"""A row per example: one id per feature, `BIAS`, and then its bags' further values, padded with `BIAS`."""

BIAS = hash_ids("", salt="")
_MOST_IN_A_BAG = 1000
_PIECE_ROWS = 4096


@dataclass(frozen=True)
class Roles:
    """What the columns are for. Each list is sorted, and a feature that is not numeric or split is text."""

    label: str | None  # A file to predict may have none.
    features: list[str]
    numeric: list[str]
    split: list[str]
    split_on: str


class Batch(NamedTuple):
    """One rank's share of a batch of examples."""

    labels: NDArray[np.bool_]
    ids: Ids
    origins: NDArray[np.int64]  # the line or row of each example
    whole: int  # the examples of all ranks


class ClickData:
    """The examples of one file. The id of a value is `hash_ids(value, salt=column name)`."""

    def __init__(self, file: ClickFile, roles: Roles) -> None:
        self.file, self.roles = file, roles
        self._kinds = dict.fromkeys(roles.numeric, "number") | dict.fromkeys(roles.split, "bag")
        self._negative: float | None = None

    def kind(self, feature: str) -> str:
        return self._kinds.get(feature, "text")

    def blocks(self) -> Iterator[Block]:
        """Yield the file's rows. Bags are padded to the longest in their block, so those blocks are short."""
        blocks = self.file.blocks(self.roles.features, self.roles.label)
        return _pieces(blocks) if self.roles.split else blocks

    def batches(self, size: int, rank: int = 0, world_size: int = 1, skip: int = 0) -> Iterator[Batch | None]:
        """Yield a rank's share of each run of `size` rows, in file order; None for the first `skip` runs.

        Every rank yields the same number of batches, so its share of the last may be empty.
        """
        labels, origins = np.empty(0, np.bool_), np.empty(0, np.int64)
        ids = np.empty((0, len(self.roles.features) + 1), np.int64)
        share = len(range(rank, size, world_size))
        rows = done = 0
        for block in itertools.chain(self.blocks(), [None]):
            if block is not None:
                numbers = np.arange(rows, rows + len(block.origins))
                rows += len(numbers)
                mine = np.flatnonzero((numbers % size % world_size == rank) & (numbers >= skip * size))
                if len(mine):
                    labels = np.concatenate([labels, self.labels(block)[mine]])
                    origins = np.concatenate([origins, block.origins[mine]])
                    ids = _stacked(ids, self.ids(block.take(mine)))
            complete = rows // size if block is not None else math.ceil(rows / size)
            for number in range(done, complete):
                if number < skip:
                    yield None
                    continue
                whole = min(size, rows - number * size)
                yield Batch(labels[:share], self._compact(ids[:share]), origins[:share], whole)
                labels, ids, origins = labels[share:], ids[share:], origins[share:]
            done = complete

    def unlabelled(self) -> Iterator[tuple[NDArray[np.int64], Ids]]:
        """Yield the lines of some rows and their ids, in file order, with or without labels in the file."""
        for block in _pieces(self.blocks()):
            if self.roles.label and not self.file.has_header:
                self.labels(block)  # Only their values show that the column holds labels.
            yield block.origins, self.ids(block)

    def labels(self, block: Block) -> NDArray[np.bool_]:
        assert self.roles.label is not None
        texts, index = block.distinct(self.roles.label)
        values = [parse_label(text) for text in texts]
        for i, value in enumerate(values):
            if value is None:
                cause = (
                    f"the label is {texts[i][:80]!r}, expected 0 or 1, -1 or 1, or true or false in column "
                    f"{self.roles.label!r}; turn a rating or a count into those, or name another column with --label"
                )
                if not self.file.has_header:
                    cause += ", or skip a header with --skip-lines"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause)
            if value < 1 and self._negative not in (None, value):
                cause = "the labels include both 0 and -1; write every negative label the same way"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause)
            if value < 1:
                self._negative = value
        labels: NDArray[np.bool_] = (np.array(values) == 1)[index]
        return labels

    def ids(self, block: Block) -> Ids:
        ids = np.full((len(block.origins), len(self.roles.features) + 1), BIAS)
        further = []
        for j, name in enumerate(self.roles.features):
            column = self.column_ids(block, name)
            ids[:, j] = column[:, 0]
            further.append(column[:, 1:])
        return self._compact(np.hstack([ids, *further])) if self.roles.split else ids

    def column_ids(self, block: Block, name: str) -> NDArray[np.int64]:
        """A row for each of the block's, with one id, or with those of a bag, padded with `BIAS`."""
        if self.kind(name) == "bag":
            bags, index = self.bags(block, name)
            sizes = np.array([len(bag) for bag in bags])
            ids = np.full((len(bags), sizes.max()), BIAS)
            ids[np.arange(sizes.max()) < sizes[:, None]] = hash_ids([*itertools.chain(*bags)], salt=name)
            return ids[index]
        if self.kind(name) == "number":
            numbers, index = self.numbers(block, name)
            return hash_ids(buckets(numbers), salt=name)[index, None]
        texts, index = block.distinct(name)
        return hash_ids(list(map(clean, texts)), salt=name)[index, None]

    def numbers(self, block: Block, name: str) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
        """The number of each distinct text in a column, and each row's position among them."""
        texts, index = block.distinct(name)
        european = self.file.dialect is not None and self.file.dialect.separator == ";"
        numbers = np.empty(len(texts))
        for i, text in enumerate(texts):
            try:
                numbers[i] = parse_number(text, european=european)
            except ValueError as error:
                cause = f"column {name!r} holds {text[:80]!r}, {error}"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause) from None
        return numbers, index

    def bags(self, block: Block, name: str) -> tuple[list[list[str]], NDArray[np.int32]]:
        """The values in each distinct text of a column, and each row's position among them."""
        texts, index = block.distinct(name)
        bags = [sorted({*map(clean, text.split(self.roles.split_on))} - {""}) or [""] for text in texts]
        for i, bag in enumerate(bags):
            if len(bag) > _MOST_IN_A_BAG:
                cause = f"column {name!r} holds {len(bag):,} values, more than --split's limit of {_MOST_IN_A_BAG:,}"
                raise self.file.problem(block.origins[np.argmax(index == i)], cause)
        return bags, index

    def _compact(self, ids: Ids) -> Ids:
        """Drop the padding that these rows do not need, so that their sums do not depend on other rows."""
        fixed = len(self.roles.features) + 1
        if ids.shape[1] == fixed:
            return ids
        filled = ids[:, fixed:] != BIAS
        sizes = filled.sum(axis=1)
        further = np.full((len(ids), sizes.max(initial=0)), BIAS)
        further[np.arange(further.shape[1]) < sizes[:, None]] = ids[:, fixed:][filled]
        return np.hstack([ids[:, :fixed], further])


def _pieces(blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        for start in range(0, len(block.origins), _PIECE_ROWS):
            yield block.take(slice(start, start + _PIECE_ROWS))


def _stacked(upper: Ids, lower: Ids) -> Ids:
    ids = np.empty((len(upper) + len(lower), max(upper.shape[1], lower.shape[1])), np.int64)
    for rows, part in [(ids[: len(upper)], upper), (ids[len(upper) :], lower)]:
        rows[:, : part.shape[1]] = part
        rows[:, part.shape[1] :] = BIAS
    return ids


def buckets(numbers: NDArray[np.float64]) -> list[str]:
    """Name each number's bucket: tenths within ±2, and floor(ln(|v|)²) with its sign beyond."""
    sizes = np.abs(numbers)
    logarithmic = 21 + np.floor(np.log(np.maximum(sizes, 2)) ** 2)
    buckets = np.sign(numbers) * np.where(sizes > 2, logarithmic, np.round(np.minimum(sizes, 2) * 10))
    return list(map(str, (buckets + 0.0).tolist()))  # Adding zero turns -0.0 into 0.0.
