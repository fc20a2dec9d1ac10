"""Goes through every row of a click log before training, and says what was read and what may be amiss."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pserver.models.ctr.column_notes import column_notes
from pserver.models.ctr.columns import ColumnFlags
from pserver.models.ctr.familiarity import Familiarity
from pserver.models.ctr.features import ClickData
from pserver.models.findings import Findings, shown_columns
from pserver.models.first_rows import first_row_notes
from pserver.models.readers.cells import clean
from pserver.models.readers.click_files import Block

_SAMPLE_CELLS = 1 << 18


def sample_rows(test: ClickData) -> int:
    """How many test rows are compared with the training file, which takes memory for each."""
    return _SAMPLE_CELLS // len(test.roles.features)


def check_clicks(train: ClickData, test: ClickData, flags: ColumnFlags) -> Findings:
    """Raise what training or measuring would raise on any row, so that a bad row loses no training."""
    sample = _TestSample(test)
    counts = []
    for data in (test, train):
        rows = clicks = 0
        for block in data.blocks():
            rows += len(block.origins)
            clicks += int(data.labels(block).sum())
            for name in data.roles.numeric:
                data.numbers(block, name)
            for name in data.roles.split:
                data.bags(block, name)
            if data is test:
                sample.add_test(block)
            else:
                sample.add_training(train, block)
        counts.append((rows, clicks))
    (test_rows, _), (rows, clicks) = counts

    roles, first = train.roles, next(train.blocks())
    summary = (
        f"label {roles.label!r}, {len(roles.numeric)} numeric and {len(roles.features) - len(roles.numeric)} text "
        f"columns; {rows:,} train examples, of which {clicks:,} are positive, and {test_rows:,} test examples"
    )
    notes = [*column_notes(train, first, rows, flags), *sample.notes()]
    notes += dict.fromkeys(data.file.doubt for data in (train, test) if data.file.doubt)
    if train.file.dialect and test.file.dialect:
        notes += first_row_notes([train.file.dialect, test.file.dialect])
    if clicks in (0, rows):
        notes.append("every training label is the same; if the label is another column, name it with --label")
    return Findings([summary, *_first_example(train, first.take(slice(1)))], notes)


class _TestSample:
    """The first test rows, and which of their values the training file has had so far."""

    def __init__(self, test: ClickData) -> None:
        self._test = test
        self._lines = np.empty(0, np.int64)
        self._ids = np.empty((0, len(test.roles.features)), np.int64)
        self._known = np.empty(self._ids.shape, np.bool_)

    def add_test(self, block: Block) -> None:
        if room := sample_rows(self._test) - len(self._lines):
            some = block.take(slice(room))
            self._lines = np.concatenate([self._lines, some.origins])
            self._ids = np.concatenate([self._ids, self._test.ids(some)[:, : self._ids.shape[1]]])
            self._known = np.zeros(self._ids.shape, np.bool_)

    def add_training(self, train: ClickData, block: Block) -> None:
        # Once a column and every row have a known value, more of that column could change no note.
        has_strange_rows = not self._known.any(axis=1).all()
        for j, name in enumerate(train.roles.features):
            if has_strange_rows or not self._known[:, j].any():
                ids = np.sort(train.column_ids(block, name), axis=None)
                wanted = self._ids[:, j]
                self._known[:, j] |= ids.take(np.searchsorted(ids, wanted), mode="clip") == wanted

    def notes(self) -> Iterator[str]:
        familiarity = Familiarity(self._test.roles.features)
        familiarity.add(self._lines, self._known)
        is_whole = len(self._lines) < sample_rows(self._test)
        return familiarity.notes("test rows" if is_whole else "rows at the start of the test file")


def _first_example(data: ClickData, row: Block) -> list[str]:
    columns, features = [], set(data.roles.features)
    for name in data.file.names:
        role = "label" if name == data.roles.label else data.kind(name) if name in features else "ignored"
        columns.append((name, role, _understood(data, row, name, role)))
    dialect, origin = data.file.dialect, row.origins[0]
    place = f"line {origin}, between {dialect.separated_by}" if dialect else f"row {origin}"
    return shown_columns(f"{data.file.path}, {place}", columns)


def _understood(data: ClickData, row: Block, name: str, role: str) -> str:
    if role == "label":
        return str(int(data.labels(row)[0]))
    if role == "number":
        number = float(data.numbers(row, name)[0][0])
        return "missing" if math.isnan(number) else repr(number).removesuffix(".0")
    if role == "bag":
        return repr(data.bags(row, name)[0][0])
    return repr(clean(row.distinct(name)[0][0])) if role == "text" else ""
