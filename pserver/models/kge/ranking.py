"""Filtered ranking of a graph's held-out triples."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pserver.models.arrays import Array
from pserver.models.kge.graph import Graph, Triples

_SCORES_AT_ONCE = 1 << 22


def queries(graph: Graph, triples: Triples) -> Triples:
    """Return (entity, relation, answer) for both directions of each triple.

    A head is asked for through the relation's reciprocal: its id plus the number of relations.
    """
    return np.concatenate([triples, triples[:, ::-1] + [0, len(graph.relations), 0]])


class Answers:
    """The true answers to each query, as one sorted array of (entity, relation, answer) keys."""

    def __init__(self, graph: Graph, triples: Triples) -> None:
        self._entities = len(graph.entities)
        self._relations = 2 * len(graph.relations)
        if self._entities**2 * self._relations >= 2**63:
            raise ValueError(f"the graph has {self._entities} entities: too many to rank with 64-bit keys")
        known = queries(graph, triples)
        self._keys = np.unique(self._first_keys(known) + known[:, 2])

    def contains(self, asked: Triples, candidates: Array) -> Array:
        """Return whether each candidate (a column) answers each query (a row)."""
        keys = self._first_keys(asked)[:, None] + candidates
        found: Array = self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys
        return found

    def pairs(self, asked: Triples) -> tuple[Array, Array]:
        """Return (position in `asked`, answer) for every true answer."""
        first = self._first_keys(asked)
        starts, ends = np.searchsorted(self._keys, [first, first + self._entities])
        counts = ends - starts
        rows = np.repeat(np.arange(len(asked)), counts)
        offsets = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        return rows, self._keys[starts[rows] + offsets] - first[rows]

    def _first_keys(self, asked: Triples) -> Array:
        return (asked[:, 0] * self._relations + asked[:, 1]) * self._entities


def evaluate(graph: Graph, triples: Triples, score: Callable[[Triples], Array]) -> dict[str, float]:
    """Rank each answer among the entities that are no true answer in any split. Ties count against it."""
    answers = Answers(graph, np.concatenate([graph.train, graph.valid, graph.test]))
    asked = queries(graph, triples)
    size = max(1, _SCORES_AT_ONCE // len(graph.entities))
    found = []
    for start in range(0, len(asked), size):
        chunk = asked[start : start + size]
        scores = score(chunk)
        beaten = scores < scores[np.arange(len(chunk)), chunk[:, 2], None]
        beaten[answers.pairs(chunk)] = True
        found.append(1 + len(graph.entities) - np.count_nonzero(beaten, axis=1))
    ranks = np.concatenate(found)
    return {
        "mrr": float(np.mean(1 / ranks)),
        **{f"hits_at_{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)},
    }
