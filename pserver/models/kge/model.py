"""Knowledge-graph embeddings with complex rows: ComplEx-N3 and RotatE.

Both learn to answer queries (entity, relation, ?), of which each triple gives two.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from pserver import Adagrad, Client, Normal, Table, Uniform
from pserver.autograd import Tensor, add_n, einsum, lookup
from pserver.models.arrays import Array
from pserver.models.kge.graph import Graph, Triples
from pserver.models.kge.ranking import Answers, evaluate, queries
from pserver.models.kge.tape_ops import as_real, cross_entropy, cubed_norm, distances, modulus, phasor
from pserver.models.tape_ops import scale, softplus
from pserver.models.training import Step, pull_tensors

_NEGATIVES = 64
_MARGIN = 6.0


@dataclass(frozen=True)
class KgeSettings:
    """The flags that decide a graph model's result."""

    model: str
    rank: int
    batch_size: int
    regularization: float
    lr: float
    seed: int
    storage_dtype: Literal["float16", "bfloat16"] | None = None


class Kge(ABC):
    """The tables and batches that the two models share. Gradients of the ranks are summed."""

    regularization = 0.0  # the default weight of the penalty
    table_names: tuple[str, str]

    def __init__(self, client: Client, graph: Graph, settings: KgeSettings, tag: str | None = None) -> None:
        self.client = client
        self.graph = graph
        self.settings = settings
        self._tag = tag
        self.entities, self.relations = self._tables()
        self._examples = queries(graph, graph.train)
        self.steps_per_epoch = math.ceil(len(self._examples) / settings.batch_size)

    def epoch(self, number: int) -> Iterator[Step]:
        """Batches are a pure function of the seed and the step."""
        first, size = number * self.steps_per_epoch, self.settings.batch_size
        if remaining := range(max(first, self.client.step), first + self.steps_per_epoch):
            order = np.random.default_rng([self.settings.seed, 0, number]).permutation(len(self._examples))
            for step in remaining:
                batch = order[(step - first) * size :][:size]
                share = self._examples[batch[self.client.rank :: self.client.world_size]]
                yield Step(self._loss(share, step), len(share), len(batch))

    def validate(self) -> dict[str, float]:
        return self.evaluate(self.graph.valid)

    def evaluate(self, triples: Triples) -> dict[str, float]:
        score = partial(self.scores, self.entities.to_dense(), self.relations.to_dense())
        return evaluate(self.graph, triples, score)

    @staticmethod
    @abstractmethod
    def scores(entities: Array, relations: Array, asked: Triples) -> Array:
        """Score every entity as the answer to each query; higher is better."""

    @abstractmethod
    def _tables(self) -> tuple[Table, Table]:
        """Create or attach the tables of entities and relations."""

    @abstractmethod
    def _loss(self, batch: Triples, step: int) -> Tensor:
        """The sum of the batch's losses."""

    def _table(self, name: str, height: int, dtype: str, init: Normal | Uniform, lr: float) -> Table:
        return self.client.table(
            name,
            height=height,
            dim=self.settings.rank,
            dtype=dtype,
            optimizer=Adagrad(lr=lr),
            init=init,
            reduce="sum",
            tag=self._tag,
            storage_dtype=self.settings.storage_dtype,
        )

    def _penalty(self, *factors: Tensor) -> list[Tensor]:
        """N3: the weighted sum of cubed moduli."""
        if not self.settings.regularization:
            return []
        return [scale(add_n(map(cubed_norm, factors)), self.settings.regularization)]


class ComplEx(Kge):
    """The model that scores Re(Σ h·r·conj(t)), with a softmax over all entities.

    See Lacroix, Usunier and Obozinski, 2018.
    """

    regularization = 0.005
    table_names = ("entities", "relations")

    def _tables(self) -> tuple[Table, Table]:
        entities, relations = self.table_names
        lr = self.settings.lr
        init = Normal(std=1e-3, seed=self.settings.seed)
        return (
            self._table(entities, len(self.graph.entities), "complex64", init, lr),
            self._table(relations, 2 * len(self.graph.relations), "complex64", init, lr),
        )

    @staticmethod
    def scores(entities: Array, relations: Array, asked: Triples) -> Array:
        products = entities[asked[:, 0]] * relations[asked[:, 1]]
        scores: Array = products.view(np.float32) @ entities.view(np.float32).T
        return scores

    def _loss(self, batch: Triples, step: int) -> Tensor:
        wanted = {self.entities: np.arange(len(self.graph.entities)), self.relations: batch[:, 1]}
        entities, relations = pull_tensors(self.client, wanted)
        heads, tails = lookup(entities, batch[:, 0]), lookup(entities, batch[:, 2])
        # As real rows, the scores need half the arithmetic of complex ones.
        fit = cross_entropy(as_real(einsum("bk,bk->bk", heads, relations)), as_real(entities), batch[:, 2])
        return add_n([fit, *self._penalty(heads, relations, tails)])


class RotatE(Kge):
    """The model that scores -Σ |h·exp(iθ) - t|, against self-adversarial negatives (Sun and others, 2019).

    A step's queries share one sample of negatives, so its traffic does not grow with the graph.
    A reciprocal relation turns by the opposite angle.
    """

    table_names = ("entities", "phases")

    def _tables(self) -> tuple[Table, Table]:
        entities, phases = self.table_names
        seed, lr = self.settings.seed, 3 * self.settings.lr
        reach = (_MARGIN + 2) / self.settings.rank
        # Each table's rate is in proportion to the range of its first values.
        return (
            self._table(
                entities, len(self.graph.entities), "complex64", Uniform(-reach, reach, seed), lr * reach
            ),
            self._table(
                phases, len(self.graph.relations), "float32", Uniform(-math.pi, math.pi, seed), lr * math.pi
            ),
        )

    @staticmethod
    def scores(entities: Array, relations: Array, asked: Triples) -> Array:
        phases = Tensor(relations[asked[:, 1] % len(relations)])
        rotated = _rotated(Tensor(entities[asked[:, 0]]), phases, asked[:, 1] < len(relations))
        return -distances(rotated, Tensor(entities)).value

    def _loss(self, batch: Triples, step: int) -> Tensor:
        rng = np.random.default_rng([self.settings.seed, 1, step])
        sampled = rng.integers(len(self.graph.entities), size=_NEGATIVES)
        groups = [batch[:, 0], batch[:, 2], sampled]
        ids = np.unique(np.concatenate(groups))
        wanted = {self.entities: ids, self.relations: batch[:, 1] % len(self.graph.relations)}
        entities, phases = pull_tensors(self.client, wanted)
        heads, tails, negatives = (lookup(entities, np.searchsorted(ids, group)) for group in groups)

        rotated = _rotated(heads, phases, batch[:, 1] < len(self.graph.relations))
        near = einsum("bk->b", modulus(add_n([rotated, scale(tails, -1)])))
        far = distances(rotated, negatives)
        weights = np.exp(far.value.min(axis=1, keepdims=True) - far.value)
        weights *= ~self._known.contains(batch, sampled)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
        attract = softplus(add_n([near, np.full_like(near.value, -_MARGIN)]))
        repel = softplus(add_n([scale(far, -1), np.full_like(far.value, _MARGIN)]))
        return add_n(
            [einsum("b->", attract), einsum("bn,bn->", repel, weights), *self._penalty(heads, tails)]
        )

    @cached_property
    def _known(self) -> Answers:
        return Answers(self.graph, self.graph.train)


def _rotated(heads: Tensor, phases: Tensor, forwards: Array) -> Tensor:
    turn = np.where(forwards, 1, -1).astype(np.float32)
    return einsum("bk,bk->bk", heads, phasor(einsum("bk,b->bk", phases, turn)))


MODELS: dict[str, type[Kge]] = {"complex": ComplEx, "rotate": RotatE}
