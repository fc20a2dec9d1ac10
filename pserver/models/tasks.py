"""What `train kge` and `train ctr` each read, build and measure."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pserver.models.kge import model as kge
from pserver.models.readers.triples import read_graph
from pserver.models.recipe import Recipe

if TYPE_CHECKING:
    from pserver.models.ctr.model import Ctr
    from pserver_trainer.client import Client


class GraphTask:
    def __init__(self, args: argparse.Namespace) -> None:
        self._graph = graph = read_graph(args.data)
        weight = kge.MODELS[args.model].regularization if args.regularization is None else args.regularization
        self._settings = kge.KgeSettings(args.model, args.rank, args.batch_size, weight, args.lr, args.seed)
        self.names, self.table_names = graph.names(), kge.MODELS[args.model].table_names
        self.summary = (
            f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; "
            f"{len(graph.train):,} train, {len(graph.valid):,} valid and {len(graph.test):,} test triples"
        )

    def recipe(self, trainers: int) -> Recipe:
        return Recipe("kge", {**asdict(self._settings), "trainers": trainers}, self._graph.digests())

    def build(self, client: Client) -> kge.Kge:
        self._model = kge.MODELS[self._settings.model](client, self._graph, self._settings)
        return self._model

    def measure(self) -> tuple[dict[str, Any], str]:
        """The built model's metrics, and the same for people."""
        valid, test = self._model.validate(), self._model.evaluate(self._graph.test)
        text = f"valid  {describe_ranking(valid)}\ntest   {describe_ranking(test)}"
        return {**test, "valid_mrr": valid["mrr"]}, text


class ClickTask:
    """Its modules need pyarrow, so they are imported only here."""

    def __init__(self, args: argparse.Namespace) -> None:
        from pserver.models.ctr.features import open_clicks
        from pserver.models.ctr.model import TABLE_NAMES, CtrSettings

        chosen = None if args.numeric is None else [name for name in args.numeric.split(",") if name]
        self._train, self._test = open_clicks(args.train, args.test, args.label, chosen)
        self._settings = CtrSettings(args.model, args.rank, args.batch_size, args.lr, args.seed)
        self.names: dict[str, list[str]] = {}
        self.table_names = TABLE_NAMES[args.model]
        numeric, features = len(self._train.numeric), len(self._train.features)
        self.summary = (
            f"label {self._train.file.label!r}, {numeric} numeric and {features - numeric} text columns"
        )

    def recipe(self, trainers: int) -> Recipe:
        data = self._train
        settings = {
            **asdict(self._settings),
            "trainers": trainers,
            "label": data.file.label,
            "numeric": data.numeric,
        }
        return Recipe("ctr", settings, {"train": data.file.digest()}, data.features)

    def build(self, client: Client) -> Ctr:
        from pserver.models.ctr.model import Ctr

        self._model = Ctr(client, self._train, self._settings)
        return self._model

    def measure(self) -> tuple[dict[str, Any], str]:
        result = self._model.evaluate(self._test)
        auc = "undefined, as every label is the same" if result.auc is None else f"{result.auc:.4f}"
        text = f"test   log loss {result.log_loss:.4f}  AUC {auc}  ({result.examples:,} examples)"
        return {"log_loss": result.log_loss, "auc": result.auc}, text


def read_task(args: argparse.Namespace) -> GraphTask | ClickTask:
    return GraphTask(args) if args.task == "kge" else ClickTask(args)


def describe_ranking(metrics: dict[str, float]) -> str:
    hits = "".join(f"  Hits@{k} {metrics[f'hits_at_{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {metrics['mrr']:.4f}{hits}"
