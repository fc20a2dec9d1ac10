"""What `train kge` reads, builds and measures."""

from pathlib import Path
from typing import Any

from pserver import Client
from pserver.models.kge.model import MODELS, Kge, KgeSettings
from pserver.models.readers.triples import read_graph
from pserver.models.recipe import Recipe, settings_of


class GraphTask:
    """A graph model, with the folder of triples that it learns from."""

    def __init__(self, data: Path, settings: KgeSettings) -> None:
        self._graph = graph = read_graph(data)
        self._settings = settings
        self.names = graph.names()
        self.table_names: tuple[str, ...] = MODELS[settings.model].table_names
        self.summary = (
            f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; "
            f"{len(graph.train):,} train, {len(graph.valid):,} valid and {len(graph.test):,} test triples"
        )

    def recipe(self, trainers: int) -> Recipe:
        return Recipe("kge", {**settings_of(self._settings), "trainers": trainers}, self._graph.digests())

    def build(self, client: Client, tag: str) -> Kge:
        self._model = MODELS[self._settings.model](client, self._graph, self._settings, tag)
        return self._model

    def measure(self) -> tuple[dict[str, Any], str]:
        valid, test = self._model.validate(), self._model.evaluate(self._graph.test)
        text = f"valid  {describe_ranking(valid)}\ntest   {describe_ranking(test)}"
        return {**test, "valid_mrr": valid["mrr"]}, text


def describe_ranking(metrics: dict[str, float]) -> str:
    hits = "".join(f"  Hits@{k} {metrics[f'hits_at_{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {metrics['mrr']:.4f}{hits}"
