"""A small generated knowledge graph, whose held-out facts follow from the rest."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np

_SIDE = 12
_MOVES = {
    "north_of": (0, 1),
    "south_of": (0, -1),
    "east_of": (1, 0),
    "west_of": (-1, 0),
    "north_east_of": (1, 1),
    "north_west_of": (-1, 1),
    "south_east_of": (1, -1),
    "south_west_of": (-1, -1),
}


def write_toy_graph(folder: Path) -> None:
    """Write the compass relations between neighbouring towns of a grid that wraps at its edges."""
    facts = [
        f"town_{(x + dx) % _SIDE}_{(y + dy) % _SIDE}\t{relation}\ttown_{x}_{y}\n"
        for x, y in itertools.product(range(_SIDE), repeat=2)
        for relation, (dx, dy) in _MOVES.items()
    ]
    order = np.random.default_rng(0).permutation(len(facts))
    held_out = len(facts) // 10
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in zip(["test", "valid", "train"], np.split(order, [held_out, 2 * held_out]), strict=True):
        (folder / f"{name}.txt").write_text("".join(facts[i] for i in part))
