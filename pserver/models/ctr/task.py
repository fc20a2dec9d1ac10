"""What `train ctr` reads, builds and measures."""

from pathlib import Path
from typing import Any

from pserver import Client
from pserver.models.ctr.checks import check_clicks, sample_rows
from pserver.models.ctr.columns import ColumnFlags, open_clicks, recipe_of
from pserver.models.ctr.model import TABLE_NAMES, Ctr, CtrSettings
from pserver.models.findings import Findings
from pserver.models.readers.delimited import Reading
from pserver.models.recipe import Recipe, settings_of


class ClickTask:
    """A click model, with the log that it learns from and the one that it is measured on."""

    def __init__(
        self,
        train: Path,
        test: Path,
        flags: ColumnFlags,
        reading: Reading,
        settings: CtrSettings,
        *,
        check: bool,
    ) -> None:
        self._train, self._test = open_clicks(train, test, flags, reading)
        self._reading, self._settings = reading, settings
        self.names: dict[str, list[str]] = {}
        self.table_names: tuple[str, ...] = TABLE_NAMES[settings.model]
        self.findings = check_clicks(self._train, self._test, flags) if check else Findings([], [])

    def recipe(self, trainers: int) -> Recipe:
        return recipe_of(self._train, {**settings_of(self._settings), "trainers": trainers}, self._reading)

    def build(self, client: Client, tag: str) -> Ctr:
        self._model = Ctr(client, self._train, self._settings, tag)
        return self._model

    def measure(self) -> tuple[dict[str, Any], Findings]:
        result, familiarity = self._model.evaluate(self._test)
        auc = "undefined, as every label is the same" if result.auc is None else f"{result.auc:.4f}"
        text = f"test   log loss {result.log_loss:.4f}  AUC {auc}  ({result.examples:,} examples)"
        # The check before training has told all there is to tell about a test file that fits in its sample.
        notes = [*familiarity.notes("test rows")] if result.examples > sample_rows(self._test) else []
        return {"log_loss": result.log_loss, "auc": result.auc}, Findings([text], notes)
