"""A table without a height as it grows: memory per row, the longest push, and a step at two sizes in one run."""

import argparse
import contextlib
import time

import numpy as np
from peers.workloads import WORKLOADS
from timing import Timed, checked_step, connected, make_table, memory_bytes, take_turns

DIM, COUNT = 8, WORKLOADS["ctr"][2]
ROW_BYTES = 2 * DIM * 4
"""Values and Adagrad's state."""


def ids_of(numbers):
    """Distinct ids from all over the 64-bit range."""
    return numbers * np.int64(0x2545F4914F6CDD1D)


def fill(stack, rows, grad, rng):
    client, pids = stack.enter_context(connected())
    table, idle, times = make_table(client, "ctr", height=None, dim=DIM), memory_bytes(pids), []
    step = checked_step(client, table, ids_of(np.arange(COUNT)), grad)
    for start in range(0, rows, COUNT):
        ids, started = ids_of(np.arange(start, min(start + COUNT, rows))), time.perf_counter()
        table.push(ids, grad[: len(ids)])
        times.append(1e3 * (time.perf_counter() - started))
    assert table.count() == rows
    beyond = (memory_bytes(pids) - idle) / rows - ROW_BYTES
    print(
        f"{rows:,} rows: {beyond:.1f} bytes per row beyond values and state; "
        f"a push of {COUNT:,} new ids took {np.median(times):.1f} ms, at most {max(times):.1f} ms",
        flush=True,
    )
    # Uniform ids, so that no cache hides the table's size.
    return Timed(step, [ids_of(rng.integers(rows, size=COUNT)) for _ in range(64)], pids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="the default takes 10 GB")
    parser.add_argument("--seconds", type=float, default=5)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    grad = rng.standard_normal((COUNT, DIM), np.float32) * 0.01
    with contextlib.ExitStack() as stack:
        small, large = (fill(stack, rows, grad, rng) for rows in (args.rows // 10, args.rows))
        take_turns([small, large], args.seconds)
    print(f"a step: {small.ms:.3g} ms and {large.ms:.3g} ms, a ratio of {large.ms / small.ms:.2f}")


if __name__ == "__main__":
    main()
