"""Click probabilities for a file, from a run's folder."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pserver.autograd import Tensor
from pserver.models.ctr.familiarity import Familiarity
from pserver.models.ctr.features import ClickData
from pserver.models.ctr.model import TABLE_NAMES, logits
from pserver.models.findings import listed
from pserver.models.run_folder import RunFolder


class ClickPredictor:
    """A trained click model, applied to one file. It notes how much of the file the model has never seen."""

    def __init__(self, folder: RunFolder, data: ClickData) -> None:
        names = TABLE_NAMES[folder.recipe().settings["model"]]
        with folder.open_checkpoint() as checkpoint:
            self._tables = [checkpoint.table(name) for name in names]
        self._data = data
        self._familiarity = Familiarity(data.roles.features)

    def probabilities(self) -> Iterator[tuple[int, float]]:
        """Yield (line, probability) for each row."""
        for lines, ids in self._data.unlabelled():
            self._familiarity.add_ids(lines, ids, self._tables[0].contains)
            rows = [Tensor(table.pull(ids)) for table in self._tables]
            scores = logits(ids, len(self._data.roles.features), rows).value
            probabilities = np.exp(-np.logaddexp(0, -scores)).astype(str).astype(float)  # float32's digits
            yield from zip(lines.tolist(), probabilities.tolist(), strict=True)

    def notes(self) -> Iterator[str]:
        """Signs, in the rows so far, that the file is not written as the training file was."""
        file, roles = self._data.file, self._data.roles
        used = {roles.label, *roles.features}
        if unused := [name for name in file.names if name not in used]:
            yield f"ignoring the columns {listed(unused)}, which the model was not trained on"
        if file.doubt:
            yield file.doubt
        yield from self._familiarity.notes()
