"""One `pserver serve` as a child process, for LocalCluster and for Ray's actors."""

import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pserver.launch import processes
from pserver_kernels.arrays import as_integer
from pserver_proto.errors import ShardUnavailable
from pserver_proto.limits import MAX_SHARDS

# A first start compiles the kernels, and a later one may replay a long log.
START_SECONDS = 600.0
_ROUTINE = re.compile(r"\S+ \S+ INFO ")
"""Log lines that are for a shard's operator, and would be noise in its parent's output."""
_READY = re.compile(r"shard \d+ of \d+ listening on (\S+)")
_PLACES = (
    "PSERVER_ADVERTISE",
    "PSERVER_DATA_DIR",
    "PSERVER_DIRECT_PORT",
    "PSERVER_LISTEN",
    "PSERVER_METRICS",
    "PSERVER_STANDBY_OF",
)
"""A folder or a port in the environment is meant for one shard that somebody else starts."""


class ShardOptions(NamedTuple):
    """What one shard of a cluster is started with."""

    shard: int
    flags: list[str]
    folder: Path | None


def shard_options(
    subject: str, shards: int, data_dir: str | os.PathLike[str] | None, device: str, serve_args: Sequence[str]
) -> list[ShardOptions]:
    """Check a cluster's arguments, and give each shard's."""
    shards = as_integer(shards, f"{subject}: shards", 1, MAX_SHARDS)
    if isinstance(serve_args, str):
        raise TypeError(f"{subject}: serve_args is the str {serve_args!r}, expected a list of flags")
    common = [f"--shards={shards}", f"--device={device}", *serve_args]
    options = []
    for i in range(shards):
        folder = None if data_dir is None else Path(data_dir).absolute() / f"shard-{i}"
        storage = [f"--data-dir={folder}"] if folder else []
        options.append(ShardOptions(i, [f"--shard={i}", *storage, *common], folder))
    return options


def _environment(options: ShardOptions) -> dict[str, str]:
    env = {name: value for name, value in processes.pserver_environment().items() if name not in _PLACES}
    if not any(flag.startswith("--data-dir") for flag in options.flags):
        env.pop("PSERVER_FSYNC", None)  # It goes with the folder, and a shard refuses it without one.
    # A shard keeps BLAS to one thread, so a pool of them would only cost memory.
    return env | {"OPENBLAS_NUM_THREADS": "1"}


class ShardProcess:
    """A running `pserver serve`. Its log is kept back until it serves, so that a failed start is told once."""

    def __init__(self, options: ShardOptions, address: str) -> None:
        self._index = options.shard
        self._address: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._early_log: list[str] | None = []
        self._lock = threading.Lock()
        self.serving = False
        lifeline = processes.lifeline()
        self.process = subprocess.Popen(
            [*processes.PSERVER, "serve", *options.flags, f"--listen={address}", f"--parent-fd={lifeline}"],
            env=_environment(options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline],
            # Ctrl-C is for the parent, which may still want its shards.
            start_new_session=True,
        )
        self._stdout = processes.follow(self.process.stdout, self._on_output)
        self._stderr = processes.follow(self.process.stderr, self._on_log)

    def wait_until_serving(self) -> str:
        for _ in range(int(START_SECONDS * 10)):
            ended = not self._stdout.is_alive()
            try:
                address = self._address.get(timeout=0.1)
            except queue.Empty:
                if ended:
                    raise ShardUnavailable(f"shard {self._index} did not start: {self._cause()}") from None
            else:
                self._release_log()
                self.serving = True
                return address
        self.process.kill()
        raise ShardUnavailable(f"shard {self._index} is not serving after {START_SECONDS:.0f} s")

    def reap(self) -> None:
        self.process.kill()
        self.process.wait()
        self._stdout.join(processes.GRACE_SECONDS)
        self._stderr.join(processes.GRACE_SECONDS)

    def _cause(self) -> str:
        processes.wait_for_all([self.process])
        self.reap()
        if self._early_log and self.process.returncode > 0:
            return self._early_log[-1].removeprefix("pserver: ").removeprefix("error: ")
        return f"it {processes.describe_exit(self.process.returncode)}"

    def _on_output(self, line: str) -> None:
        if ready := _READY.fullmatch(line):
            self._address.put(ready[1])

    def _on_log(self, line: str) -> None:
        if _ROUTINE.match(line):
            return
        with self._lock:
            if self._early_log is None:
                processes.write_line(sys.stderr, f"[shard {self._index}] {line}")
            else:
                self._early_log.append(line)

    def _release_log(self) -> None:
        with self._lock:
            early_log, self._early_log = self._early_log, None
        for line in early_log or ():
            self._on_log(line)


def stop_shards(shards: Sequence[ShardProcess]) -> None:
    for shard in shards:
        shard.process.send_signal(signal.SIGTERM if shard.serving else signal.SIGKILL)
        shard.process.send_signal(signal.SIGCONT)
    processes.wait_for_all(shard.process for shard in shards)
    for shard in shards:
        shard.reap()
