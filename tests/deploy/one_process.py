"""What deploy/example.py must end with, worked out in this process with NumPy."""

import functools
import hashlib
from dataclasses import asdict

import numpy as np

import pserver
from deploy import example
from tests.reference import update_row

RANKS = 2


@functools.cache
def _first_values():
    with pserver.LocalCluster(1) as cluster, pserver.connect(cluster.addresses, mode="async") as client:
        return [table.to_dense() for table in example.open_tables(client)]


@functools.cache
def last_line(steps):
    """The line that each of the example's two trainers prints at the end."""
    tables = [values.copy() for values in _first_values()]
    states = [{}, {}]
    for step in range(steps):
        merged = np.zeros((2, RANKS, *tables[0].shape), np.float32)
        for rank in range(RANKS):
            users, items, ratings = example.batch(step, rank)
            _, for_users, for_items = example.loss_and_gradients(tables[0][users], tables[1][items], ratings)
            np.add.at(merged[0, rank], users, for_users)
            np.add.at(merged[1, rank], items, for_items)
        # Under Adagrad a zero gradient changes nothing, so whole tables can be updated.
        tables = [
            update_row("Adagrad", asdict(example.OPTIMIZER), table, state, (first + second) / RANKS, step + 1)
            for table, state, (first, second) in zip(tables, states, merged, strict=True)
        ]
    digest = hashlib.sha256(b"".join(table.tobytes() for table in tables)).hexdigest()
    return f"finished at step {steps}  SHA-256 {digest}"
