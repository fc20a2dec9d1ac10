"""Click probabilities for a file, from a run's folder."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pserver.autograd import Tensor
from pserver.models.ctr.features import ClickData
from pserver.models.ctr.model import TABLE_NAMES, logits
from pserver.models.readers.click_files import ClickFile
from pserver.models.run_folder import RunFolder


def open_examples(folder: RunFolder, path: Path) -> ClickData:
    """Open a file to be read as the model's training file was."""
    recipe = folder.recipe()
    return ClickData(ClickFile(path, recipe.settings["label"], recipe.features), recipe.settings["numeric"])


class ClickPredictor:
    """A trained click model, applied to one file. It notes how much of the file the model has never seen."""

    def __init__(self, folder: RunFolder, data: ClickData) -> None:
        names = TABLE_NAMES[folder.recipe().settings["model"]]
        with folder.open_checkpoint() as checkpoint:
            self._tables = [checkpoint.table(name) for name in names]
        self._data = data
        self._known_columns = np.zeros(len(data.features), np.bool_)
        self._rows = self._strange_rows = self._first_strange = 0

    def probabilities(self) -> Iterator[tuple[int, float]]:
        """Yield (line, probability) for each row."""
        for lines, ids in self._data.unlabelled():
            known = self._tables[0].contains(ids[:, : len(self._known_columns)])
            self._known_columns |= known.any(axis=0)
            if len(strange := lines[~known.any(axis=1)]) and not self._strange_rows:
                self._first_strange = int(strange[0])
            self._rows += len(lines)
            self._strange_rows += len(strange)
            scores = logits(*(Tensor(table.pull(ids)) for table in self._tables)).value
            probabilities = np.exp(-np.logaddexp(0, -scores)).astype(str).astype(float)  # float32's digits
            yield from zip(lines.tolist(), probabilities.tolist(), strict=True)

    def doubts(self) -> Iterator[str]:
        """Signs, in the rows so far, that the file is not written as the training file was."""
        columns = zip(self._data.features, self._known_columns, strict=True)
        if self._rows and (unknown := [name for name, known in columns if not known]):
            yield f"no value of the columns {unknown} occurred in training; are they written the same way?"
        if self._strange_rows:
            yield (
                f"no value occurred in training for {self._strange_rows:,} of {self._rows:,} rows, "
                f"the first on line {self._first_strange}"
            )
