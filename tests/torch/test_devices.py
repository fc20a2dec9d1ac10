"""The path of ids that are on a GPU. `benchmarks/gpu_check.py` runs this file; without a GPU, the CPU takes it."""

import copy
import math
import os

import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Optimizer, offload
from pserver_trainer.connection import connection_of

from .helpers import Recommender, assert_same_model, batch, calls, close, weights

T = torch.tensor
DEVICE = os.environ.get("PSERVER_TEST_DEVICE", "cpu")
KIND = torch.device(DEVICE).type
SGD = pserver.SGD(lr=0.1)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("pserver_trainer.torch.calls._is_far_from_host", lambda ids: ids.numel() > 0)
        monkeypatch.setattr("pserver_trainer.torch.pushing._moved", lambda values, device: values.clone())


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(T(values, device=DEVICE), T(offsets, device=DEVICE))


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize(
    ("local", "arguments"),
    [
        (nn.Embedding(9, 3, padding_idx=2), lambda: [T([[1, 2, 1], [8, 1, 2]], dtype=torch.int32)]),
        (nn.Embedding(9, 3), lambda: [jagged([1, 2, 1, 8], [0, 1, 4])]),
        (nn.EmbeddingBag(9, 3, padding_idx=2), lambda: [T([1, 2, 1, 8, 2]), T([0, 3, 3], dtype=torch.int32)]),
        (nn.EmbeddingBag(9, 3, mode="sum"), lambda: [T([[1, 2], [8, 1]]), None, T([[1.0, 2], [3, 4]])]),
        (nn.EmbeddingBag(9, 3, include_last_offset=True), lambda: [jagged([1, 2, 1, 8], [0, 1, 4])]),
    ],
)
def test_only_distinct_rows_cross_the_bus(client, drop_in, local, arguments):
    local = copy.deepcopy(local).to(DEVICE)
    remote = offload(copy.deepcopy(local), client, optimizer=SGD, drop_in=drop_in)
    inputs = [None if each is None else each.to(DEVICE) for each in arguments()]
    with calls(connection_of(client), "pull") as pulls:
        rows, expected = (
            each.values() if each.is_nested else each for each in (remote(*inputs), local(*inputs))
        )
    assert [ids.tolist() for ids in pulls[0][0].values()] == [[1, 2, 8]]
    close(rows, expected)
    (rows.sin().sum() + expected.sin().sum()).backward()
    assert remote.pending_gradient().rows.tolist() == [
        each for each in (1, 2, 8) if each != local.padding_idx
    ]
    close(torch.from_numpy(remote.pending_gradient().to_dense()), local.weight.grad.cpu())


@pytest.mark.parametrize("drop_in", [False, True])
def test_grad_scaler_and_clipping(client, drop_in):
    local = Recommender().to(DEVICE)
    remote = offload(copy.deepcopy(local), client, optimizer=SGD, drop_in=drop_in)
    for model in (local, remote):
        optimizers, scaler = [torch.optim.SGD(model.parameters(), 0.1)], torch.amp.GradScaler(KIND, 2.0**10)
        if model is remote and not drop_in:
            optimizers.append(Optimizer(client, model))
        for step in range(6):
            model.zero_grad()
            scaler.scale(
                model(*(ids.to(DEVICE) for ids in batch(step))) * (math.inf if step == 2 else 1)
            ).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            if len(optimizers) > 1:
                optimizers[1].clip_grad_norm_(0.5, model.parameters())
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert_same_model(remote.cpu(), local.cpu())
    assert client.step == 5


def test_the_whole_weight_is_on_the_models_device(client):
    model = offload(nn.Embedding(4, 2), client, optimizer=SGD, drop_in=True).to(DEVICE)
    nn.init.ones_(model.weight)
    (torch.ones(2, device=DEVICE) @ model.weight.T).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    close(weights(model), torch.full((4, 2), 0.9))
    assert model.state_dict()["weight"].device.type == KIND
