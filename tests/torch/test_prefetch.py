"""Look-ahead in the adapter changes no bit."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer, offload
from pserver_trainer.connection import connection_of
from pserver_trainer.torch.callbacks import tables
from pserver_trainer.torch.callbacks.saver import Saver
from tests.support import run_ranks

from .helpers import table_of, weights

T = torch.tensor


@pytest.fixture
def module(client):
    return Embedding(table_of(client, torch.zeros(4, 1)))


def test_a_prefetched_call_sees_every_step_and_pulls_only_what_they_changed(client, module):
    optimizer, seen = Optimizer(client, module), []
    batches = [T([0, 1 + step % 3]) for step in range(6)]
    module.prefetch(batches[0])
    for step in range(5):
        module.prefetch(batches[step + 1])
        (rows := module(batches[step])).sum().backward()
        optimizer.step()
        seen.append(rows[0].item())
    assert seen == [0, -1, -2, -3, -4]
    assert client.stats()["pulls"]["rows"] == 0 and weights(module)[0] == -5


def test_a_collection_pools_prefetched_rows_as_its_call_says(client):
    table = table_of(client, T([[1.0], [2], [4]]))
    collection = EmbeddingCollection({"id": Embedding(table), "bag": EmbeddingBag(table, "sum")})
    ids = T([0, 1, 2])
    collection.prefetch({"id": ids, "bag": (ids, T([0, 1]))})
    assert collection({"id": ids.clone(), "bag": (ids, T([0, 2]))})["bag"].tolist() == [[3], [4]]
    assert client.stats()["pulls"]["rows"] == 0
    assert collection({"bag": (ids, T([0, 1])), "id": ids})["bag"].tolist() == [[1], [6]]
    assert client.stats()["pulls"]["rows"] == 3


def test_a_failed_prefetch_raises_in_its_own_forward_pass(module):
    module.prefetch(T([4]))
    assert module(T([0])).item() == 0
    with pytest.raises(ValueError, match="is 4, outside"):
        module(T([4]))


def train(client, *, drop_in, maximize, ahead):
    generator = torch.Generator().manual_seed(0)
    model = nn.Embedding.from_pretrained(torch.randn(30, 3, generator=generator), freeze=False)
    model = offload(
        model, client, optimizer=pserver.Adam(0.1), prefix=str(ahead), drop_in=drop_in, wait=not ahead
    )
    optimizer = (
        torch.optim.SGD(model.parameters(), maximize=maximize) if drop_in else Optimizer(client, model)
    )
    batches = torch.randint(30, (client.world_size, 9, 12), generator=generator)[client.rank]
    for step, ids in enumerate(batches[:-1]):
        optimizer.zero_grad()
        rows = model(ids)
        if ahead:
            model.prefetch(batches[step + 1])
        rows.square().sum().backward()
        optimizer.step()
    return model.table.to_dense().tobytes()


@pytest.mark.parametrize(("drop_in", "maximize"), [(False, False), (True, False), (True, True)])
def test_two_ranks_that_look_ahead_end_in_the_bits_of_a_plain_run(shared_cluster, drop_in, maximize):
    def both(client):
        return {
            train(client, drop_in=drop_in, maximize=maximize, ahead=ahead) for ahead in (False, True)
        }, client.stats()

    for results, stats in run_ranks(shared_cluster(2), 2, both):
        assert len(results) == 1 and stats["prefetches"]["calls"] == 8


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_step_that_does_not_wait_returns_before_its_push_and_the_next_call_raises(
    client, monkeypatch, drop_in
):
    model = offload(nn.Embedding(4, 1), client, optimizer=pserver.SGD(1), drop_in=drop_in, wait=not drop_in)
    optimizer = torch.optim.SGD(model.parameters()) if drop_in else Optimizer(client, model, wait=False)
    released, push = threading.Event(), connection_of(client).push
    monkeypatch.setattr(connection_of(client), "push", lambda *given: released.wait(20) and push(*given))
    (model(T([1])) * torch.inf).sum().backward()
    optimizer.step()
    released.set()
    with pytest.raises(pserver.StepRefused, match="earlier push with wait=False"):
        model(T([1]))
    assert model(T([1])).isfinite().all()


@pytest.mark.parametrize("wait", [False, True])
def test_a_step_is_made_although_an_earlier_one_has_failed_in_the_background(client, wait):
    first, second = (Embedding(table_of(client, torch.zeros(4, 1), name)) for name in "ab")
    optimizers = Optimizer(client, first, wait=False), Optimizer(client, second, wait=wait)
    (first(T([0])) * torch.inf + second(T([0]))).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    with pytest.raises(pserver.StepRefused, match=r"(?s)table 'a'.*earlier push"):
        second(T([0]))
    assert (first(T([0])).item(), second(T([0])).item()) == (0, -1)


@contextlib.contextmanager
def held_back(client):
    """Background pushes start once the block has ended."""
    release = threading.Event()
    connection_of(client)._backlog.add(release.wait)
    try:
        yield
    finally:
        release.set()


def test_a_background_push_has_the_rate_of_its_step_though_a_scheduler_refills_the_tensor(client):
    module = Embedding(table_of(client, torch.zeros(4, 1)))
    optimizer = Optimizer(client, module, wait=False)
    optimizer.param_groups[0]["lr"] = T(1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    module(T([0])).sum().backward()
    with held_back(client):
        optimizer.step()
        scheduler.step()
    assert weights(module)[0] == -1


def test_a_background_push_is_out_of_reach_of_a_grad_that_the_caller_has_kept(client, module):
    optimizer = Optimizer(client, module, wait=False)
    module(T([0])).sum().backward()
    kept = optimizer.param_groups[0]["params"][0].grad.mul_(2)
    with held_back(client):
        optimizer.step()
        kept.zero_()
    assert weights(module)[0] == -2


def test_an_asynchronous_restore_comes_after_the_background_push_of_every_rank(
    client, module, tmp_path, monkeypatch
):
    checkpoint = Saver().save(module, tmp_path / "saved", wait=True)
    barrier = threading.Barrier(2, timeout=20)
    ranks = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True, barrier=barrier.wait)
    ranks.get_rank = lambda: int(threading.current_thread() is not threading.main_thread())
    monkeypatch.setattr(tables, "dist", ranks)
    with pserver.connect(connection_of(client).shards.addresses) as other, ThreadPoolExecutor() as pool:
        theirs, release = Embedding(other.table("t")), threading.Event()
        connection_of(other)._backlog.add(release.wait)
        theirs.table.push([0], [[1.0]], wait=False)
        restoring = pool.submit(tables.restore, theirs, [tmp_path / "saved"], checkpoint, lambda _: None)
        # The delay only gives a load that does not wait the time to overtake.
        threading.Timer(0.5, release.set).start()
        tables.restore(module, [tmp_path / "saved"], checkpoint, lambda _: None)
        restoring.result()
    assert weights(module)[0] == 0
