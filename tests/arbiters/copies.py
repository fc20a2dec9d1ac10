"""The two copies of one shard, each a real `pserver serve`, and the faults that can be done to them."""

import contextlib
import os
import shutil
import signal
import subprocess

import psutil

from pserver import ShardUnavailable
from pserver.launch.processes import PSERVER
from pserver_proto import shard_pb2 as pb
from pserver_trainer.standings import standing_of
from pserver_trainer.transport.credentials import Credentials
from tests.support import free_address, wait_until

_FAILOVER_AFTER = "--failover-after=2"


class Copy:
    """It keeps its address, folder and flags through every restart, as under Compose or Kubernetes."""

    def __init__(self, folder, arbiter, variables, *flags):
        self.address, self.folder = free_address(), folder
        self.arbiter, self._variables, self._flags = arbiter, variables, flags
        self._log = folder.with_suffix(".log")
        self._process = None

    def start(self):
        own = [f"--listen={self.address}", f"--data-dir={self.folder}"]
        own += [f"--arbiter={self.arbiter}"] if self.arbiter else []
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                [*PSERVER, "serve", *own, *self._flags],
                env=os.environ | self._variables,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def destroy(self):
        """Kills it, and deletes its data."""
        self.kill()
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def standing(self):
        """What it says of itself. One that is still starting counts as joining."""
        assert self.is_running, self.log
        try:
            return standing_of(self.address, Credentials.resolve(), 5)
        except ShardUnavailable:
            return pb.Standing(role=pb.Standing.JOINING)

    def wait_for_problem(self, words):
        return wait_until(lambda: words in (problem := self.standing.problem) and problem)


class Shard:
    """Copy `a` has no --standby-of, and copy `b` has it. Both end with the `with` block."""

    def __init__(self, folder, arbiter, variables):
        folder.mkdir(exist_ok=True)
        self.a = Copy(folder / "a", arbiter, variables, _FAILOVER_AFTER)
        self.b = Copy(folder / "b", arbiter, variables, _FAILOVER_AFTER, f"--standby-of={self.a.address}")
        self.address = f"{self.a.address}|{self.b.address}"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for copy in (self.a, self.b):
            copy.kill()
            print(f"--- {copy.folder.name} at {copy.address}\n{copy.log[-4000:]}")

    def start(self):
        self.a.start()
        self.b.start()

    def in_step(self):
        """Waits until the copies are in step, and gives the primary and the standby."""

        def roles():
            a, b = self.a.standing, self.b.standing
            if a.in_step and b.in_step and a.pairing.epoch == b.pairing.epoch:
                return (self.a, self.b) if a.serves else (self.b, self.a)
            return None

        return wait_until(roles, 120)
