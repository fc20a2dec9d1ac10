import copy

import torch

import pserver
from pserver.torch import offload

from ..helpers import Recommender, batch, close

LR = 0.1
SGD = pserver.SGD(lr=LR)


def drop_in(model, client, optimizer=SGD, **options):
    return offload(model, client, optimizer=optimizer, drop_in=True, **options)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": LR} | options)


def train(model, optimizer, steps=range(5), between=lambda: None, after=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(*batch(step)).backward()
        between()
        optimizer.step()
        after()


def twins(client, model=None, **options):
    """A model in plain torch, and a copy of it that has been offloaded."""
    local = Recommender() if model is None else model
    return local, drop_in(copy.deepcopy(local), client, **options)


def assert_same_outcome(client, program, model=None, tolerance=1e-5, **options):
    """Run `program` on both twins. It must change the local one, or return something."""
    local, remote = twins(client, model, **options)
    before = copy.deepcopy(local.state_dict())
    results = []
    for each in (local, remote):
        torch.manual_seed(1)
        results.append(program(each))
    changed = any(not torch.equal(value, before[key]) for key, value in local.state_dict().items())
    assert changed or results[0] is not None
    close(results[1], results[0], tolerance)
    close(dict(remote.state_dict()), dict(local.state_dict()), tolerance)
    return remote
