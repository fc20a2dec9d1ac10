"""The timing loop that pserver and every peer go through.

A script that imports this restarts itself in a network namespace that has only loopback (needs unshare, ip, setpriv).
"""

import argparse
import json
import os
import subprocess
import sys
import time
import numpy as np
import psutil

from workloads import WORKLOADS, adagrad, check_updates, make_batches

cli = argparse.ArgumentParser()
cli.add_argument("--workload", choices=WORKLOADS, default="small")
cli.add_argument("--seconds", type=float, default=5)
cli.add_argument("--mode", help="see the script's docstring")
cli.add_argument("--shard", type=int, help=argparse.SUPPRESS)
if "PEER_NETNS" not in os.environ:
    os.environ["PEER_NETNS"] = "1"
    os.execvp(
        "unshare",
        [
            "unshare",
            "-n" if os.geteuid() == 0 else "-rn",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            sys.executable,
            *sys.argv,
        ],
    )
args = cli.parse_args()
HEIGHT, DIM, N = WORKLOADS[args.workload]


def make_data():
    return make_batches(args.workload)


def rss(pid):
    return psutil.Process(pid).memory_info().rss >> 20


def measure(peer, step, server_pids, batches, grad, flush=lambda: None, rule=adagrad):
    """step(ids) pulls the rows, pushes grad and returns the rows. Check it, warm up one cycle, time it."""
    error = check_updates(step, batches[0], grad, flush, rule) if rule else None
    for ids in batches:
        step(ids)
    flush()
    procs = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def cpu():
        return sum(sum(p.cpu_times()[:2]) for p in procs if p.is_running())

    cpu0, marks = cpu(), [time.perf_counter()]
    while marks[-1] - marks[0] < args.seconds:
        step(batches[(len(marks) - 1) % 64])
        marks.append(time.perf_counter())
    flush()
    wall, used, ms = time.perf_counter() - marks[0], cpu() - cpu0, np.diff(marks) * 1e3
    return {
        "peer": peer,
        "workload": args.workload,
        "steps": len(ms),
        "median_ms": round(np.median(ms), 3),
        "mean_ms": round(wall * 1e3 / len(ms), 3),
        "p99_ms": round(np.percentile(ms, 99), 3),
        "ids_per_s": round(N * len(ms) / wall),
        "cpu_ms_per_step": round(used * 1e3 / len(ms), 3),
        "server_rss_mib": [rss(p) for p in server_pids],
        "trainer_rss_mib": rss(os.getpid()),
        "max_error": error,
    }


def with_servers(trainer):
    launch = [
        "setpriv",
        "--pdeathsig",
        "KILL",
        sys.executable,
        *sys.argv,
    ]  # servers die if the trainer crashes
    servers = [subprocess.Popen([*launch, "--shard", str(i)], stdout=sys.stderr) for i in range(2)]
    try:
        result = trainer([s.pid for s in servers])
    finally:
        for s in servers:
            s.kill(), s.wait()
    print(json.dumps(result), flush=True)
    os._exit(0)
