"""What saves cost a trainer, how small an increment is, and how fast shards save and load their own rows.

python benchmarks/checkpoints.py --gigabytes 4
"""

import argparse
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from storage import BATCH, DIM, ROW_BYTES

import pserver

RNG = np.random.default_rng(0)
GRADIENT = np.ones((BATCH, DIM), np.float32)


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def step(table, batch):
    """The milliseconds of the whole step, and of its push."""
    ids = RNG.integers(0, table.height, batch)
    pull, push = timed(lambda: table.pull(ids)), timed(lambda: table.push(ids, GRADIENT[:batch]))
    return 1000 * (pull + push), 1000 * push


def median_step(table, batch=BATCH, count=200):
    return np.median([step(table, batch)[0] for _ in range(count)])


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def measure_rates(client, size, route, folder):
    save, load = timed(lambda: client.save(folder)), timed(lambda: client.load(folder))
    print(f"{route:20} save {size / 1e6 / save:5.0f} MB/s, load {size / 1e6 / load:5.0f} MB/s")
    shutil.rmtree(folder)


def measure_steps_beside_a_save(client, table, batch, route, folder):
    usual, started, steps = median_step(table, batch, 1000), time.perf_counter(), []
    future = client.save(folder, wait=False)
    freeze = time.perf_counter() - started
    while not future.done():
        steps.append(step(table, batch))
    future.result()
    whole, pushes = np.transpose(steps)
    print(
        f"{route:20} {len(steps)} steps of {batch} ids in a save of {time.perf_counter() - started:.1f} s: frozen in "
        f"{1000 * freeze:.0f} ms, median {np.median(whole) / usual:.2f} times the usual {usual:.2f} ms, "
        f"longest push {pushes.max():.0f} ms, longest step {whole.max():.0f} ms"
    )
    shutil.rmtree(folder)


def measure_increment(client, table, route, folder):
    series = pserver.Checkpoints(folder)
    full = timed(lambda: series.save(client)), size_of(folder)
    changed = RNG.choice(table.height, table.height // 100, replace=False)
    for ids in np.array_split(changed, -(-len(changed) // BATCH)):
        table.push(ids, GRADIENT[: len(ids)])
    seconds, size = timed(lambda: series.save(client)), size_of(folder) - full[1]
    print(
        f"{route:20} with 1% of the rows changed, an increment takes {size / full[1]:.2%} of the bytes "
        f"and {seconds / full[0]:.1%} of the time of a full save"
    )
    shutil.rmtree(folder)


def measure_copying(table, batch, rounds=15):
    """A view that nobody reads costs a step only the copies of the rows that it changes."""
    ratios = []
    for _ in range(rounds):
        usual = median_step(table, batch, 100)
        with contextlib.closing(table.changes()):
            ratios.append(median_step(table, batch, 100) / usual)
    print(f"copying rows out makes a step of {batch} ids {np.median(ratios):.2f} times as long")


def measure_tracking(client, rows, rounds=15):
    """Two like tables take turns. Asking once for a table's changes makes the shards keep track of it."""
    plain, tracked = (client.table(name, height=rows, dim=DIM, optimizer=pserver.Adagrad()) for name in "ab")
    tracked.changes().close()
    ratios = [median_step(tracked) / median_step(plain) for _ in range(rounds)]
    print(f"tracking changes adds {np.median(ratios) - 1:.1%} to a step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=4.0, help="of rows and optimizer state (default: 4)"
    )
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--folder", help="where to write, with room for twice the table")
    args = parser.parse_args()
    rows = int(args.gigabytes * 1e9 / ROW_BYTES)
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as root,
        tempfile.TemporaryDirectory(dir=args.folder) as elsewhere,
        pserver.LocalCluster(args.shards, serve_args=["--checkpoint-root", root]) as cluster,
        pserver.connect(cluster.addresses) as client,
    ):
        table = client.table("t", height=rows, dim=DIM, optimizer=pserver.Adagrad(), init=pserver.Normal())
        for route, folder in (
            ("through the client", Path(elsewhere, "saved")),
            ("by the shards", Path(root, "saved")),
        ):
            measure_rates(client, rows * ROW_BYTES, route, folder)
            for batch in (256, BATCH):
                measure_steps_beside_a_save(client, table, batch, route, folder)
            measure_increment(client, table, route, folder)
        for batch in (256, BATCH):
            measure_copying(table, batch)
        client.drop_table("t")
        measure_tracking(client, rows)


if __name__ == "__main__":
    main()
