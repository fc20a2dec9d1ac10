"""Timing for the benchmarks that hold pserver against itself."""

import contextlib
import time
from dataclasses import dataclass

import psutil
from peers.workloads import ACC0, LR, WORKLOADS, check_updates

import pserver


@dataclass
class Timed:
    step: object
    batches: list
    pids: list
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    longest: float = 0.0

    @property
    def ms(self):
        return 1e3 * self.seconds / self.steps

    @property
    def cpu_ms(self):
        return 1e3 * self.cpu_seconds / self.steps

    def run(self, seconds):
        cpu, started = cpu_seconds(self.pids), time.perf_counter()
        now = started
        while now - started < seconds:
            self.step(self.batches[self.steps % len(self.batches)])
            now, before = time.perf_counter(), now
            self.steps, self.longest = self.steps + 1, max(self.longest, now - before)
        self.seconds += now - started
        self.cpu_seconds += cpu_seconds(self.pids) - cpu


def cpu_seconds(pids):
    """Of this process and the given ones."""
    return time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def memory_bytes(pids):
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def take_turns(contestants, seconds, turn=0.5):
    """Warm each up, then time them in short turns, so that a drift in the machine's speed meets all alike."""
    for timed in contestants:
        for batch in timed.batches:
            timed.step(batch)
    for _ in range(max(1, round(seconds / turn))):
        for timed in contestants:
            timed.run(turn)


@contextlib.contextmanager
def connected(shards=2, cluster_options=None, **options):
    with (
        pserver.LocalCluster(shards, **(cluster_options or {})) as cluster,
        pserver.connect(cluster.addresses, **options) as client,
    ):
        yield client, cluster.pids


def make_table(client, workload, name="bench", **spec):
    height, dim, _ = WORKLOADS[workload]
    optimizer = pserver.Adagrad(LR, initial_accumulator_value=ACC0)
    defaults = {"height": height, "dim": dim, "optimizer": optimizer, "init": pserver.Uniform(-0.01, 0.01)}
    return client.table(name, **defaults | spec)


def checked_step(client, table, ids, grad, tolerance=1e-5):
    """A function that makes one step, once it has been seen to update the rows of `ids` by the rule."""

    def step(ids):
        rows = table.pull(ids)
        client.push({table: (ids, grad)})
        return rows

    check_updates(step, ids, grad, tolerance=tolerance)
    return step
