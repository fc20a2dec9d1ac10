"""Matrix factorisation with no framework: pull rows, work out their gradient, push it.

python examples/numpy_loop.py
pserver launch --shards 2 --trainers 2 -- python examples/numpy_loop.py
"""

import contextlib
import os

import numpy as np

import pserver

USERS, ITEMS, DIM, BATCH, STEPS = 300, 200, 4, 512, 200
TASTES, TRAITS = (np.random.default_rng(count).normal(size=(count, DIM)) for count in (USERS, ITEMS))


def ratings(*seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    who, what = rng.integers(USERS, size=BATCH), rng.integers(ITEMS, size=BATCH)
    return who, what, (TASTES[who] * TRAITS[what]).sum(axis=1)


def loss_and_gradients(
    u: np.ndarray, v: np.ndarray, truth: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """A pure function of the pulled rows, so `jax.value_and_grad` could stand in for the second line."""
    error = (u * v).sum(axis=1, keepdims=True) - truth[:, None]
    return float(np.mean(error**2)), 2 * error * v / len(truth), 2 * error * u / len(truth)


def train(client: pserver.Client) -> None:
    spec = {"dim": DIM, "optimizer": pserver.Adagrad(lr=0.5), "init": pserver.Normal(std=0.1, seed=0)}
    users, items = client.table("users", height=USERS, **spec), client.table("items", height=ITEMS, **spec)
    for step in range(client.step, STEPS):
        who, what, truth = ratings(step, client.rank)
        rows = client.pull({users: who, items: what})
        loss, du, dv = loss_and_gradients(rows[users], rows[items], truth)
        client.push({users: (who, du), items: (what, dv)})
        if client.rank == 0 and (step % 50 == 0 or step == STEPS - 1):
            print(f"step {step}: mean squared error {loss:.4f}")


def main() -> None:
    with contextlib.ExitStack() as stack:
        addresses = (
            os.environ.get("PSERVER_ADDRESSES") or stack.enter_context(pserver.LocalCluster(2)).addresses
        )
        train(stack.enter_context(pserver.connect(addresses)))


if __name__ == "__main__":
    main()
