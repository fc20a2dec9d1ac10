"""A trainer that can be restarted at any moment: it factorises a generated matrix of ratings.

Its batch is a pure function of the step and the rank, and it resumes at `client.step`.
"""

import argparse
import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import pserver

HEIGHT, DIM, BATCH = 600, 8, 256
OPTIMIZER = pserver.Adagrad(lr=0.1)

Floats = NDArray[np.float32]


def open_tables(client: pserver.Client) -> list[pserver.Table]:
    return [
        client.table(name, height=HEIGHT, dim=DIM, optimizer=OPTIMIZER, init=pserver.Normal(std=0.1, seed=0))
        for name in ("users", "items")
    ]


def batch(step: int, rank: int) -> tuple[NDArray[np.int64], NDArray[np.int64], Floats]:
    users, items = np.random.default_rng([step, rank]).integers(HEIGHT, size=(2, BATCH))
    return users, items, ((users % 5 - 2) * (items % 3 - 1) / 2).astype(np.float32)


def loss_and_gradients(users: Floats, items: Floats, ratings: Floats) -> tuple[float, Floats, Floats]:
    error = ((users * items).sum(axis=1) - ratings)[:, None]
    return float(np.mean(error**2)), error * items, error * users


def train(client: pserver.Client, steps: int) -> Iterator[float]:
    """Go on from the job's last decided step, and yield each step's loss."""
    users, items = open_tables(client)
    for step in range(client.step, steps):
        user_ids, item_ids, ratings = batch(step, client.rank)
        rows = client.pull({users: user_ids, items: item_ids})
        loss, for_users, for_items = loss_and_gradients(rows[users], rows[items], ratings)
        client.push({users: (user_ids, for_users), items: (item_ids, for_items)})
        yield loss


def digest(client: pserver.Client) -> str:
    return hashlib.sha256(b"".join(table.to_dense().tobytes() for table in open_tables(client))).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    with pserver.connect(mode="sync") as client:
        for loss in train(client, steps):
            if client.step % 100 == 0:
                print(f"step {client.step}  loss {loss:.6f}")
        print(f"finished at step {client.step}  SHA-256 {digest(client)}")


if __name__ == "__main__":
    main()
