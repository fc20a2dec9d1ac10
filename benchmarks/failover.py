"""The time from the loss of a primary to the next finished step, with a real etcd as the arbiter.

It needs root, `ip` and `etcd`, and a network of its own:  unshare --net python benchmarks/failover.py
The primary gets a second one, with one cable to the trainer and another to its standby and the arbiter.
"""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time

import numpy as np

import pserver
from pserver.launch.processes import PSERVER
from pserver_trainer.survey import reports

DIM, IDS = 64, 4096
ADDRESSES = ["10.0.1.2:7100|127.0.0.1:7101"]
KEYS = itertools.count()


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def pair():
    """Gives the primary's process id."""
    key = next(KEYS)

    def serve(etcd, host, port):
        addresses = [
            f"--arbiter=etcd://{etcd}:2379/{key}",
            f"--listen=0.0.0.0:{port}",
            f"--advertise={host}:{port}",
        ]
        return [*PSERVER, "serve", "--insecure", "--direct-port=0", *addresses]

    with running("unshare", "--net", *serve("10.0.2.1", "10.0.2.2", 7100)) as primary:
        while os.readlink(f"/proc/{primary.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.001)
        inside = f"nsenter --net --target {primary.pid}"
        for cable in (1, 2):
            sh(f"""ip link add near{cable} type veth peer name far{cable} netns {primary.pid}
                   ip address add 10.0.{cable}.1/24 dev near{cable}; ip link set near{cable} up
                   {inside} ip address add 10.0.{cable}.2/24 dev far{cable}; {inside} ip link set far{cable} up""")
        try:
            with running(*serve("127.0.0.1", "10.0.2.1", 7101), "--standby-of=10.0.2.2:7100"):
                while next(reports(ADDRESSES, 3))["shards"][0]["problem"]:
                    time.sleep(0.1)
                yield primary.pid
        finally:
            # A killed primary takes its cables with it, but not at once.
            sh("for cable in near1 near2; do ip link delete $cable 2> /dev/null || true; done")


def unplug(pid, cables):
    """Without its address the far end drops whatever arrives, and says nothing."""
    for cable in cables:
        sh(f"nsenter --net --target {pid} ip address flush dev far{cable}")


FAULTS = {
    "Killed": lambda pid: os.kill(pid, signal.SIGKILL),
    "Frozen": lambda pid: os.kill(pid, signal.SIGSTOP),
    "Cut off from everything": lambda pid: unplug(pid, [2, 1]),
    "Cut off from all but the trainer": lambda pid: unplug(pid, [2]),
}


def trial(fault, gigabytes):
    height = max(int(gigabytes * 1e9 / (4 * DIM)), IDS)
    ids, gradient = np.linspace(0, height - 1, IDS).astype(np.int64), np.ones((IDS, DIM), np.float32)
    with pair() as pid, pserver.connect(ADDRESSES, mode="sync", shared_memory=False) as client:
        table = client.table("t", height=height, dim=DIM, optimizer=pserver.SGD(lr=1), init=pserver.Zeros())

        def step():
            assert (table.pull(ids) == -client.step).all()
            table.push(ids, gradient)

        for _ in range(100):
            step()
        started = time.perf_counter()
        fault(pid)
        step()
        seconds = time.perf_counter() - started
        step()
        assert next(reports(["127.0.0.1:7101"], 3))["shards"][0]["copies"][0]["role"] == "primary"
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.001, 4])
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this under `unshare --net`")
    sh("ip link set lo up")
    urls = [f"--{flag}-client-urls=http://0.0.0.0:2379" for flag in ("listen", "advertise")]
    with tempfile.TemporaryDirectory() as folder, running("etcd", f"--data-dir={folder}", *urls):
        print("| The primary is | GB of rows | Median s | Longest s |\n|---|--:|--:|--:|")
        for name, fault in FAULTS.items():
            for gigabytes in args.gigabytes if name == "Killed" else args.gigabytes[:1]:
                seconds = [trial(fault, gigabytes) for _ in range(args.trials)]
                print(
                    f"| {name} | {gigabytes:g} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
