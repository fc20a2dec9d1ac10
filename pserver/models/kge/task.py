"""What `train kge` reads, builds and measures."""

from collections.abc import Sequence
from typing import Any

from pserver import Client
from pserver.models.findings import Findings
from pserver.models.kge.checks import check_graph
from pserver.models.kge.graph import graph_of
from pserver.models.kge.model import MODELS, Kge, KgeSettings
from pserver.models.readers.triples import TripleFile
from pserver.models.recipe import Recipe, settings_of


class GraphTask:
    """A graph model, with the triples that it learns from."""

    def __init__(self, files: Sequence[TripleFile], settings: KgeSettings, *, check: bool) -> None:
        self._graph = graph = graph_of(files, settings.seed)
        self._settings = settings
        self.names = graph.names()
        self.table_names: tuple[str, ...] = MODELS[settings.model].table_names
        self.findings = check_graph(files, graph) if check else Findings([], [])

    def recipe(self, trainers: int) -> Recipe:
        return Recipe("kge", {**settings_of(self._settings), "trainers": trainers}, self._graph.digests())

    def build(self, client: Client, tag: str) -> Kge:
        self._model = MODELS[self._settings.model](client, self._graph, self._settings, tag)
        return self._model

    def measure(self) -> tuple[dict[str, Any], Findings]:
        valid, test = self._model.validate(), self._model.evaluate(self._graph.test)
        lines = [f"valid  {describe_ranking(valid)}", f"test   {describe_ranking(test)}"]
        return {**test, "valid_mrr": valid["mrr"]}, Findings(lines, [])


def describe_ranking(metrics: dict[str, float]) -> str:
    hits = "".join(f"  Hits@{k} {metrics[f'hits_at_{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {metrics['mrr']:.4f}{hits}"
