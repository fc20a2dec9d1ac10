"""The chaos run's processes. Gradients depend on the rows pulled, so a stale or mixed read changes the result."""

import contextlib
import importlib
import logging
import multiprocessing
import sys

import numpy as np

import pserver
from pserver.cli import main
from pserver_kernels.devices import get_backend
from tests.paths import PATHS, SHARED_MEMORY

get_backend("cpu").warm_up()
for module in (
    "pserver.shard.server",
    "pserver.shard.storage.data_dir",
    "pserver_kernels.cpu.halves",
    "pserver_trainer.client",
):
    importlib.import_module(module)

RANKS, HEIGHT, KEYS = 2, 500, np.arange(300) * 2**54


def open_tables(client):
    common = {"dim": 8, "init": pserver.Normal(std=1, seed=1)}
    return (
        client.table("dense", height=HEIGHT, optimizer=pserver.Adam(lr=0.01), placement="hash", **common),
        client.table(
            "sparse", height=None, optimizer=pserver.Adagrad(), admit_after=2, expire_after=40, **common
        ),
    )


def train(addresses, rank, last_step, path=SHARED_MEMORY, proof=None):
    """The file `proof` is made once a step has gone by `path`."""
    with pserver.connect(
        addresses, mode="sync", job="chaos", rank=rank, world_size=RANKS, timeout=600, **path.options
    ) as client:
        dense, sparse = open_tables(client)
        dense.assign([rank], np.zeros((1, 8)))
        while (step := client.step) < last_step():
            rng = np.random.default_rng([step, rank])
            ids = {dense: rng.integers(0, HEIGHT, 32), sparse: rng.choice(KEYS, 32)}
            rows = client.pull(ids)
            # Noise keeps the weights from settling, where an early slip could be forgotten.
            gradient = 0.01 * (rows[dense] + rows[sparse]) + rng.standard_normal((32, 8))
            client.push({table: (ids[table], gradient) for table in ids})
            if proof and path.is_used_by(client):
                proof.touch()
                proof = None


def run_trainer(addresses, rank, folder, life):
    """A rank takes the next path each time that it is started."""
    path = PATHS[(rank + life) % len(PATHS)]
    train(addresses, rank, lambda: int((folder / "last-step").read_text()), path, folder / path.name)


def run_shard(addresses, shard, folder):
    flags = {"shard": shard, "shards": len(addresses), "listen": addresses[shard], "log-limit": "16K"}
    flags |= {"data-dir": folder / f"shard-{shard}", "parent-fd": multiprocessing.parent_process().sentinel}
    flags |= {"direct-port": 0}
    with contextlib.redirect_stdout(None):
        logging.disable(logging.INFO)
        sys.exit(main(["serve", *(f"--{flag}={value}" for flag, value in flags.items())]))
