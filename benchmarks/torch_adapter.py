"""What the PyTorch adapter adds to the bare client's step, on the `ctr` workload.

    make .venv-torch/installed && .venv-torch/bin/python benchmarks/torch_adapter.py

A step pulls 106,496 Zipf-distributed ids from a 4,000,000 x 16 Adagrad table on two shards, and pushes a fixed
gradient. The variants take turns, in short rounds on the same batches, so that they meet the same machine.
CPU time is that of the trainer and the shards together. It prints one JSON line a variant.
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
Step = Callable[[np.ndarray], object]


def workload() -> tuple[list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(HEIGHT)
    batches = [shuffled[(rng.zipf(1.1, FEATURES * BATCH) - 1) % HEIGHT] for _ in range(BATCHES)]
    return batches, rng.standard_normal((FEATURES * BATCH, DIM), dtype=np.float32) * 0.01


def variants(client: pserver.Client, table: pserver.Table, gradient: np.ndarray) -> dict[str, Step]:
    names = [f"C{i}" for i in range(FEATURES)]
    single = pserver.torch.Embedding(table)
    many = pserver.torch.EmbeddingCollection({name: pserver.torch.Embedding(table) for name in names})
    single_optimizer, many_optimizer = (pserver.torch.Optimizer(client, module) for module in (single, many))
    upstream = torch.from_numpy(gradient)
    upstreams = upstream.split(BATCH)

    def bare(ids: np.ndarray) -> object:
        rows = table.pull(ids)
        table.push(ids, gradient)
        return rows

    def embedding(ids: np.ndarray) -> object:
        single_optimizer.zero_grad()
        rows = single(torch.from_numpy(ids))
        rows.backward(upstream)
        single_optimizer.step()
        return rows

    def collection(ids: np.ndarray) -> object:
        many_optimizer.zero_grad()
        rows = many(dict(zip(names, torch.from_numpy(ids).split(BATCH), strict=True)))
        torch.autograd.backward(list(rows.values()), upstreams)
        many_optimizer.step()
        return rows

    return {"bare": bare, "Embedding": embedding, "EmbeddingCollection": collection}


def check(client: pserver.Client, ids: np.ndarray, gradient: np.ndarray) -> None:
    """Every variant must leave the same bits."""
    results = []
    for name in ("bare", "Embedding", "EmbeddingCollection"):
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
    parser.add_argument("--rounds", type=int, default=15, help=f"rounds of {BATCHES} steps a variant")
    rounds = parser.parse_args().rounds
    batches, gradient = workload()
    with pserver.LocalCluster(2) as cluster, pserver.connect(cluster.addresses) as client:
        check(client, batches[0], gradient)
        steps = variants(client, new_table(client, "ctr"), gradient)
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
