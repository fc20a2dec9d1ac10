"""How a step's cost grows with shards, trainers, ids and height, and how long starting takes."""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from peers.workloads import WORKLOADS, make_batches
from timing import Timed, checked_step, connected, cpu_seconds, make_table, memory_bytes, take_turns

import pserver

HEIGHT, _, COUNT = WORKLOADS["ctr"]
DIRECT = {"serve_args": ["--direct-port=0"]}


def one_trainer(label, args, shards=2, height=HEIGHT, count=COUNT):
    batches, grad = make_batches("ctr", height=height, count=count, batches=8)
    with connected(shards, DIRECT, shared_memory=False) as (client, pids):
        idle = memory_bytes(pids)
        table = make_table(client, "ctr", height=height)
        timed = Timed(checked_step(client, table, batches[0], grad, 1e-4), batches, pids)
        take_turns([timed], args.seconds)
        own = time.process_time()
        steps = timed.steps
        timed.run(1)
        trainer = 1e3 * (time.process_time() - own) / (timed.steps - steps)
        grown = (memory_bytes(pids) - idle) >> 20
    print(
        f"| {label} | {timed.ms:.3g} | {timed.cpu_ms:.3g} | {timed.cpu_ms - trainer:.3g} | {grown} |",
        flush=True,
    )


def with_threads(args):
    """One shard, so that a second core is free for it."""
    batches, grad = make_batches("wide", batches=8)
    with contextlib.ExitStack() as stack:
        timings = {}
        for threads in (1, 2):
            client, pids = stack.enter_context(connected(1, {"serve_args": [f"--threads={threads}"]}))
            timings[threads] = Timed(
                checked_step(client, make_table(client, "wide"), batches[0], grad), batches, pids
            )
        take_turns(timings.values(), 2 * args.seconds)
    for threads, timed in timings.items():
        print(
            f"`wide` on one shard with --threads {threads}: {timed.ms:.3g} ms per step, {timed.cpu_ms:.3g} of CPU"
        )


def many_trainers(trainers, cluster, count, path):
    """One shard's CPU ms for each trainer's step. The ranks are threads of this process."""
    batches, grad = make_batches("ctr", count=count, batches=256)
    steps, marks = max(30, 2000 // trainers), []
    barrier = threading.Barrier(
        trainers, lambda: marks.append(cpu_seconds(cluster.pids) - time.process_time())
    )

    def rank(number):
        seat = {"mode": "sync", "rank": number, "world_size": trainers}
        with pserver.connect(
            cluster.addresses, shared_memory=False, direct=path == "direct", **seat
        ) as client:
            table = make_table(client, "ctr")
            for length in (2, steps):
                for step in range(length):
                    ids = batches[(number + step * trainers) % len(batches)]
                    table.pull(ids)
                    table.push(ids, grad)
                barrier.wait()
            assert set(client.stats()["transports"]) == {path}

    with ThreadPoolExecutor(trainers) as pool:
        list(pool.map(rank, range(trainers)))
    return 1e3 * (marks[1] - marks[0]) / steps / trainers / len(cluster.pids)


def cost_of_trainers():
    counts = (1, 4, 16, 64)
    print(f"\n| A shard's CPU ms per trainer and step | {' | '.join(map(str, counts))} |\n|---|{'--:|' * 4}")
    with pserver.LocalCluster(2, **DIRECT) as cluster:
        for path, ids in itertools.product(("direct", "grpc"), (16, 4096)):
            costs = " | ".join(f"{many_trainers(trainers, cluster, ids, path):.2f}" for trainers in counts)
            print(f"| {path}, {ids} ids | {costs} |", flush=True)


def median_seconds(work):
    def once():
        started = time.perf_counter()
        stop = work()
        seconds = time.perf_counter() - started
        stop()
        return seconds

    return statistics.median(once() for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    print(
        f"| `ctr`, direct port | ms per step | CPU ms | of that, shards | shards' MiB over idle |\n|---|{'--:|' * 4}"
    )
    for shards in (1, 2, 4, 8):
        one_trainer(f"{shards} shards", args, shards=shards)
    one_trainer("2 shards, 10 times the ids", args, count=10 * COUNT)
    one_trainer("2 shards, 10 times the height", args, height=10 * HEIGHT)

    cost_of_trainers()
    print()
    with_threads(args)
    for module in ("numpy", "pserver"):
        seconds = median_seconds(
            lambda m=module: subprocess.run([sys.executable, "-c", f"import {m}"]).check_returncode
        )
        print(f"python -c 'import {module}': {seconds:.2f} s")
    print(f"a warm shard's start: {median_seconds(lambda: pserver.LocalCluster(1).close):.2f} s")


if __name__ == "__main__":
    main()
