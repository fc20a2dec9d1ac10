"""Runs the n-gram example, but in one step a rank kills itself while its push and a prefetch are under way."""

import os
import runpy
import signal
import sys

import torch

DEATHS = {"0": (1, 3), "1": (0, 7)}
"""The rank and the step, by the number of restarts so far. The first comes before any save but that of step 0."""
step = torch.optim.Adam.step


def step_or_die(optimizer):
    number = 1 + int(next(iter(optimizer.state.values()), {"step": 0})["step"])
    if (int(os.environ["RANK"]), number) == DEATHS.get(os.environ["TORCHELASTIC_RESTART_COUNT"]):
        print(f"killed in step {number}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    step(optimizer)


if __name__ == "__main__":
    torch.optim.Adam.step = step_or_die
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
