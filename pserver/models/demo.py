"""Train twice on a generated graph, the second time through a shard's death, and compare the bits."""

from __future__ import annotations

import hashlib
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

import pserver
from pserver import LocalCluster
from pserver.models.kge.graph import Graph, graph_of, read_files
from pserver.models.kge.model import ComplEx, KgeSettings
from pserver.models.kge.task import describe_ranking
from pserver.models.kge.toy_graph import write_toy_graph
from pserver.models.readers.delimited import Reading
from pserver.models.recipe import settings_of
from pserver.models.training import train

_SETTINGS = KgeSettings(model="complex", rank=16, batch_size=128, regularization=0.01, lr=0.3, seed=0)
_EPOCHS = 20
_PATIENCE_SECONDS = 180.0

StartPartner: TypeAlias = Callable[[list[str], list[str], str], AbstractContextManager[None]]
"""Runs a `pserver` command as rank 1 of 2 for a `with` block, given its words, the addresses and the job."""


def demonstrate(start_partner: StartPartner) -> int:
    with tempfile.TemporaryDirectory(prefix="pserver-demo-") as folder:
        data = Path(folder, "graph")
        write_toy_graph(data)
        graph = graph_of(read_files(data, Reading()), _SETTINGS.seed)
        _say(f"A map of {len(graph.entities)} towns gives {len(graph.train)} facts to learn from, such as")
        head, relation, tail = graph.train[0]
        _say(f"  {graph.entities[head]} {graph.relations[relation]} {graph.entities[tail]}")
        _say(f"and {len(graph.test)} held out to predict. The model is ComplEx, in complex64.")

        _say("\n1. Training on 2 shards and 2 trainers (a first run compiles the kernels)")
        undisturbed = _run(data, graph, Path(folder, "first"), start_partner, kill=False)
        _say("\n2. The same again, with a crash")
        disturbed = _run(data, graph, Path(folder, "second"), start_partner, kill=True)
    if disturbed != undisturbed:
        _say("\nThe two results differ. That is a bug in pserver; please report it.")
        return 1
    _say("\nThe two results are identical, bit for bit: no step was lost or repeated.")
    return 0


def _run(data: Path, graph: Graph, data_dir: Path, start_partner: StartPartner, *, kill: bool) -> str:
    """Train with this process as rank 0, and return a digest of the tables."""
    flags = {**settings_of(_SETTINGS), "epochs": _EPOCHS, "data": data}
    words = ["train", "kge", *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with (
        LocalCluster(2, data_dir=data_dir) as cluster,
        start_partner(words, cluster.addresses, "demo"),
        pserver.connect(
            cluster.addresses, mode="sync", job="demo", rank=0, world_size=2, step_timeout=_PATIENCE_SECONDS
        ) as client,
    ):
        model = ComplEx(client, graph, _SETTINGS)
        total = _EPOCHS * model.steps_per_epoch
        _say(f"   before    {describe_ranking(model.evaluate(graph.test))}")
        for _ in train(client, (step for epoch in range(_EPOCHS) for step in model.epoch(epoch))):
            if kill and client.step == total // 2:
                _crash(cluster, f"step {client.step} of {total}")
        _say(f"   after     {describe_ranking(model.evaluate(graph.test))}")
        tables = model.entities.to_dense().tobytes() + model.relations.to_dense().tobytes()
    digest = hashlib.sha256(tables).hexdigest()
    _say(f"   SHA-256   {digest}")
    return digest


def _crash(cluster: LocalCluster, moment: str) -> None:
    os.kill(cluster.pids[1], signal.SIGKILL)
    _say(f"   kill -9   shard 1 (pid {cluster.pids[1]}) at {moment}")
    cluster.restart(1)
    _say(f"   restart   shard 1 (pid {cluster.pids[1]}) has recovered from its log")


def _say(line: str) -> None:
    print(line, flush=True)
