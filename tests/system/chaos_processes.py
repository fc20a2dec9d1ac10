"""The chaos run's processes. Gradients depend on the rows pulled, so a stale or mixed read changes the result."""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import sys

import numpy as np

import pserver
from pserver.cli import main
from pserver.shard.disk import store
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


def open_tables(client, tier):
    """The last two are on `tier`, where the cache holds fewer of their rows than one step has."""
    common = {"dim": 8, "init": pserver.Normal(std=1, seed=1)}
    fleeting = {
        "height": None,
        "optimizer": pserver.Adagrad(),
        "admit_after": 2,
        "expire_after": 40,
        **common,
    }
    large = {"height": 4 * HEIGHT, "optimizer": pserver.RowwiseAdam(lr=0.01), **common}
    return (
        client.table("dense", height=HEIGHT, optimizer=pserver.Adam(lr=0.01), placement="hash", **common),
        client.table("sparse", **fleeting),
        client.table("large", storage_dtype="bfloat16", tier=tier, **large),
        client.table("large sparse", storage_dtype="float16", tier=tier, **fleeting),
    )


def train(addresses, rank, last_step, tier, path=SHARED_MEMORY, proof=None):
    """The file `proof` is made once a step has gone by `path`."""
    with pserver.connect(
        addresses, mode="sync", job="chaos", rank=rank, world_size=RANKS, timeout=600, **path.options
    ) as client:
        tables = open_tables(client, tier)
        tables[0].assign([rank], np.zeros((1, 8)))
        while (step := client.step) < last_step():
            rng = np.random.default_rng([step, rank])
            ids = {table: rng.choice(table.height or KEYS, 32) for table in tables}
            rows = client.pull(ids)
            # Noise keeps the weights from settling, where an early slip could be forgotten.
            gradient = 0.01 * sum(rows[table] for table in tables) + rng.standard_normal((32, 8))
            client.push({table: (ids[table], gradient) for table in ids})
            if proof and path.is_used_by(client):
                proof.touch()
                proof = None


def run_trainer(addresses, rank, folder, life):
    """A rank takes the next path each time that it is started."""
    path = PATHS[(rank + life) % len(PATHS)]
    train(addresses, rank, lambda: int((folder / "last-step").read_text()), "disk", path, folder / path.name)


def run_shard(addresses, shard, folder, **more):
    flags = {"shard": shard, "shards": len(addresses), "listen": addresses[shard], "log-limit": "16K"}
    flags |= {"data-dir": folder / f"shard-{shard}", "parent-fd": multiprocessing.parent_process().sentinel}
    flags |= {"direct-port": 0, "disk-dir": folder / "rows", "cache-memory": "2K"} | more
    # One segment of the usual size would hold these tables, and it stays in memory until it is full.
    store.DiskTier = functools.partial(store.DiskTier, segment_bytes=4096)
    with contextlib.redirect_stdout(None):
        logging.disable(logging.INFO)
        sys.exit(main(["serve", *(f"--{flag}={value}" for flag, value in flags.items())]))
