"""Rates and extra memory of save, load and recovery, and the longest step during a snapshot. Linux only.

python benchmarks/storage.py --gigabytes 4

With --recovery, it measures only the longest recovery of one shard that has default flags:

python benchmarks/storage.py --recovery tiny-steps
python benchmarks/storage.py --recovery full-log --gigabytes 4
"""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import pserver

DIM, BATCH = 64, 4096
ROW_BYTES = 2 * 4 * DIM
"""A float32 row and its Adagrad state."""


def memory(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def cpu_seconds(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


@contextlib.contextmanager
def extra_memory(pids):
    """Gives a list that ends up with how far each process's resident memory rose above its level at the start."""
    before, rises = [memory(pid, "VmRSS") for pid in pids], []
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    yield rises
    rises += [memory(pid, "VmHWM") - level for pid, level in zip(pids, before, strict=True)]


def report(name, size, seconds, cpu, extra):
    print(
        f"{name:24} {size / 1e6 / seconds:6.0f} MB/s {seconds:6.1f} s {cpu:6.1f} CPU s {extra / 1e6:6.0f} MB extra"
    )


def measure(name, size, cluster, work):
    pids = [os.getpid(), *cluster.pids]
    with extra_memory(pids) as rises:
        started, cpu = time.perf_counter(), cpu_seconds(pids)
        work()
        seconds = time.perf_counter() - started
    report(name, size, seconds, cpu_seconds(pids) - cpu, sum(rises))


def measure_recovery(name, size, cluster, shards):
    """One shard is killed. Its time includes the start of its process, and its memory is the peak over the end."""
    os.kill(cluster.pids[0], signal.SIGKILL)
    started = time.perf_counter()
    cluster.restart(0)
    seconds, pid = time.perf_counter() - started, cluster.pids[0]
    report(name, size / shards, seconds, cpu_seconds([pid]), memory(pid, "VmHWM") - memory(pid, "VmRSS"))


def snapshot_state(folder):
    """Whether a snapshot of shard 0 is under way, and whether one has been finished."""
    names = os.listdir(folder)
    finished = any(name.startswith("snapshot-") and not name.endswith(".tmp") for name in names)
    return sum(name.startswith("log-") for name in names) > 1, finished


def measure_snapshot(table, cluster, folder):
    rng, gradient, times = np.random.default_rng(0), np.ones((BATCH, DIM), np.float32), {False: [], True: []}
    with extra_memory(cluster.pids) as rises:
        while (state := snapshot_state(folder)) != (False, True):
            ids, started = rng.integers(0, table.height, BATCH), time.perf_counter()
            table.pull(ids)
            table.push(ids, gradient)
            times[state[0] or any(snapshot_state(folder))].append(1000 * (time.perf_counter() - started))
    for name, steps in (
        ("steps before a snapshot", times[False][1:]),
        ("steps during a snapshot", times[True]),
    ):
        print(
            f"{name:24} {len(steps):6} steps, median {np.median(steps):.1f} ms, longest {max(steps):.1f} ms"
        )
    print(f"{'snapshot':24} {sum(times[True]) / 1000:18.1f} s {sum(rises) / 1e6:19.0f} MB extra")


def kill_at_the_longest_log(cluster, folder, step):
    """Kill the shard when it has a snapshot and has just begun the next. Returns the size of its logs."""
    for _ in range(5):
        while snapshot_state(folder) != (False, True):
            step()
        while snapshot_state(folder) != (True, True):
            step()
        os.kill(cluster.pids[0], signal.SIGKILL)
        while psutil.Process(cluster.pids[0]).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        oldest_log = min(folder.glob("log-*[0-9]"))
        if max(folder.glob("snapshot-*[0-9]")).name.endswith(oldest_log.name.removeprefix("log")):
            return sum(path.stat().st_size for path in folder.glob("log-*"))
        cluster.restart(0)  # The new snapshot was finished before the kill, so there is nothing to replay.
    raise SystemExit("every snapshot was finished before the shard could be killed")


def measure_longest_recovery(args):
    """The time includes the start of the process. A client with default flags waits through it."""
    tiny = args.recovery == "tiny-steps"
    ids, dim, batch = (100_000, 8, 16) if tiny else (int(args.gigabytes * 1e9 / ROW_BYTES), DIM, BATCH)
    rng, gradient = np.random.default_rng(0), np.ones((batch, dim), np.float32)
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as root,
        pserver.LocalCluster(1, data_dir=root) as cluster,
        pserver.connect(cluster.addresses) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        table = client.table("t", height=None if tiny else ids, dim=dim, optimizer=pserver.Adagrad())
        log_size = kill_at_the_longest_log(
            cluster, Path(root, "shard-0"), lambda: table.push(rng.integers(0, ids, batch), gradient)
        )
        started = time.perf_counter()
        restart = pool.submit(cluster.restart, 0)
        table.pull([0])
        seconds = time.perf_counter() - started
        restart.result()
    print(
        f"a table of {ids * dim * 8 / 1e6:,.0f} MB and a log of {log_size / 1e6:,.0f} MB, in steps of {batch} ids: "
        f"the first pull is answered {seconds:.1f} s after the kill"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=4.0, help="of rows and optimizer state (default: 4)"
    )
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--folder", help="where to write, with room for six times the table")
    parser.add_argument("--recovery", choices=["tiny-steps", "full-log"], help="measure only this recovery")
    args = parser.parse_args()
    if args.recovery:
        measure_longest_recovery(args)
        return
    height = int(args.gigabytes * 1e9 / ROW_BYTES)
    size, flags = height * ROW_BYTES, [f"--log-limit={int((height * (ROW_BYTES + 8) + 3e8) / args.shards)}"]
    print(
        f"{size / 1e9:.2f} GB in {height:,} rows on {args.shards} shards; files are read from the page cache"
    )
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as root,
        pserver.LocalCluster(args.shards, data_dir=root, serve_args=flags) as cluster,
        pserver.connect(cluster.addresses, timeout=600) as client,
    ):
        table = client.table(
            "t", height=height, dim=DIM, optimizer=pserver.Adagrad(), init=pserver.Normal(1, 0)
        )
        sample = np.arange(0, height, height // 1000 + 1)
        measure("save", size, cluster, lambda: client.save(Path(root, "checkpoint")))
        before = table.pull(sample)
        measure("load", size, cluster, lambda: client.load(Path(root, "checkpoint")))
        measure_recovery("recovery from the log", size, cluster, args.shards)
        assert (table.pull(sample) == before).all()
        measure_snapshot(table, cluster, Path(root, "shard-0"))
        before = table.pull(sample)
        measure_recovery("recovery from a snapshot", size, cluster, args.shards)
        assert (table.pull(sample) == before).all()


if __name__ == "__main__":
    main()
