import numpy as np
import pytest

from pserver.models.ctr.metrics import ClickMetrics
from pserver.models.kge.graph import Graph
from pserver.models.kge.ranking import evaluate


@pytest.mark.parametrize("centre", [0, -10])
def test_click_metrics_match_their_definitions(centre):
    rng = np.random.default_rng(0)
    labels = rng.random(2000) < 0.3
    logits = rng.standard_normal(2000) + labels + centre
    logits[:500] = logits[:500].round()
    metrics = ClickMetrics()
    for part in np.split(np.arange(2000), [1, 700]):
        metrics.add(logits[part], labels[part])
    chances = 1 / (1 + np.exp(-logits))
    assert metrics.log_loss == pytest.approx(-np.log(np.where(labels, chances, 1 - chances)).mean())
    wins = np.sign(logits[labels, None] - logits[~labels])
    assert metrics.auc == pytest.approx((wins.mean() + 1) / 2, abs=1e-4)


def test_auc_is_undefined_for_one_class_and_extreme_logits_fit():
    metrics = ClickMetrics()
    metrics.add(np.array([1e30, -1e30]), np.array([True, True]))
    assert (metrics.auc, metrics.examples) == (None, 2)


def test_ranks_are_filtered_in_both_directions_and_ties_count_against_the_answer():
    rng = np.random.default_rng(0)
    triples = rng.integers([20, 2, 20], size=(150, 3))
    graph = Graph([str(i) for i in range(20)], ["a", "b"], *np.split(triples, [100, 120]))
    scores = rng.integers(6, size=(20, 4, 20)).astype(np.float32)
    true = set(map(tuple, triples.tolist()))
    ranks = []
    for h, r, t in graph.test.tolist():
        ranks.append(1 + sum(scores[h, r, e] >= scores[h, r, t] for e in range(20) if (h, r, e) not in true))
        back = scores[t, r + 2]
        ranks.append(1 + sum(back[e] >= back[h] for e in range(20) if (e, r, t) not in true))
    found = evaluate(graph, graph.test, lambda asked: scores[asked[:, 0], asked[:, 1]])
    assert found["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert found["hits_at_10"] == np.mean(np.array(ranks) <= 10)
