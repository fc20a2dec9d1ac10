"""Shard processes on this machine."""

from __future__ import annotations

import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pserver import processes
from pserver_proto.errors import ShardUnavailable

# A first start compiles the kernels, and a later one may replay a long log.
_START_SECONDS = 600.0
_ROUTINE = re.compile(r"\S+ \S+ INFO ")
"""Log lines that are for a shard's operator, and would be noise in its parent's output."""
_READY = re.compile(r"shard \d+ of \d+ listening on (\S+)")


class LocalCluster:
    """Real shard processes on free loopback ports. They end with `close`, or when this process does.

    With `data_dir`, shard I keeps its state in `data_dir/shard-I`. `serve_args` are further flags
    of `pserver serve`. The constructor returns once every shard is serving.
    """

    def __init__(
        self,
        shards: int,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        serve_args: Sequence[str] = (),
    ) -> None:
        if shards < 1:
            raise ValueError(f"LocalCluster: shards is {shards}, expected 1 or more")
        if isinstance(serve_args, str):
            raise TypeError(f"LocalCluster: serve_args is the str {serve_args!r}, expected a list of flags")
        self._commands = []
        for i in range(shards):
            storage = [] if data_dir is None else [f"--data-dir={Path(data_dir).absolute() / f'shard-{i}'}"]
            flags = [f"--shard={i}", f"--shards={shards}", f"--device={device}", *storage, *serve_args]
            self._commands.append([*processes.PSERVER, "serve", *flags])
        self._owner = os.getpid()
        self._closed = False
        self._shards: list[_ShardProcess] = []
        try:
            for i, command in enumerate(self._commands):
                self._shards.append(_ShardProcess(i, command, "127.0.0.1:0"))
            self._addresses = [shard.wait_until_serving() for shard in self._shards]
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[str]:
        """`HOST:PORT` of each shard, in order: the first argument of `connect`."""
        return list(self._addresses)

    @property
    def pids(self) -> list[int]:
        """The process id of each shard; a restart changes it."""
        return [shard.process.pid for shard in self._shards]

    def restart(self, i: int) -> None:
        """Stop shard `i` if it is alive, start it on the same port, and wait until it is serving."""
        if self._closed or os.getpid() != self._owner:
            raise ValueError("LocalCluster: only the process that made it can restart a shard, before close")
        if not 0 <= i < len(self._shards):
            raise ValueError(f"LocalCluster: shard {i} is outside [0, {len(self._shards)})")
        _stop([self._shards[i]])
        self._shards[i] = _ShardProcess(i, self._commands[i], self._addresses[i])
        self._shards[i].wait_until_serving()

    def close(self) -> None:
        """Stop the shards and wait for them. In a forked child this does nothing."""
        if os.getpid() == self._owner:
            self._closed = True
            _stop(self._shards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ended_shards(cluster: LocalCluster) -> dict[int, int]:
    """Return the exit status of each shard that has ended."""
    statuses = [shard.process.poll() for shard in cluster._shards]
    return {i: status for i, status in enumerate(statuses) if status is not None}


class _ShardProcess:
    """One run of `pserver serve`. Its log is held until it serves, so that a failed start is told once."""

    def __init__(self, index: int, command: list[str], address: str) -> None:
        self._index = index
        self._address: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._held: list[str] | None = []
        self._lock = threading.Lock()
        self.serving = False
        lifeline = processes.lifeline()
        self.process = subprocess.Popen(
            [*command, f"--listen={address}", f"--parent-fd={lifeline}"],
            # A shard makes no BLAS call, so a thread pool for them would only cost memory.
            env={**processes.pserver_environment(), "OPENBLAS_NUM_THREADS": "1"},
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
        for _ in range(int(_START_SECONDS * 10)):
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
        raise ShardUnavailable(f"shard {self._index} is not serving after {_START_SECONDS:.0f} s")

    def reap(self) -> None:
        self.process.kill()
        self.process.wait()
        self._stdout.join(processes.GRACE_SECONDS)
        self._stderr.join(processes.GRACE_SECONDS)

    def _cause(self) -> str:
        processes.wait_for_all([self.process])
        self.reap()
        if self._held and self.process.returncode > 0:
            return self._held[-1].removeprefix("pserver: ").removeprefix("error: ")
        return f"it {processes.describe_exit(self.process.returncode)}"

    def _on_output(self, line: str) -> None:
        if ready := _READY.fullmatch(line):
            self._address.put(ready[1])

    def _on_log(self, line: str) -> None:
        if _ROUTINE.match(line):
            return
        with self._lock:
            if self._held is None:
                processes.write_line(sys.stderr, f"[shard {self._index}] {line}")
            else:
                self._held.append(line)

    def _release_log(self) -> None:
        with self._lock:
            held, self._held = self._held, None
        for line in held or ():
            self._on_log(line)


def _stop(shards: Sequence[_ShardProcess]) -> None:
    for shard in shards:
        shard.process.send_signal(signal.SIGTERM if shard.serving else signal.SIGKILL)
        shard.process.send_signal(signal.SIGCONT)
    processes.wait_for_all(shard.process for shard in shards)
    for shard in shards:
        shard.reap()
