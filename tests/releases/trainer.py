"""A training job that runs on every release, so it may use only the API of release 1.

Run as a script, it is the other end of `RemoteTrainer`: it prints where it found pserver, then reads calls and
prints their results, all as JSON lines.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import pserver

IDS, DIM, BATCH = 200, 4, 32
# Between them, the tables have every optimizer, dtype and way to place or keep rows.
TABLES = {
    "sgd": {
        "height": IDS,
        "optimizer": pserver.SGD(0.1, momentum=0.9),
        "sections": [50, 150],
        "reduce": "sum",
    },
    "adagrad": {"height": IDS, "optimizer": pserver.Adagrad(0.1), "dtype": "complex64", "placement": "hash"},
    "rowwise": {"height": IDS, "optimizer": pserver.RowwiseAdagrad(0.1), "wire_dtype": "bfloat16"},
    "adam": {"height": None, "optimizer": pserver.Adam(0.1, decay=0.01), "dtype": "complex128"},
    "ftrl": {
        "height": None,
        "optimizer": pserver.FTRL(0.1),
        "dtype": "float64",
        "admit_after": 2,
        "expire_after": 5,
    },
}


class Trainer:
    """One client and its tables. Each gradient depends on the rows pulled, so any wrong bit spreads."""

    def __init__(self, addresses, **options):
        self.client = pserver.connect(addresses, step_timeout=120, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.__exit__(*exception)

    def step(self):
        return self.client.step

    def train(self, until):
        """Go on from the client's step."""
        client, init = self.client, pserver.Normal(seed=1)
        tables = [client.table(name, dim=DIM, init=init, **spec) for name, spec in TABLES.items()]
        if client.step == 0:
            tables[0].assign([0, IDS - 1], np.full((2, DIM), 3.0))
        for step in range(client.step, until):
            ids = np.random.default_rng([step, client.rank]).integers(IDS, size=BATCH)
            rows = client.pull(dict.fromkeys(tables, ids))
            client.push({table: (ids, rows[table] - 1) for table in tables})

    def bits(self):
        """For each table, a digest of its stored ids and their rows."""
        digests = {}
        for name in TABLES:
            ids, rows = map(np.concatenate, zip(*self.client.table(name).scan(), strict=True))
            order = np.argsort(ids)
            digests[name] = hashlib.sha256(ids[order].tobytes() + rows[order].tobytes()).hexdigest()
        return digests

    def save(self, folder, note):
        self.client.save(folder, extra=note.encode())

    def load(self, folder):
        return self.client.load(folder).decode()

    def is_denied_a_write(self):
        try:
            self.client.drop_table("sgd")
        except pserver.AccessDenied:
            return True
        return False

    def shares_memory(self):
        return "/memfd:pserver" in Path("/proc/self/maps").read_text()


def main():
    addresses, options = json.loads(sys.argv[1])
    with Trainer(addresses, **options) as trainer:
        print(json.dumps(pserver.__file__), flush=True)
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(trainer, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
