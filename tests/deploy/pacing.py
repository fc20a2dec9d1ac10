"""Holds the example's trainers back through files, so that no fault can come after the last step."""

import os
import time
from pathlib import Path

PATIENCE = 240.0
_STAGE_STEPS = 60
_STEP_SECONDS = 0.04


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE:g} s for {what}"
        time.sleep(0.1)
    return result


class Pace:
    def __init__(self, folder):
        self.folder = Path(folder)

    def _write(self, name, number):
        (self.folder / f"{name}.new").write_text(str(number))
        os.replace(self.folder / f"{name}.new", self.folder / name)

    def _read(self, name):
        return int((self.folder / name).read_text())

    def reset(self):
        for name in ("limit", "step"):
            self._write(name, 0)

    @property
    def step(self):
        return self._read("step")

    def allow_a_stage(self):
        self._write("limit", self.step + _STAGE_STEPS)

    def run_a_stage(self):
        """Return once the job has made some more steps, and while it goes on making them for a while."""
        start = self.step
        self.allow_a_stage()
        wait_until(lambda: self.step >= start + 10, f"the job to get past step {start}")

    def release(self):
        self._write("limit", -1)

    def train(self, example, client, steps):
        """The trainer's side. Returns the example's last line."""
        for _ in example.train(client, steps):
            if client.rank == 0:
                self._write("step", client.step)
            while (limit := self._read("limit")) >= 0:
                time.sleep(_STEP_SECONDS)
                if client.step < limit:
                    break
        return f"finished at step {client.step}  SHA-256 {example.digest(client)}"
