"""Runs in a trainer's container in place of the example's `main`."""

import os

import example
from pacing import Pace

import pserver

with pserver.connect(mode="sync", timeout=float(os.environ["TIMEOUT"])) as client:
    print(f"joined at step {client.step}")
    print(Pace("/pace").train(example, client, int(os.environ["STEPS"])))
