"""What each feature costs: a step with it over a step without, 1 trainer and 2 shards, in one run."""

import argparse
import contextlib
import tempfile

import numpy as np
import psutil
from peers.workloads import WORKLOADS, check_updates, make_batches
from timing import Timed, checked_step, connected, make_table, take_turns

# The options of the cluster, the client and the table.
FEATURES = {
    "sync": ({}, {"mode": "sync"}, {}),
    "log": ({"data_dir": True}, {}, {}),
    "fsync": ({"data_dir": True, "serve_args": ["--fsync"]}, {}, {}),
    "standbys": ({"standbys": True}, {}, {}),
    "unbounded": ({}, {}, {"height": None}),
    "hash-placement": ({}, {}, {"placement": "hash"}),
    "float16": ({}, {}, {"wire_dtype": "float16"}),
    "bfloat16": ({}, {}, {"wire_dtype": "bfloat16"}),
    "26-tables": ({}, {}, {}),
}


def features_of(workload, batch):
    """The batch cut into 26 features, each with ids for a table a 26th as tall."""
    return [ids % (WORKLOADS[workload][0] // 26) for ids in np.array_split(batch, 26)]


def many_tables(client, workload, batches, grad):
    tables = [
        make_table(client, workload, f"feature{k}", height=WORKLOADS[workload][0] // 26) for k in range(26)
    ]
    grads = np.array_split(grad, 26)

    def step(batch):
        rows = client.pull(dict(zip(tables, batch, strict=True)))
        client.push(dict(zip(tables, zip(batch, grads, strict=True), strict=True)))
        return rows[tables[0]]

    cut = [features_of(workload, batch) for batch in batches]
    check_updates(lambda _: step(cut[0]), cut[0][0], grads[0])
    return step, cut


def stacked(workload, batch):
    """The rows that the 26 features touch, as ids of one table: both sides then move the same bytes."""
    return np.concatenate([26 * ids + k for k, ids in enumerate(features_of(workload, batch))])


def start(stack, feature, args, batches, grad):
    cluster, client_options, table = FEATURES.get(feature, ({}, {}, {}))
    if "data_dir" in cluster:
        cluster = cluster | {"data_dir": stack.enter_context(tempfile.TemporaryDirectory())}
    client, pids = stack.enter_context(connected(2, cluster, shared_memory=not args.tcp, **client_options))
    if feature == "26-tables":
        return Timed(*many_tables(client, args.workload, batches, grad), pids)
    tolerance = 2e-3 if "wire_dtype" in table else 1e-5
    return Timed(
        checked_step(client, make_table(client, args.workload, **table), batches[0], grad, tolerance),
        batches,
        pids,
    )


def bytes_written(pids):
    return sum(psutil.Process(pid).io_counters().write_bytes for pid in pids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--workload", choices=WORKLOADS, default="ctr")
    parser.add_argument("--seconds", type=float, default=8, help="for each side of each ratio")
    parser.add_argument("--tcp", action="store_true", help="connect with shared_memory=False")
    args = parser.parse_args()
    batches, grad = make_batches(args.workload)
    print(
        f"| Feature | ms without | ms with | ratio | CPU ratio | longest ms | MB to disk per step |\n|---|{'--:|' * 6}"
    )
    for feature in args.features or FEATURES:
        if feature not in FEATURES:
            parser.error(f"unknown feature {feature!r}")
        with contextlib.ExitStack() as stack:
            baseline = (
                [stacked(args.workload, batch) for batch in batches] if feature == "26-tables" else batches
            )
            plain, other = (
                start(stack, "plain", args, baseline, grad),
                start(stack, feature, args, batches, grad),
            )
            before = bytes_written(other.pids)
            take_turns([plain, other], args.seconds, turn=2 if feature in ("log", "fsync") else 0.5)
            written = (bytes_written(other.pids) - before) / (other.steps + len(batches)) / 1e6
        print(
            f"| {feature} | {plain.ms:.3g} | {other.ms:.3g} | {other.ms / plain.ms:.2f} | "
            f"{other.cpu_ms / plain.cpu_ms:.2f} | {1e3 * other.longest:.3g} | {written:.2g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
