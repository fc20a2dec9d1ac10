import threading

import pytest
import torch

import pserver
from pserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer
from pserver_trainer.connection import connection_of

from .helpers import calls, table_of, weights

T = torch.tensor


def prefetched(module, *args):
    module.prefetch(*args)
    module._prefetcher._started[-1].rows.exception(timeout=20)


@pytest.fixture
def module(client):
    return Embedding(table_of(client, torch.zeros(4, 1)))


def test_the_pull_runs_while_the_caller_goes_on(client, module, monkeypatch):
    release, pull, threads = threading.Event(), connection_of(client).pull, []

    def held(ids):
        threads.append(threading.current_thread())
        assert release.wait(20)
        return pull(ids)

    monkeypatch.setattr(connection_of(client), "pull", held)
    module.prefetch(T([1]))
    release.set()
    assert module(T([1])).tolist() == [[0]]
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_rows_lack_one_step_and_every_gradient_arrives(client, module):
    optimizer, seen = Optimizer(client, module), []
    batches = [T([0, 1 + step % 3]) for step in range(6)]
    with calls(connection_of(client), "pull") as pulls:
        for step in range(5):
            prefetched(module, batches[step + 1])
            (rows := module(batches[step])).sum().backward()
            optimizer.step()
            seen.append(rows[0].item())
    assert seen == [0, 0, -1, -2, -3] and weights(module)[0] == -5 and len(pulls) == 6


def test_a_prefetch_is_dropped_after_two_steps_or_two_other_calls(module):
    prefetched(module, T([0]))
    for _ in range(2):
        module.table.push([0], [[1.0]])
    assert module(T([0])).item() == -2
    prefetched(module, T([0]))
    module.table.push([0], [[1.0]])
    module(T([1])), module(T([2]))
    assert module(T([0])).item() == -3


def test_a_collection_uses_a_prefetch_only_for_equal_input(client):
    table = table_of(client, T([[1.0], [2], [4]]))
    collection = EmbeddingCollection({"id": Embedding(table), "bag": EmbeddingBag(table, "sum")})
    ids = T([0, 1, 2])
    prefetched(collection, {"id": ids, "bag": (ids, T([0, 1]))})
    with calls(connection_of(client), "pull") as pulls:
        assert collection({"id": ids, "bag": (ids, T([0, 2]))})["bag"].tolist() == [[3], [4]]
        assert collection({"bag": (ids.clone(), T([0, 1])), "id": ids})["bag"].tolist() == [[1], [6]]
    assert len(pulls) == 1


def test_a_failed_prefetch_raises_in_its_own_forward_pass(module):
    prefetched(module, T([4]))
    assert module(T([0])).item() == 0
    with pytest.raises(ValueError, match="is 4, outside"):
        module(T([4]))


def test_a_synchronous_job_cannot_prefetch(shared_cluster):
    with (
        pserver.connect(shared_cluster(2), mode="sync") as client,
        pytest.raises(ValueError, match="mode='async'"),
    ):
        Embedding(table_of(client, torch.zeros(1, 1))).prefetch(T([0]))
