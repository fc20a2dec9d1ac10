"""Moves a table from 2 shards to 3 and back during a synchronous job: the longest pause, and whether a bit changes.

python benchmarks/move.py --gigabytes 2
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import pserver

DIM = 64
ROW_BYTES = 2 * 4 * DIM
"""The values and Adagrad's sums."""
_COMPARED_AT_ONCE = 1 << 16


class Job:
    """One rank, whose batches depend on the step alone, and whose gradients depend on the rows that it pulls."""

    def __init__(self, client, height, batch):
        optimizer, init = pserver.Adagrad(0.1), pserver.Uniform(-0.01, 0.01)
        self.table = client.table("moved", height=height, dim=DIM, optimizer=optimizer, init=init)
        self.client, self.batch = client, batch

    def step(self):
        started = time.perf_counter()
        ids = np.random.default_rng(self.client.step).integers(0, self.table.height, self.batch)
        self.table.push(ids, self.table.pull(ids) + 1)
        return time.perf_counter() - started

    def checksum(self):
        """Of every value and all the optimizer's state."""
        total = 0
        for start in range(0, self.table.height, _COMPARED_AT_ONCE):
            ids = np.arange(start, min(start + _COMPARED_AT_ONCE, self.table.height))
            for array in (self.table.pull(ids), *self.table.state(ids).values()):
                total = zlib.crc32(np.ascontiguousarray(array), total)
        return total


def move_during(job, old, new):
    usual, started = np.median([job.step() for _ in range(200)]), time.perf_counter()
    lists = ["--from", ",".join(old.addresses), "--to", ",".join(new.addresses)]
    mover, steps = subprocess.Popen([sys.executable, "-m", "pserver", "move", *lists]), []
    while mover.poll() is None:
        steps.append(job.step())
    if mover.returncode:
        sys.exit("the move has failed")
    seconds = time.perf_counter() - started
    steps += [job.step() for _ in range(20)]
    print(
        f"{len(old.addresses)} shards to {len(new.addresses)} in {seconds:.1f} s, beside {len(steps)} steps: "
        f"mean {np.mean(steps) / usual:.1f} times the usual {1000 * usual:.2f} ms, longest {1000 * max(steps):.0f} ms",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=2.0, help="of values and optimizer state")
    parser.add_argument("--batch", type=int, default=4096, help="ids per step")
    parser.add_argument("--durable", action="store_true", help="give the shards data directories")
    args = parser.parse_args()
    height = int(args.gigabytes * 1e9 / ROW_BYTES)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(name, shards):
            return stack.enter_context(
                pserver.LocalCluster(shards, data_dir=folder / name if args.durable else None)
            )

        cluster = start("first", 2)
        with pserver.connect(cluster.addresses, mode="sync") as client:
            job = Job(client, height, args.batch)
            for name, shards in (("second", 3), ("third", 2)):
                old, cluster = cluster, start(name, shards)
                move_during(job, old, cluster)
                old.close()
            steps, found = client.step, job.checksum()
        cluster.close()
        with pserver.LocalCluster(2) as calm, pserver.connect(calm.addresses, mode="sync") as client:
            job = Job(client, height, args.batch)
            for _ in range(steps):
                job.step()
            if job.checksum() != found:
                sys.exit(f"after {steps} steps, the bits differ from those of a cluster that has not moved")
    print(f"after {steps} steps, the bits are those of a cluster that has not moved")


if __name__ == "__main__":
    main()
