"""Click probabilities for a file, from a run's folder."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pserver_trainer.autograd.tensor import Tensor
from pserver_trainer.models import ctr
from pserver_trainer.models.click_features import ClickData
from pserver_trainer.models.click_files import ClickFile
from pserver_trainer.models.run_folder import RunFolder
from pserver_trainer.models.stored_table import StoredTable


def open_examples(folder: RunFolder, path: Path) -> ClickData:
    """Open a file to be read as the model's training file was."""
    recipe = folder.recipe()
    return ClickData(ClickFile(path, recipe.settings["label"], recipe.features), recipe.settings["numeric"])


def click_probabilities(folder: RunFolder, data: ClickData) -> Iterator[tuple[int, float]]:
    """Yield (line, probability) for each row."""
    names = ctr.TABLE_NAMES[folder.recipe().settings["model"]]
    with folder.source() as source:
        tables = [StoredTable(source, name) for name in names]
    for lines, ids in data.unlabelled():
        logits = ctr.logits(*(Tensor(table.pull(ids)) for table in tables)).value
        probabilities = np.exp(-np.logaddexp(0, -logits)).astype(str).astype(float)  # float32's digits
        yield from zip(lines.tolist(), probabilities.tolist(), strict=True)
