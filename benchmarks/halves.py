"""16-bit storage against float32: the memory of the values, a step's time, and the bundled models' quality."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

from peers.workloads import LR, WORKLOADS, make_batches
from timing import Timed, checked_step, connected, make_table, memory_bytes, take_turns

import pserver

PARTS = ("memory", "time", "quality")


def resident_bytes(workload, storage):
    """What a table adds to its shard's memory. SGD keeps no state, so that is the values alone."""
    with connected(1) as (client, pids):
        # The first table of a kind also loads its kernels.
        make_table(client, workload, "first", height=10_000, optimizer=pserver.SGD(LR), storage_dtype=storage)
        before = memory_bytes(pids)
        make_table(client, workload, optimizer=pserver.SGD(LR), storage_dtype=storage)
        return memory_bytes(pids) - before


def compare_memory(args):
    height, dim, _ = WORKLOADS[args.workload]
    full, half = (resident_bytes(args.workload, storage) / 1e6 for storage in (None, args.storage_dtype))
    row(f"Resident MB of {height:,} rows of {dim}", f"{full:.1f}", f"{half:.1f}", f"{half / full:.3f} times")


def compare_time(args):
    batches, grad = make_batches(args.workload)
    with contextlib.ExitStack() as stack:
        full, half = contestants = [
            start(stack, args.workload, storage, batches, grad) for storage in (None, args.storage_dtype)
        ]
        take_turns(contestants, args.seconds)
    for name, a, b in (("ms", full.ms, half.ms), ("CPU ms", full.cpu_ms, half.cpu_ms)):
        row(f"{name} per `{args.workload}` step", f"{a:.3g}", f"{b:.3g}", f"{b / a:.2f} times")


def start(stack, workload, storage, batches, grad):
    client, pids = stack.enter_context(connected(2))
    table = make_table(client, workload, storage_dtype=storage)
    return Timed(checked_step(client, table, batches[0], grad, 2e-3 if storage else 1e-5), batches, pids)


def trained(task, seed, storage):
    """The test split's metrics."""
    command = [sys.executable, "-m", "pserver", "train", *task, f"--seed={seed}", "--json"]
    output = subprocess.check_output([*command, f"--storage-dtype={storage}"], text=True)
    return json.loads(output.splitlines()[-1])


def compare_quality(args):
    clicks = ["ctr", *(f"--{part}={args.data / 'criteo-20k' / part}.csv" for part in ("train", "test"))]
    # Logistic regression starts from zeros and reads its file in order, so it has no use for a seed.
    for name, task, metric, seeds in [
        ("AUC on criteo-20k, `lr`", clicks, "auc", 1),
        ("AUC on criteo-20k, `fm`", [*clicks, "--model=fm"], "auc", args.seeds),
        ("MRR on UMLS, `complex`", ["kge", f"--data={args.data / 'umls'}"], "mrr", args.seeds),
    ]:
        full, half = (
            [trained(task, seed, storage)[metric] for seed in range(seeds)]
            for storage in ("float32", args.storage_dtype)
        )
        changes = [b - a for a, b in zip(full, half, strict=True)]
        spread = f" ({min(changes):+.5f} to {max(changes):+.5f} over {seeds} seeds)" if seeds > 1 else ""
        means = (f"{statistics.mean(scores):.5f}" for scores in (full, half))
        row(name, *means, f"{statistics.mean(changes):+.5f}{spread}")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(PARTS)} (default: all, the last only with --data)",
    )
    add("--data", type=Path, metavar="DIR", help="holds the folders criteo-20k and umls")
    add("--storage-dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--workload", choices=WORKLOADS, default="wide")
    add("--seconds", type=float, default=8, help="for each side of the time's ratio")
    add("--seeds", type=int, default=5, help="runs of each model in each storage")
    args = parser.parse_args()
    parts = args.parts or (PARTS if args.data else PARTS[:-1])
    if unknown := sorted(set(parts) - set(PARTS)):
        parser.error(f"unknown part {unknown[0]!r}")
    if "quality" in parts and not args.data:
        parser.error("quality needs --data")
    print(f"| | float32 | {args.storage_dtype} | Change |\n|---|--:|--:|---|")
    for part in parts:
        {"memory": compare_memory, "time": compare_time, "quality": compare_quality}[part](args)


if __name__ == "__main__":
    main()
