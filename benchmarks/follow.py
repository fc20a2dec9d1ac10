"""How far a reader of a serving cluster is behind the training one, while the `small` workload steps at a steady rate.

Each step also adds 1 to a counter in a second table. A reader that finds n there is behind by the time since step
n + 1 returned to the trainer, or by nothing if that has not happened yet.
"""

import argparse
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from peers.workloads import WORKLOADS, make_batches
from timing import cpu_seconds, make_table

import pserver
from pserver.launch.processes import PSERVER, pserver_environment

READ_EVERY_SECONDS = 0.005
WARM_UP_SECONDS = 2.0


def wait_for_tables(reader, follower):
    while len(reader.tables()) < 2:
        assert follower.poll() is None, "the follower has ended"
        time.sleep(0.1)
    reader.table("counter").pull([0])  # This waits for the end of the load.


def train(client, table, counter, rate, seconds):
    """When each step returned."""
    _, grad = make_batches("small")
    rng, started, ends = np.random.default_rng(0), time.monotonic(), []
    for step in itertools.count():
        if time.monotonic() - started > seconds:
            return np.array(ends)
        time.sleep(max(started + step / rate - time.monotonic(), 0))
        ids = rng.integers(table.height, size=len(grad))
        table.pull(ids)
        client.push({table: (ids, grad), counter: ([0], [[-1.0]])})
        ends.append(time.monotonic())


def read(reader, stop):
    """When each pull returned, and the step that it showed."""
    counter, seen = reader.table("counter"), []
    while not stop.wait(READ_EVERY_SECONDS):
        step = counter.pull([0]).item()
        seen.append((time.monotonic(), step))
    return np.array(seen).T


def check_level(table, served):
    ids, deadline = np.random.default_rng(1).integers(table.height, size=100_000), time.monotonic() + 60
    while not np.array_equal(served.pull(ids), table.pull(ids)):
        assert time.monotonic() < deadline, "the serving rows differ from the trained ones"
        time.sleep(0.1)


def measure(client, reader, command, args):
    height, dim, _ = WORKLOADS["small"]
    table = make_table(client, "small", height=int(args.gigabytes * 1e9 / (4 * dim)) or height)
    counter = client.table("counter", height=1, dim=1, dtype="float64", optimizer=pserver.SGD(lr=1))
    started, stop = time.monotonic(), threading.Event()
    follower = subprocess.Popen(command, env=pserver_environment())
    try:
        wait_for_tables(reader, follower)
        first_copy, cpu = time.monotonic() - started, cpu_seconds([follower.pid]) - time.process_time()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read, reader, stop)
            try:
                ends = train(client, table, counter, args.rate, WARM_UP_SECONDS + args.seconds)
            finally:
                stop.set()
        cpu = cpu_seconds([follower.pid]) - time.process_time() - cpu
        check_level(table, reader.table(table.name))
    finally:
        follower.terminate()
        follower.wait()
    times, steps = reading.result()
    behind = np.maximum(times - np.append(ends, np.inf)[steps.astype(int)], 0)
    median, p99, most = np.percentile(behind[times > ends[0] + WARM_UP_SECONDS], [50, 99, 100])
    elapsed = ends[-1] - ends[0]
    print("| Values, GB | Steps/s | Median lag, s | p99 | Most | Follower's cores | First copy, s |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    print(
        f"| {4 * dim * table.height / 1e9:.2f} | {(len(ends) - 1) / elapsed:.0f} | {median:.3f} | {p99:.3f} "
        f"| {most:.3f} | {cpu / elapsed:.2f} | {first_copy:.1f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes",
        type=float,
        default=0,
        help="the table's values (default: the workload's); the two clusters take three times this in memory",
    )
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rate", type=float, default=100, help="steps per second")
    parser.add_argument("--shards", type=int, nargs=2, default=[2, 3], metavar=("TRAINING", "SERVING"))
    parser.add_argument("--interval", help="the follower's (default: its own)")
    args = parser.parse_args()
    with (
        pserver.LocalCluster(args.shards[0]) as source,
        pserver.LocalCluster(args.shards[1]) as target,
        pserver.connect(source.addresses, mode="sync") as client,
        pserver.connect(target.addresses, mode="read") as reader,
    ):
        lists = ["--from", ",".join(source.addresses), "--addresses", ",".join(target.addresses)]
        interval = ["--interval", args.interval] if args.interval else []
        measure(client, reader, [*PSERVER, "follow", *lists, *interval], args)


if __name__ == "__main__":
    main()
