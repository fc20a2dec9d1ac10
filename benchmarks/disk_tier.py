"""`wide` steps on a table that is ten times the memory which its shard may use, the page cache included.

It needs `fio`, and a memory control group in which it may make one of its own, such as /sys/fs/cgroup as root.
"""

import argparse
import contextlib
import json
import mmap
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from peers.workloads import ACC0, LR, WORKLOADS, make_batches
from timing import Timed, checked_step, connected, make_table, memory_bytes, take_turns

import pserver
from pserver.cli.serve import size
from pserver_trainer.survey import reports

_, DIM, COUNT = WORKLOADS["wide"]
ROW_BYTES = 2 * DIM * 4
HOT_ROWS = 100_000
rng = np.random.default_rng(0)


@contextlib.contextmanager
def limited_group(parent, limit):
    """Gives a context manager: the processes that are started within that one share `limit` bytes."""
    group = Path(tempfile.mkdtemp(prefix="pserver-", dir=parent))

    @contextlib.contextmanager
    def starting():
        (group / "cgroup.procs").write_text(str(os.getpid()))
        try:
            yield
        finally:
            (parent / "cgroup.procs").write_text(str(os.getpid()))

    try:
        (name,) = (each for each in ("memory.max", "memory.limit_in_bytes") if (group / each).exists())
        (group / name).write_text(str(limit))
        yield starting
    finally:
        group.rmdir()


def fio_ms(path):
    """The time of as many random reads as a step has ids."""
    options = "--readonly --direct=1 --rw=randread --bs=4k --ioengine=libaio --iodepth=64 --runtime=2"
    command = ["fio", "--name=reads", f"--filename={path}", "--output-format=json", "--randrepeat=0"]
    output = subprocess.run([*command, *options.split()], check=True, capture_output=True).stdout
    return 1e3 * COUNT / json.loads(output)["jobs"][0]["read"]["iops"]


def step_ms(step, height, seconds):
    """The mean of steps whose ids are drawn from the whole table."""
    started, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - started < seconds:
        step(rng.integers(height, size=COUNT))
        steps += 1
    return 1e3 * (time.perf_counter() - started) / steps


def memmap_steps(path, height, grad, advice, results):
    """The same Adagrad step on a mapped file, with each row's state beside it."""
    table = np.memmap(path, np.float32, "r+", shape=(height, 2, DIM))
    table.base.madvise(advice)

    def step(ids):
        rows = table[ids]
        rows[:, 1] += grad * grad
        rows[:, 0] -= LR * grad / np.sqrt(rows[:, 1])
        table[ids] = rows

    step_ms(step, height, 10)
    results.put(step_ms(step, height, 15))


def memmap_ms(starting, *arguments):
    context = multiprocessing.get_context("fork")
    process = context.Process(target=memmap_steps, args=(*arguments, results := context.SimpleQueue()))
    with starting():
        process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def write_plain_table(path, height):
    piece = np.full(COUNT * 2 * DIM, ACC0, np.float32)
    with path.open("wb") as file:
        for _ in range(0, height, COUNT):
            file.write(piece)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rewrite(table, grad):
    started, order = time.perf_counter(), rng.permutation(table.height)
    for start in range(0, len(order), COUNT):
        table.push(ids := order[start : start + COUNT], grad[: len(ids)])
    return time.perf_counter() - started


def hot_batches(height):
    hot = rng.choice(height, HOT_ROWS, replace=False)
    return [rng.choice(hot, COUNT) for _ in range(32)]


def compare_cached(step, height, others, seconds):
    on_disk = Timed(step, hot_batches(height), [])
    take_turns([on_disk, *others.values()], seconds)
    for name, other in others.items():
        print(f"  cached: {on_disk.ms:.1f} ms, {on_disk.ms / other.ms:.2f} times {name} ({other.ms:.1f} ms)")
        other.steps = other.seconds = 0


def compare_misses(step, height, plain, peers):
    step_ms(step, height, 3)
    rounds = [(step_ms(step, height, 4), fio_ms(plain)) for _ in range(5)]
    ours, fio = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"  misses: {ours:.0f} ms, {statistics.median(a / b for a, b in rounds):.2f} times fio ({fio:.0f} ms)"
    )
    for name, ms in peers.items():
        print(f"          {ms / ours:.1f} times as fast as {name} ({ms:.0f} ms)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cgroup", type=Path, required=True, help="the control group that this process is in"
    )
    parser.add_argument("--folder", type=Path, help="on the disk to measure; it needs 25 times --memory")
    parser.add_argument("--memory", type=size, default="1G")
    parser.add_argument("--seconds", type=float, default=5, help="for each side of the cached comparison")
    args = parser.parse_args()
    height, (batches, grad) = 10 * args.memory // ROW_BYTES, make_batches("wide", batches=1)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))
        starting = stack.enter_context(limited_group(args.cgroup, args.memory))
        write_plain_table(plain := folder / "plain", height)
        peers = {
            name: memmap_ms(starting, plain, height, grad, advice)
            for name, advice in (
                ("numpy.memmap", mmap.MADV_NORMAL),
                ("one without read-ahead", mmap.MADV_RANDOM),
            )
        }
        flags = ["--disk-dir", str(folder), "--cache-memory", str(args.memory // 8)]
        with starting():
            cluster = stack.enter_context(pserver.LocalCluster(1, serve_args=flags))
        client = stack.enter_context(pserver.connect(cluster.addresses))
        started = time.perf_counter()
        make_table(client, "wide", "tall", height=10**9, tier="disk")
        print(f"a billion rows are created in {1e3 * (time.perf_counter() - started):.0f} ms")
        table = make_table(client, "wide", height=height, tier="disk")
        step = checked_step(client, table, batches[0] % height, grad)
        others = {}
        for name, spec in (("a dense table in memory", {}), ("one without a height", {"height": None})):
            other, _ = stack.enter_context(connected(1))
            in_memory = checked_step(other, make_table(other, "wide", **spec), batches[0], grad)
            others[name] = Timed(in_memory, hot_batches(WORKLOADS["wide"][0]), [])
        for title, passes in (("written once", 1), ("rewritten twice", 2)):
            print(f"{title}, in {sum(rewrite(table, grad) for _ in range(passes)):.0f} s")
            compare_cached(step, height, others, args.seconds)
            compare_misses(step, height, plain, peers)
        use = next(reports(cluster.addresses, 10))["tables"][0]["disk"]
        print(f"{use['rows']} rows, {use['file_bytes'] / 2**30:.1f} GiB of file", end="; ")
        print(f"the shard has {memory_bytes(cluster.pids) / 2**20:.0f} MiB resident")


if __name__ == "__main__":
    main()
