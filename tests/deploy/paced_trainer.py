"""Runs in a trainer's container in place of the example's `main`."""

import os

import example
from pacing import Pace

import pserver

# Rank 1 stays on gRPC, so that every fault meets both paths between hosts.
direct = os.environ["RANK"] == "0"
with pserver.connect(mode="sync", timeout=float(os.environ["TIMEOUT"]), direct=direct) as client:
    print(f"joined at step {client.step}")
    print("paths:", *client.stats()["transports"])
    print(Pace("/pace").train(example, client, int(os.environ["STEPS"])))
