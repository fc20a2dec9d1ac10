import pytest
import torch
from torch.utils.data import DataLoader

import pserver
from pserver.torch import Embedding, Optimizer

from .helpers import table_of, weights

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class PullsInWorker:
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.module(torch.tensor([index])).detach()


@pytest.fixture
def module(client):
    module = Embedding(table_of(client, torch.zeros(8, 1)))
    module(torch.arange(8))
    return module


@pytest.mark.parametrize(("method", "epochs"), [("fork", 3), ("spawn", 1)])
def test_training_goes_on_beside_workers(client, module, method, epochs):
    optimizer = Optimizer(client, module)
    loader = DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context=method, timeout=120)
    for _ in range(epochs):
        for ids in loader:
            module(ids).sum().backward()
            optimizer.step()
    assert weights(module)[:, 0].tolist() == [-epochs] * 8


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_forked_worker_that_uses_the_parents_client_is_told_so(module, prefetch):
    if prefetch:
        module.prefetch(torch.tensor([0]))
    loader = DataLoader(PullsInWorker(module), num_workers=1, multiprocessing_context="fork", timeout=60)
    with pytest.raises(pserver.PServerError, match="forked from; connect again"):
        next(iter(loader))
    assert module(torch.tensor([7])).item() == 0


@pytest.mark.filterwarnings("ignore")
def test_a_spawned_worker_cannot_be_sent_a_module(module):
    loader = DataLoader(PullsInWorker(module), num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(TypeError, match="cannot be pickled"):
        iter(loader)
