"""What `top_k` costs: its time over NumPy's in one process with one thread, and a step's time beside a ranking."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import multiprocessing
import time

import numpy as np
from peers.workloads import WORKLOADS, make_batches
from timing import Timed, checked_step, make_table

import pserver

SCORES_AT_ONCE = 1 << 26


def numpy_top_k(rows, queries, k):
    found = []
    for some in np.array_split(queries, min(len(queries), -(-len(queries) * len(rows) // SCORES_AT_ONCE))):
        scores = some @ rows.T
        ids = np.argpartition(scores, -k)[:, -k:]
        found.append(np.take_along_axis(ids, np.argsort(-np.take_along_axis(scores, ids, 1)), 1))
    return np.concatenate(found)


def make_queries(count, dim):
    return np.random.default_rng(count).standard_normal((count, dim), np.float32)


def compare(table, args):
    rows = table.to_dense()
    print(f"| Queries | NumPy ms | top_k ms | ratio |\n|{'--:|' * 4}")
    for count in args.queries:
        queries, times = make_queries(count, table.dim), []
        for _ in range(args.repeats):
            started = time.perf_counter()
            expected = numpy_top_k(rows, queries, args.k)
            between = time.perf_counter()
            ids, _ = table.top_k(queries, args.k)
            times.append((between - started, time.perf_counter() - between))
            assert (ids == expected).mean() > 0.99  # NumPy's float32 may swap near ties.
        plain, ours = 1e3 * np.median(times, axis=0)
        print(f"| {count} | {plain:.0f} | {ours:.0f} | {ours / plain:.2f} |", flush=True)


def keep_ranking(addresses, count, k, ready, stop):
    with pserver.connect(addresses, mode="read") as client:
        table = client.table("bench")
        queries = make_queries(count, table.dim)
        ready.set()
        while not stop.is_set():
            table.top_k(queries, k)


def steps_beside(cluster, step, batches, args):
    print(f"\n| Queries beside | ms without | ms with | ratio | longest ms |\n|{'--:|' * 5}")
    context = multiprocessing.get_context("spawn")
    for count in args.queries:
        alone, beside = (Timed(step, batches, cluster.pids) for _ in range(2))
        ready, stop = context.Event(), context.Event()
        ranker = context.Process(target=keep_ranking, args=(cluster.addresses, count, args.k, ready, stop))
        alone.run(args.seconds / 2)
        ranker.start()
        assert ready.wait(120)
        beside.run(args.seconds)
        stop.set()
        ranker.join()
        assert ranker.exitcode == 0
        alone.run(args.seconds / 2)
        print(
            f"| {count} | {alone.ms:.3g} | {beside.ms:.3g} | {beside.ms / alone.ms:.2f} | {1e3 * beside.longest:.3g} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="ctr")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="for each side of a ratio of steps")
    args = parser.parse_args()
    batches, grad = make_batches(args.workload)
    with pserver.LocalCluster(args.shards) as cluster, pserver.connect(cluster.addresses) as client:
        table = make_table(client, args.workload)
        print(f"{table.height} rows of {table.dim}, k={args.k}, shards={args.shards}\n")
        step = checked_step(client, table, batches[0], grad)
        compare(table, args)
        steps_beside(cluster, step, batches, args)


if __name__ == "__main__":
    main()
