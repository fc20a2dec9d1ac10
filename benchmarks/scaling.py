"""How a step's cost grows with shards, trainers, ids and height, and how long starting takes."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import threading
import time

from peers.workloads import WORKLOADS, make_batches
from timing import Timed, checked_step, connected, cpu_seconds, make_table, memory_bytes, take_turns

import pserver

HEIGHT, _, COUNT = WORKLOADS["ctr"]
TRAINER_IDS = 4096


def one_trainer(label, args, shards=2, height=HEIGHT, count=COUNT):
    batches, grad = make_batches("ctr", height=height, count=count, batches=8)
    with connected(shards, shared_memory=False) as (client, pids):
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


def many_trainers(trainers, cluster, batches, grad):
    """The ranks are threads of this process, so only the shards' CPU time is reported."""
    steps, marks = max(20, 600 // trainers), []
    barrier = threading.Barrier(
        trainers, lambda: marks.append(cpu_seconds(cluster.pids) - time.process_time())
    )

    def rank(number):
        seat = {"mode": "sync", "rank": number, "world_size": trainers, "shared_memory": False}
        with pserver.connect(cluster.addresses, **seat) as client:
            table = make_table(client, "ctr")
            for count in (2, steps):
                for step in range(count):
                    ids = batches[(number + step * trainers) % len(batches)]
                    table.pull(ids)
                    table.push(ids, grad)
                barrier.wait()

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(trainers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    cost = 1e3 * (marks[1] - marks[0]) / steps
    print(f"| {trainers} | {cost:.3g} | {cost / trainers:.3g} |", flush=True)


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
        f"| `ctr` over TCP | ms per step | CPU ms | of that, shards | shards' MiB over idle |\n|---|{'--:|' * 4}"
    )
    for shards in (1, 2, 4, 8):
        one_trainer(f"{shards} shards", args, shards=shards)
    one_trainer("2 shards, 10 times the ids", args, count=10 * COUNT)
    one_trainer("2 shards, 10 times the height", args, height=10 * HEIGHT)

    print(f"\n| Sync trainers, {TRAINER_IDS} ids each | shards' CPU ms per step | a trainer |\n|--:|--:|--:|")
    batches, grad = make_batches("ctr", count=TRAINER_IDS, batches=256)
    with pserver.LocalCluster(2) as cluster:
        for trainers in (1, 4, 16, 64):
            many_trainers(trainers, cluster, batches, grad)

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
