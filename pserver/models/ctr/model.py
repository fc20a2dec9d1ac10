"""Click models on unbounded tables: logistic regression, and a factorization machine (Rendle, 2010)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pserver import Adagrad, Client, Normal, Zeros
from pserver.autograd import Tensor, add_n, einsum
from pserver.models.ctr.familiarity import Familiarity
from pserver.models.ctr.features import BIAS, ClickData, Ids
from pserver.models.ctr.metrics import ClickMetrics
from pserver.models.tape_ops import scale, softplus
from pserver.models.training import Step, pull_tensors

_TEST_BATCH = 4096
# Each factor takes part in a product with every other field, so it must move more slowly than a weight.
_FACTOR_RATE = 0.2

TABLE_NAMES = {"lr": ("weights",), "fm": ("weights", "factors")}


@dataclass(frozen=True)
class CtrSettings:
    """The flags that decide a click model's result."""

    model: str
    rank: int
    batch_size: int
    lr: float
    seed: int
    storage_dtype: Literal["float16", "bfloat16"] | None = None


class Ctr:
    """The tables and batches of both models. Gradients of the ranks are summed."""

    def __init__(self, client: Client, data: ClickData, settings: CtrSettings, tag: str) -> None:
        self.client = client
        self.data = data
        self.settings = settings
        self.steps_per_epoch = 0
        specs: list[tuple[int, float, Zeros | Normal]] = [
            (1, settings.lr, Zeros()),
            (settings.rank, settings.lr * _FACTOR_RATE, Normal(1e-3, settings.seed)),
        ]
        self.tables = [
            client.table(
                name,
                height=None,
                dim=dim,
                optimizer=Adagrad(lr=lr),
                init=init,
                reduce="sum",
                tag=tag,
                storage_dtype=settings.storage_dtype,
            )
            for name, (dim, lr, init) in zip(TABLE_NAMES[settings.model], specs, strict=False)
        ]

    def epoch(self, number: int) -> Iterator[Step]:
        """Call this for each epoch in turn: the first counts the file's batches."""
        done = self.client.step - number * self.steps_per_epoch
        if number and done >= self.steps_per_epoch:
            return
        count = 0
        for batch in self.data.batches(
            self.settings.batch_size, self.client.rank, self.client.world_size, done
        ):
            count += 1
            if batch is not None:
                signs = np.where(batch.labels, -1, 1).astype(np.float32)
                losses = softplus(einsum("b,b->b", self._logits(batch.ids), signs))
                yield Step(einsum("b->", losses), len(signs), batch.whole)
        if number and count != self.steps_per_epoch:
            raise ValueError(f"{self.data.file.path} has changed its length since the first epoch")
        self.steps_per_epoch = count

    def validate(self) -> None:
        """Each loss is measured before its example is learnt, so a first pass is its own validation."""

    def evaluate(self, data: ClickData) -> tuple[ClickMetrics, Familiarity]:
        metrics, familiarity = ClickMetrics(), Familiarity(data.roles.features)
        for batch in filter(None, data.batches(_TEST_BATCH)):
            metrics.add(self._logits(batch.ids).value, batch.labels)
            familiarity.add_ids(batch.origins, batch.ids, self.tables[0].contains)
        return metrics, familiarity

    def _logits(self, ids: Ids) -> Tensor:
        rows = pull_tensors(self.client, dict.fromkeys(self.tables, ids))
        return logits(ids, len(self.data.roles.features), rows)


def logits(ids: Ids, features: int, rows: list[Tensor]) -> Tensor:
    """Σ wᵢ, and with factors also Σᵢ<ⱼ vᵢ·vⱼ, over the rows of each example's ids but its padding."""
    if ids.shape[1] > features + 1:
        counted = ((ids != BIAS) | (np.arange(ids.shape[1]) == features)).astype(np.float32)
        rows = [einsum("bfk,bf->bfk", each, counted) for each in rows]
    weights, *factors = rows
    terms = [einsum("bfk->b", weights)]
    for v in factors:
        total = einsum("bfk->bk", v)
        terms += [scale(einsum("bk,bk->b", total, total), 0.5), scale(einsum("bfk,bfk->b", v, v), -0.5)]
    return add_n(terms)
