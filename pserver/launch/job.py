"""Run a job on this machine: start its shards and ranks, restart them, and always clean up."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pserver.launch import processes
from pserver.launch.local_cluster import LocalCluster, ended_shards
from pserver.shard.cpu_limit import usable_cores
from pserver_proto.errors import ShardUnavailable
from pserver_proto.formats import atomic_files

_POLL_SECONDS = 0.05


def launch(
    command: Sequence[str],
    *,
    shards: int,
    trainers: int,
    env: Mapping[str, str],
    max_restarts: int = 0,
    data_dir: Path | None = None,
    serve_args: Sequence[str] = (),
    device: str = "cpu",
    quiet: bool = False,
) -> int:
    """Run `command` as each rank and return the exit status of the first to fail for good, or 0.

    With `shards=0`, `env` names shards that are already running. `quiet` is for our own commands,
    whose ranks speak with one voice: see `Rank`. Call this from the main thread.
    """
    with contextlib.ExitStack() as stack:
        job = _Job(command, max_restarts, quiet)
        stack.enter_context(job.handling_signals())
        env = dict(env)
        if shards:
            if data_dir is None and max_restarts:
                # A shard that came back empty could not go on.
                data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pserver-")))
            job.cluster = stack.enter_context(
                LocalCluster(shards, data_dir=data_dir, device=device, serve_args=serve_args)
            )
            env["PSERVER_ADDRESSES"] = ",".join(job.cluster.addresses)
            env["PSERVER_JOB"] = env.get("PSERVER_JOB") or _job_name(data_dir)
        stack.callback(job.stop_ranks)
        return job.run([rank_environment(env, rank, trainers) for rank in range(trainers)])


@contextlib.contextmanager
def second_rank(words: Sequence[str], addresses: Sequence[str], job: str) -> Iterator[None]:
    """Run a `pserver` command as rank 1 of a job of two, while this process is rank 0."""
    env = {**processes.pserver_environment(), "PSERVER_ADDRESSES": ",".join(addresses), "PSERVER_JOB": job}
    rank = Rank([*processes.PSERVER, *words], rank_environment(env, 1, 2), quiet=True)
    try:
        yield
        processes.wait_for_all([rank.process])
    finally:
        rank.finish()
        rank.show_errors()


def rank_environment(env: Mapping[str, str], rank: int, world_size: int) -> dict[str, str]:
    """Return `env` with a rank's place in the job and, unless the user chose, its share of the cores."""
    defaults = {"PSERVER_MODE": "sync", "PYTHONUNBUFFERED": "1"}
    # A lone trainer may be a launcher such as torchrun, which shares out the cores only if nobody else has.
    if world_size > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // world_size))
    return {**defaults, **env, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}


def _job_name(data_dir: Path | None) -> str:
    """A new name, or the one that `data_dir` keeps, so that a second launch resumes the first."""
    name = f"launch-{uuid.uuid4().hex[:12]}"
    if data_dir is None:
        return name
    path = data_dir / "job"
    if not path.exists():
        atomic_files.write_atomically(path, [f"{name}\n".encode()])
    return path.read_text().strip()


class Rank(processes.ProcessGroup):
    """One run of a trainer, with its output prefixed.

    A quiet rank writes straight to our stdout, and its stderr is held for `show_errors`, so that a
    mistake that stops every rank is told once.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], *, quiet: bool) -> None:
        super().__init__(command, env, stdout=None if quiet else subprocess.PIPE)
        prefix = f"[rank {env['RANK']}] "
        self._errors: deque[str] = deque(maxlen=200)
        if quiet:
            self._readers = [processes.follow(self.process.stderr, self._errors.append)]
        else:
            self._readers = [
                processes.follow(self.process.stdout, lambda x: processes.write_line(sys.stdout, prefix + x)),
                processes.follow(self.process.stderr, lambda x: processes.write_line(sys.stderr, prefix + x)),
            ]

    def finish(self) -> int:
        """Kill what is left of the rank, pass on the rest of its output and return its exit status."""
        self.kill()
        while self._readers:
            # A daemon that left the group may hold the pipe open for ever.
            self._readers.pop().join(processes.GRACE_SECONDS)
        return self.process.returncode

    def show_errors(self) -> bool:
        for line in self._errors:
            processes.write_line(sys.stderr, line)
        return bool(self._errors)


class _Job:
    """The ranks and shards of one launch, watched until they end and restarted if they die."""

    def __init__(self, command: Sequence[str], max_restarts: int, quiet: bool) -> None:
        self.cluster: LocalCluster | None = None
        self._command = command
        self._max_restarts = max_restarts
        self._restarts = 0
        self._quiet = quiet
        self._ranks: dict[int, Rank] = {}
        self._signals: list[int] = []

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        def on_signal(number: int, frame: object) -> None:
            self._signals.append(number)
            if not self._ranks and len(self._signals) == 1:
                raise SystemExit(128 + number)
            for rank in self._ranks.values():
                rank.send_signal(number if len(self._signals) == 1 else signal.SIGKILL)

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self, environments: list[dict[str, str]]) -> int:
        if self.cluster:
            for i in range(len(self.cluster.pids)):
                self._announce_shard(self.cluster, i)
        for i, env in enumerate(environments):
            self._start_rank(i, env)
        running = set(self._ranks)
        while running and not self._signals:
            if self.cluster and not self._revive_shards(self.cluster):
                return 1
            for i in sorted(running):
                if self._ranks[i].process.poll() is None or self._signals:
                    continue
                status = self._ranks[i].finish()
                told = self._ranks[i].show_errors()
                if status == 0:
                    running.remove(i)
                elif self._may_restart(f"rank {i}", status, told=told and status > 0):
                    self._start_rank(i, environments[i])
                else:
                    return _shell_status(status)
            time.sleep(_POLL_SECONDS)
        processes.wait_for_all(rank.process for rank in self._ranks.values())
        statuses = [rank.finish() for rank in self._ranks.values()]
        return next((_shell_status(status) for status in statuses if status), 0)

    def stop_ranks(self) -> None:
        for rank in self._ranks.values():
            rank.send_signal(signal.SIGTERM)
        processes.wait_for_all(rank.process for rank in self._ranks.values())
        for rank in self._ranks.values():
            rank.finish()

    def _start_rank(self, i: int, env: dict[str, str]) -> None:
        if not self._signals:
            self._ranks[i] = Rank(self._command, env, quiet=self._quiet)
            if not self._quiet:
                _say(f"rank {i} is pid {self._ranks[i].process.pid}")

    def _revive_shards(self, cluster: LocalCluster) -> bool:
        for i, status in ended_shards(cluster).items():
            if not self._may_restart(f"shard {i}", status):
                return False
            try:
                cluster.restart(i)
            except ShardUnavailable as error:
                _say(str(error))  # The next round finds it dead, and counts that.
            else:
                self._announce_shard(cluster, i)
        return True

    def _may_restart(self, subject: str, status: int, *, told: bool = False) -> bool:
        event = f"{subject} {processes.describe_exit(status)}"
        if self._restarts < self._max_restarts:
            self._restarts += 1
            _say(f"{event}; restart {self._restarts} of {self._max_restarts}")
            return True
        if not told:
            _say(f"{event}; stopping the job (--max-restarts is {self._max_restarts})")
        return False

    def _announce_shard(self, cluster: LocalCluster, i: int) -> None:
        if not self._quiet:
            _say(f"shard {i} is pid {cluster.pids[i]} on {cluster.addresses[i]}")


def _say(message: str) -> None:
    processes.write_line(sys.stderr, f"[launch] {message}")


def _shell_status(status: int) -> int:
    return 128 - status if status < 0 else status
