"""One rank of `pserver train`. Rank 0 reports, and measures the result."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pserver
from pserver.cli.progress import show_progress
from pserver_trainer.models import kge
from pserver_trainer.models.training import Step, claim, train
from pserver_trainer.models.triples import read_graph

if TYPE_CHECKING:
    from pserver_trainer.client import Client
    from pserver_trainer.models.click_features import ClickData


def check_files(args: argparse.Namespace) -> None:
    """Raise now what the ranks would raise once the shards have started."""
    if args.task == "kge":
        read_graph(args.data)
    else:
        _open_clicks(args)


def run_rank(args: argparse.Namespace) -> None:
    metrics = _train_kge(args) if args.task == "kge" else _train_ctr(args)
    if args.json and metrics:
        print(json.dumps(metrics))


def describe_ranking(metrics: dict[str, float]) -> str:
    hits = "".join(f"  Hits@{k} {metrics[f'hits_at_{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {metrics['mrr']:.4f}{hits}"


def _train_kge(args: argparse.Namespace) -> dict[str, Any]:
    graph = read_graph(args.data)
    weight = kge.MODELS[args.model].regularization if args.regularization is None else args.regularization
    settings = kge.KgeSettings(args.model, args.rank, args.batch_size, weight, args.lr, args.seed)
    with _connect(args) as client:
        claim(client, settings, graph.fingerprint())
        model = kge.MODELS[args.model](client, graph, settings)
        summary = (
            f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; "
            f"{len(graph.train):,} train, {len(graph.valid):,} valid and {len(graph.test):,} test triples"
        )
        total = args.epochs * kge.steps_per_epoch(graph, settings)
        if client.step > total:
            raise ValueError(f"the shards hold step {client.step}, past --epochs {args.epochs}; raise it")
        _train(args, client, model.steps(args.epochs), summary, total)
        if client.rank:
            return {}
        valid, test = model.evaluate(graph.valid), model.evaluate(graph.test)
        print(f"valid  {describe_ranking(valid)}\ntest   {describe_ranking(test)}")
        return {**test, "valid_mrr": valid["mrr"], "steps": client.step}


def _train_ctr(args: argparse.Namespace) -> dict[str, Any]:
    from pserver_trainer.models import ctr

    examples, held_out = _open_clicks(args)
    settings = ctr.CtrSettings(args.model, args.rank, args.batch_size, args.lr, args.seed)
    with _connect(args) as client:
        claim(client, settings, examples.fingerprint())
        model = ctr.Ctr(client, settings)
        numeric = len(examples.numeric)
        text = len(examples.features) - numeric
        summary = f"label {examples.file.label!r}, {numeric} numeric and {text} text columns"
        _train(args, client, model.steps(examples, args.epochs), summary, None)
        if client.rank:
            return {}
        result = model.evaluate(held_out)
        auc = "undefined, as every label is the same" if result.auc is None else f"{result.auc:.4f}"
        print(f"test   log loss {result.log_loss:.4f}  AUC {auc}  ({result.examples:,} examples)")
        return {"log_loss": result.log_loss, "auc": result.auc, "steps": client.step}


def _open_clicks(args: argparse.Namespace) -> tuple[ClickData, ClickData]:
    from pserver_trainer.models.click_features import open_clicks

    numeric = None if args.numeric is None else [name for name in args.numeric.split(",") if name]
    return open_clicks(args.train, args.test, args.label, numeric)


def _connect(args: argparse.Namespace) -> Client:
    return pserver.connect(args.addresses, mode="sync", job=os.environ.get("PSERVER_JOB") or "train")


def _train(
    args: argparse.Namespace, client: Client, steps: Iterable[Step], summary: str, total: int | None
) -> None:
    if client.rank:
        for _ in train(client, steps):
            pass
        return
    print(summary, flush=True)
    if client.step:
        print(f"resuming after step {client.step:,}", flush=True)
    show_progress(train(client, steps), args.epochs, client.step, total, args.terminal)
