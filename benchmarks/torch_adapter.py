"""What the PyTorch adapter adds to the bare client's step, on the `ctr` workload.

    make .venv-torch/installed && .venv-torch/bin/python benchmarks/torch_adapter.py

A step pulls 106,496 Zipf-distributed ids from a 4,000,000 x 16 Adagrad table on two shards, and pushes a fixed
gradient. The variants take turns, in short rounds on the same batches, so that they meet the same machine.
CPU time is that of the trainer and the shards together. It prints one JSON line per variant.
"""

import argparse
import json
import time
from collections.abc import Callable

import numpy as np
import psutil
import torch

import pserver
import pserver.torch

HEIGHT, DIM, FEATURES, BATCH, BATCHES = 4_000_000, 16, 26, 4096, 64
NAMES = [f"C{i}" for i in range(FEATURES)]
Step = Callable[[np.ndarray], object]


def workload() -> tuple[list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(HEIGHT)
    batches = [shuffled[(rng.zipf(1.1, FEATURES * BATCH) - 1) % HEIGHT] for _ in range(BATCHES)]
    return batches, rng.standard_normal((FEATURES * BATCH, DIM), dtype=np.float32) * 0.01


class Minimal(torch.nn.Module):
    """The least that any adapter asks of torch: a node in the graph, and a parameter for a stock optimizer.

    It checks nothing, and drops the gradients that arrive, so its step must push the right one by itself.
    """

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx, parameter, *rows):
            return tuple(map(torch.from_numpy, rows))

        @staticmethod
        def backward(ctx, *gradients):
            return torch.zeros(1), *[None] * len(gradients)

    def __init__(self, table: pserver.Table, gradient: np.ndarray) -> None:
        super().__init__()
        self.table, self.parameter = table, torch.nn.Parameter(torch.zeros(1))
        self.optimizer = torch.optim.SGD([self.parameter])
        self.optimizer.register_step_post_hook(lambda *_: table.push(self.ids, gradient))

    def forward(self, given):
        if isinstance(given, torch.Tensor):
            self.ids = given.numpy()
            return self.Node.apply(self.parameter, self.table.pull(self.ids))[0]
        self.ids = np.concatenate([ids.numpy() for ids in given.values()])
        rows = self.table.pull(self.ids).reshape(FEATURES, BATCH, DIM)
        return dict(zip(given, self.Node.apply(self.parameter, *rows), strict=True))


def variants(client: pserver.Client, table: pserver.Table, gradient: np.ndarray) -> dict[str, Step]:
    upstream = torch.from_numpy(gradient)
    upstreams = upstream.split(BATCH)

    def bare(ids: np.ndarray) -> object:
        rows = table.pull(ids)
        table.push(ids, gradient)
        return rows

    def single(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        def step(ids: np.ndarray) -> object:
            optimizer.zero_grad()
            rows = module(torch.from_numpy(ids))
            rows.backward(upstream)
            optimizer.step()
            return rows

        return step

    def collection(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        def step(ids: np.ndarray) -> object:
            optimizer.zero_grad()
            rows = module(dict(zip(NAMES, torch.from_numpy(ids).split(BATCH), strict=True)))
            torch.autograd.backward(list(rows.values()), upstreams)
            optimizer.step()
            return rows

        return step

    def with_ours(module: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        return module, pserver.torch.Optimizer(client, module)

    def with_stock(module: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        return module, torch.optim.SGD(module.parameters())

    def drop_in() -> torch.nn.Module:
        model = torch.nn.ModuleDict({table.name: torch.nn.Embedding(HEIGHT, DIM, device="meta")})
        return pserver.torch.offload(model, client, optimizer=table.optimizer, init=table.init, drop_in=True)[
            table.name
        ]

    many = pserver.torch.EmbeddingCollection
    minimal = Minimal(table, gradient)
    return {
        "bare": bare,
        "torch alone, one feature": single(minimal, minimal.optimizer),
        "torch alone, 26 features": collection(minimal, minimal.optimizer),
        "Embedding": single(*with_ours(pserver.torch.Embedding(table))),
        "EmbeddingCollection": collection(
            *with_ours(many({name: pserver.torch.Embedding(table) for name in NAMES}))
        ),
        "drop-in Embedding": single(*with_stock(drop_in())),
        "drop-in EmbeddingCollection": collection(*with_stock(many(dict.fromkeys(NAMES, drop_in())))),
    }


def check(client: pserver.Client, ids: np.ndarray, gradient: np.ndarray, names: list[str]) -> None:
    """Every variant must leave the same bits."""
    results = []
    for name in names:
        table = new_table(client, "check")
        variants(client, table, gradient)[name](ids)
        results.append(table.pull(ids))
        client.drop_table("check")
    if not results[0].any() or any(not np.array_equal(results[0], other) for other in results[1:]):
        raise SystemExit("the variants do not make the same update")


def new_table(client: pserver.Client, name: str) -> pserver.Table:
    optimizer = pserver.Adagrad(lr=0.05, initial_accumulator_value=0.1)
    return client.table(name, height=HEIGHT, dim=DIM, optimizer=optimizer, init=pserver.Zeros())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=15, help=f"rounds of {BATCHES} steps per variant")
    rounds = parser.parse_args().rounds
    batches, gradient = workload()
    with pserver.LocalCluster(2) as cluster, pserver.connect(cluster.addresses) as client:
        steps = variants(client, new_table(client, "ctr"), gradient)
        check(client, batches[0], gradient, list(steps))
        shards = [psutil.Process(pid) for pid in cluster.pids]

        def cpu() -> float:
            return time.process_time() + sum(sum(shard.cpu_times()[:2]) for shard in shards)

        walls, used = {name: [] for name in steps}, dict.fromkeys(steps, 0.0)
        for number in range(rounds + 1):
            for name, step in steps.items():
                before, marks = cpu(), [time.perf_counter()]
                for ids in batches:
                    step(ids)
                    marks.append(time.perf_counter())
                if number:  # The first round warms up.
                    used[name] += cpu() - before
                    walls[name].extend(np.diff(marks))
    for name in steps:
        result = {
            "variant": name,
            "median_ms": round(1e3 * np.median(walls[name]), 3),
            "cpu_ms_per_step": round(1e3 * used[name] / len(walls[name]), 3),
            "added_wall_percent": round(100 * (np.median(walls[name]) / np.median(walls["bare"]) - 1), 1),
            "added_cpu_percent": round(100 * (used[name] / used["bare"] - 1), 1),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
