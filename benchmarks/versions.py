"""This install's step time over that of another install of pserver, such as an earlier release, in turns.

python benchmarks/versions.py /path/to/other/venv/bin/python
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import time

from peers.workloads import ACC0, LR, WORKLOADS, check_updates, make_batches

import pserver

SETUPS = ("tcp", "one-host", "no-height")
TURN_SECONDS = 0.2


def take_steps(workload, setup):
    """Run one turn for each line of the standard input, and print its mean step time."""
    height, dim, _ = WORKLOADS[workload]
    batches, grad = make_batches(workload, batches=16)
    with (
        pserver.LocalCluster(2) as cluster,
        pserver.connect(cluster.addresses, shared_memory=setup != "tcp") as client,
    ):
        table = client.table(
            "bench",
            height=None if setup == "no-height" else height,
            dim=dim,
            optimizer=pserver.Adagrad(LR, initial_accumulator_value=ACC0),
        )

        def step(ids):
            rows = table.pull(ids)
            table.push(ids, grad)
            return rows

        check_updates(step, batches[0], grad)
        for ids in batches:
            step(ids)
        stream = itertools.cycle(batches)
        for _ in sys.stdin:
            steps, started = 0, time.perf_counter()
            while (seconds := time.perf_counter() - started) < TURN_SECONDS:
                step(next(stream))
                steps += 1
            print(seconds / steps, flush=True)


def turn(worker):
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(other, workload, setup, rounds):
    """Each round's ratio. The installs go first alternately."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen([python, __file__, "--worker", workload, setup], **options))
            for python in (sys.executable, other)
        ]
        ratios = []
        for number in range(rounds + 2):
            seconds = {worker: turn(worker) for worker in workers[:: 1 if number % 2 else -1]}
            ratios.append(seconds[workers[0]] / seconds[workers[1]])
        return ratios[2:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", help="the Python of the other install")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--starts", type=int, default=3, help="how often both clusters are started afresh")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return take_steps(*args.worker)
    if not args.other:
        parser.error("name the other install's Python")
    for workload, setup in itertools.product(args.workloads, args.setups):
        runs = [compare(args.other, workload, setup, args.rounds) for _ in range(args.starts)]
        medians = ", ".join(f"{statistics.median(run):.3f}" for run in runs)
        print(
            f"{workload:6} {setup:10} {statistics.median(itertools.chain(*runs)):.3f} ({medians})", flush=True
        )


if __name__ == "__main__":
    main()
