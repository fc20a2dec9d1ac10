"""What lookups add to a synchronous step of 100 ms, with and without look-ahead.

The step is 80 ms of forward and backward, and then 20 ms of dense optimizer. Sleeping stands for a GPU, which leaves
the cores to pserver. Matrix products on one core stand for a model on the CPU.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import itertools
import statistics
import time

import numpy as np
from peers.workloads import make_batches
from timing import connected, make_table

import pserver

BACKWARD_SECONDS, DENSE_SECONDS = 0.08, 0.02
STEPS_PER_TURN = 12
PATHS = {
    "shared-memory": {},
    "direct": {"shared_memory": False},
    "grpc": {"shared_memory": False, "direct": False},
}


def products():
    """A function that does a fixed amount of arithmetic: as much as an idle machine does in the given time."""
    matrix = np.ones((256, 256), np.float32)

    def multiply(count):
        started = time.perf_counter()
        for _ in range(count):
            matrix @ matrix
        return time.perf_counter() - started

    seconds_each = min(multiply(100) for _ in range(5)) / 100
    return lambda seconds: multiply(round(seconds / seconds_each))


def variants(client, workload, grad, work):
    """Each takes a batch and the one after it, and returns the rows that it has pulled."""
    waited, early = (make_table(client, workload, name, init=pserver.Zeros()) for name in ("waited", "early"))

    def alone(ids, following):
        work(BACKWARD_SECONDS)
        work(DENSE_SECONDS)

    def plain(ids, following):
        rows = waited.pull(ids)
        work(BACKWARD_SECONDS)
        client.push({waited: (ids, grad)})
        work(DENSE_SECONDS)
        return rows

    def ahead(ids, following):
        rows = early.pull(ids)
        client.prefetch({early: following})
        work(BACKWARD_SECONDS)
        client.push({early: (ids, grad)}, wait=False)
        work(DENSE_SECONDS)
        return rows

    return alone, plain, ahead


def measure(client, workload, work, rounds):
    """The median over the rounds of each variant's mean step time."""
    batches, grad = make_batches(workload)
    pairs = itertools.pairwise(itertools.cycle(batches))
    times = {step: [] for step in variants(client, workload, grad, work)}
    for _ in range(rounds):
        turn, last_rows = list(itertools.islice(pairs, STEPS_PER_TURN + 1)), []
        for step, seconds in times.items():
            step(*turn[0])  # The other variants' turns have come between this step and its prefetch.
            started = time.perf_counter()
            for pair in turn[1:]:
                rows = step(*pair)
            seconds.append((time.perf_counter() - started) / STEPS_PER_TURN)
            last_rows.append(rows)
        assert last_rows[1].tobytes() == last_rows[2].tobytes(), "look-ahead has changed the rows"
    return [statistics.median(seconds) for seconds in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["ctr", "wide"])
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=["shared-memory"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    works = {"sleep": time.sleep, "arithmetic": products()}
    print("| Workload | Path | The model | Its ms | Added, waiting | Added, with look-ahead |")
    print("|---|---|---|--:|--:|--:|")
    for workload, path, work in itertools.product(args.workloads, args.paths, works):
        with connected(2, {"serve_args": ["--direct-port=0"]}, mode="sync", **PATHS[path]) as (client, _):
            alone, *others = measure(client, workload, works[work], args.rounds)
            assert set(client.stats()["transports"]) == {path}
        added = " | ".join(f"{seconds / alone - 1:.1%}" for seconds in others)
        print(f"| `{workload}` | {path} | {work} | {1e3 * alone:.0f} | {added} |", flush=True)


if __name__ == "__main__":
    main()
