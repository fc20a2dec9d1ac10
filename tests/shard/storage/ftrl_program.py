"""The program that wrote the fixtures format-1-ftrl and format-2, in calls that release 1 has too.

The tests work out what those must hold from it, so never change it.
"""

import numpy as np

import pserver

STEPS, ASSIGN_BEFORE = 8, (3, 6)
IDS, DIM = np.arange(3), 9
TABLES = {
    "plain": ({"height": 3}, {"lr": 0.1, "l1": 0, "l2": 0}),
    "sparse": (
        {"height": None, "dtype": "float64"},
        {"lr": 0.1, "l1": 0.5, "l2": 0.1, "initial_accumulator_value": 0.1, "decay": 0.1},
    ),
}
FIRST = (np.arange(len(IDS) * DIM).reshape(-1, DIM) - 13) / 16
ASSIGNED = np.full((1, DIM), 0.5)


def rate(step):
    return (step + 1) / 64


def gradient(step):
    return ((np.arange(len(IDS) * DIM).reshape(-1, DIM) * 7 + step * 5) % 11 - 5) / 8


def run(client, steps):
    tables = [
        client.table(name, dim=DIM, optimizer=pserver.FTRL(**hyper), **spec)
        for name, (spec, hyper) in TABLES.items()
    ]
    for step in steps:
        for table in tables:
            if step == 0:
                table.assign(IDS, FIRST)
            if step in ASSIGN_BEFORE:
                table.assign([1], ASSIGNED)
            table.push(IDS, gradient(step), lr=rate(step))


def bits(client):
    return {name: client.table(name).pull(IDS).tobytes().hex() for name in TABLES}
