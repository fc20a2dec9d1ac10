"""The length of the tests' job, and how to run it with two ranks."""

from concurrent.futures import ThreadPoolExecutor

STEPS = 16
HALF_WAY = 8


def as_rank(rank):
    """The arguments of `connect` for one rank of the synchronous job."""
    return {"mode": "sync", "job": "upgrade", "rank": rank, "world_size": 2}


def train_together(ranks, until):
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(lambda rank: rank.train(until), ranks))
