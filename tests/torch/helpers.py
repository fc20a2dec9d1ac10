import contextlib

import numpy as np
import torch
from torch import nn

import pserver
import pserver.torch


def table_of(client, weight, name="t", optimizer=None, **spec):
    values = weight.detach().numpy()
    table = client.table(
        name,
        height=len(values),
        dim=values.shape[1],
        dtype=values.dtype,
        optimizer=optimizer or pserver.SGD(lr=1),
        **spec,
    )
    table.assign(np.arange(len(values)), values)
    return table


def weights(module):
    return torch.from_numpy(module.table.to_dense())


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@contextlib.contextmanager
def calls(owner, method):
    """The positional arguments of each call of `owner.method`, which still runs."""
    seen, original = [], getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: (seen.append(args), original(*args, **kwargs))[1])
    try:
        yield seen
    finally:
        delattr(owner, method)


class Recommender(nn.Module):
    """Plain torch, with padding, bags, and a weight that two modules share."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.user = nn.Embedding(30, 4, padding_idx=0, dtype=dtype)
        self.item = nn.Embedding(50, 4, dtype=dtype)
        self.history = nn.EmbeddingBag(50, 4, mode="mean", dtype=dtype)
        self.history.weight = self.item.weight
        self.head = nn.Linear(12, 1, dtype=dtype)

    def forward(self, user, item, history):
        features = torch.cat([self.user(user), self.item(item), self.history(history)], dim=1)
        return (self.head(features.tanh()).squeeze(1) - (user + item) % 3).square().mean()


def batch(step, size=8):
    generator = torch.Generator().manual_seed(step)
    shapes = (30, (size,)), (50, (size,)), (50, (size, 3))
    return tuple(torch.randint(height, shape, generator=generator) for height, shape in shapes)


def assert_same_model(remote, local):
    close(weights(remote.user), local.user.weight.detach())
    close(weights(remote.item), local.item.weight.detach())
    close(remote.head.state_dict(), local.head.state_dict())
