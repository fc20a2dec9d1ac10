"""What `train ctr` reads, builds and measures."""

from pathlib import Path
from typing import Any

from pserver import Client
from pserver.models.ctr.features import open_clicks
from pserver.models.ctr.model import TABLE_NAMES, Ctr, CtrSettings
from pserver.models.recipe import Recipe, settings_of


class ClickTask:
    """A click model, with the log that it learns from and the one that it is measured on."""

    def __init__(
        self, train: Path, test: Path, label: str | None, numeric: list[str] | None, settings: CtrSettings
    ) -> None:
        self._train, self._test = open_clicks(train, test, label, numeric)
        self._settings = settings
        self.names: dict[str, list[str]] = {}
        self.table_names: tuple[str, ...] = TABLE_NAMES[settings.model]
        numbers = len(self._train.numeric)
        texts = len(self._train.features) - numbers
        self.summary = f"label {self._train.file.label!r}, {numbers} numeric and {texts} text columns"

    def recipe(self, trainers: int) -> Recipe:
        data = self._train
        settings = {
            **settings_of(self._settings),
            "trainers": trainers,
            "label": data.file.label,
            "numeric": data.numeric,
        }
        return Recipe("ctr", settings, {"train": data.file.digest()}, data.features)

    def build(self, client: Client, tag: str) -> Ctr:
        self._model = Ctr(client, self._train, self._settings, tag)
        return self._model

    def measure(self) -> tuple[dict[str, Any], str]:
        result = self._model.evaluate(self._test)
        auc = "undefined, as every label is the same" if result.auc is None else f"{result.auc:.4f}"
        text = f"test   log loss {result.log_loss:.4f}  AUC {auc}  ({result.examples:,} examples)"
        return {"log_loss": result.log_loss, "auc": result.auc}, text
