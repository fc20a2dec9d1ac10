"""Child processes that end when this one does, however it ends."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

# -P keeps a user's own `pserver.py` or `random.py` in the working directory out of the child.
PSERVER = (sys.executable, "-P", "-m", "pserver")
GRACE_SECONDS = 10.0

_PACKAGES = ("pserver", "pserver_trainer", "pserver_kernels", "pserver_proto")
_LONGEST_LINE = 1 << 16
_GUARD = "trap '' HUP INT QUIT TERM; echo; read -r _; kill -s KILL 0"

_lifeline: list[int] = []
_lifeline_lock = threading.Lock()


def lifeline() -> int:
    """Return the read end of a pipe that reaches end of file when this process ends."""
    with _lifeline_lock:
        if not _lifeline:
            _lifeline.extend(os.pipe())
        return _lifeline[0]


def _drop_lifeline() -> None:
    # A forked child that kept the write end would keep its parent's children alive.
    while _lifeline:
        os.close(_lifeline.pop())
    _lifeline_lock.release()


os.register_at_fork(
    before=_lifeline_lock.acquire, after_in_parent=_lifeline_lock.release, after_in_child=_drop_lifeline
)


def pserver_environment() -> dict[str, str]:
    """Return this environment, in which `PSERVER` finds the very packages that this process uses."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    specs = [importlib.util.find_spec(name) for name in _PACKAGES]
    roots = [str(Path(spec.origin).absolute().parents[1]) for spec in specs if spec and spec.origin]
    paths = [root for root in roots if root not in installed] + os.environ.get("PYTHONPATH", "").split(":")
    return {**os.environ, "PYTHONPATH": ":".join(filter(None, dict.fromkeys(paths)))}


def follow(pipe: IO[bytes] | None, on_line: Callable[[str], None]) -> threading.Thread:
    """Hand each line of `pipe`, without its ending, to `on_line` in a new thread, and then close it."""
    assert pipe is not None

    def drain() -> None:
        with pipe:
            while line := pipe.readline(_LONGEST_LINE):
                on_line(line.decode(errors="backslashreplace").rstrip("\r\n"))

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    return thread


def write_line(stream: IO[str], line: str) -> None:
    """Write a whole line. A closed stream is no error: the child's pipe must go on draining."""
    with contextlib.suppress(OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def wait_for_all(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    """Wait until the processes have ended, for `GRACE_SECONDS` at most."""
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


class ProcessGroup:
    """A command and its descendants, in a process group of their own.

    A guard leads the group and kills it when the lifeline ends. Until the guard is reaped, the
    group's id cannot pass to a stranger, so it is always safe to signal.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], *, stdout: int | None) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=lifeline(), stdout=subprocess.PIPE, process_group=0
        )
        try:
            assert self._guard.stdout is not None
            with self._guard.stdout as ready:
                ready.readline()
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                process_group=self._guard.pid,
            )
        except BaseException:
            self._kill_group()
            raise

    def send_signal(self, number: int) -> None:
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._guard.pid, number)
                os.killpg(self._guard.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Kill whatever is left of the group, and reap it."""
        self._kill_group()
        self.process.kill()  # It may have moved to a group of its own.
        self.process.wait()

    def _kill_group(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._guard.wait()
