"""Log loss and AUC of any number of predictions, in fixed memory."""

from __future__ import annotations

import numpy as np

from pserver.models.arrays import Array

_BINS = 1 << 18


class ClickMetrics:
    """Log loss and AUC, summed over batches in bounded memory.

    AUC comes from a histogram of the logits, in which two that share a bin count as a tie.
    """

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS), np.int64)
        self._loss = 0.0

    def add(self, logits: Array, labels: Array) -> None:
        logits = logits.astype(np.float64)
        self._loss += float(np.logaddexp(0, np.where(labels, -logits, logits)).sum())
        # This squashing, unlike the sigmoid, still tells rare clicks apart: a bin is 0.001 wide at -10.
        places = (logits / (1 + np.abs(logits)) + 1) / 2
        np.add.at(
            self._counts, (labels.astype(np.intp), np.minimum(places * _BINS, _BINS - 1).astype(np.intp)), 1
        )

    @property
    def examples(self) -> int:
        return int(self._counts.sum())

    @property
    def log_loss(self) -> float:
        return self._loss / self.examples

    @property
    def auc(self) -> float | None:
        """None if every label is the same."""
        negatives, positives = self._counts.astype(np.float64)
        pairs = negatives.sum() * positives.sum()
        return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / pairs) if pairs else None
