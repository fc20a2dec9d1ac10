"""Click models on unbounded tables: logistic regression, and a factorization machine (Rendle, 2010)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pserver_proto.initializers import Normal, Zeros
from pserver_proto.optimizers import Adagrad
from pserver_trainer.autograd.einsum import einsum
from pserver_trainer.autograd.model_ops import scale, softplus
from pserver_trainer.autograd.ops import add_n
from pserver_trainer.autograd.tensor import Array, Tensor
from pserver_trainer.models.click_features import ClickData
from pserver_trainer.models.click_metrics import ClickMetrics
from pserver_trainer.models.training import Step, pull_tensors

if TYPE_CHECKING:
    from pserver_trainer.client import Client

_TEST_BATCH = 4096
# Each factor takes part in a product with every other field, so it must move more slowly than a weight.
_FACTOR_RATE = 0.2


@dataclass(frozen=True)
class CtrSettings:
    model: str
    rank: int
    batch_size: int
    lr: float
    seed: int


class Ctr:
    """logit = Σ wᵢ, and for `fm` also Σᵢ<ⱼ vᵢ·vⱼ, over an example's ids."""

    def __init__(self, client: Client, settings: CtrSettings) -> None:
        self.client, self.settings = client, settings
        specs: list[tuple[str, int, float, Zeros | Normal]] = [("weights", 1, settings.lr, Zeros())]
        if settings.model == "fm":
            specs.append(("factors", settings.rank, settings.lr * _FACTOR_RATE, Normal(1e-3, settings.seed)))
        self.tables = [
            client.table(name, height=None, dim=dim, optimizer=Adagrad(lr=lr), init=init, reduce="sum")
            for name, dim, lr, init in specs
        ]

    def steps(self, data: ClickData, epochs: int) -> Iterator[Step]:
        """Yield a rank's share of each step from `client.step` on."""
        size, done = self.settings.batch_size, self.client.step
        for epoch in range(epochs):
            for batch in data.batches(size, self.client.rank, self.client.world_size, skip=done):
                if batch is None:
                    done -= 1
                    continue
                signs = np.where(batch.labels, -1, 1).astype(np.float32)
                losses = softplus(einsum("b,b->b", self._logits(batch.ids), signs))
                yield Step(einsum("b->", losses), len(signs), batch.whole, epoch)
        if done:
            raise ValueError(f"the shards hold step {self.client.step}, past --epochs {epochs}; raise it")

    def evaluate(self, data: ClickData) -> ClickMetrics:
        metrics = ClickMetrics()
        for batch in filter(None, data.batches(_TEST_BATCH)):
            metrics.add(self._logits(batch.ids).value, batch.labels)
        return metrics

    def _logits(self, ids: Array) -> Tensor:
        weights, *factors = pull_tensors(self.client, dict.fromkeys(self.tables, ids))
        terms = [einsum("bfk->b", weights)]
        for v in factors:
            total = einsum("bfk->bk", v)
            terms += [scale(einsum("bk,bk->b", total, total), 0.5), scale(einsum("bfk,bfk->b", v, v), -0.5)]
        return add_n(terms)
