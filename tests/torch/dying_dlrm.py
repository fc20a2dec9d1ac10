"""Runs the DLRM example, but rank 1 kills itself between its dense and its remote update, at set steps."""

import os
import runpy
import signal
import sys

import pserver

DEATHS = {"0": 13, "1": 17}
"""The step to die in, by the number of restarts so far."""
push = pserver.Client.push


def push_or_die(client, *args, **kwargs):
    if client.rank == 1 and client.step == DEATHS.get(os.environ["TORCHELASTIC_RESTART_COUNT"]):
        print(f"killed in step {client.step}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    push(client, *args, **kwargs)


if __name__ == "__main__":
    pserver.Client.push = push_or_die
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
