"""What each of two ranks does for test_distributed.py. It saves its findings in the folder that it is given."""

import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import pserver
from pserver.torch import Embedding, Optimizer, offload

from .helpers import Recommender, batch, table_of, weights

T = torch.tensor


def train(model, forward, tables, batch_of, clip=None):
    dense = torch.optim.SGD(model.head.parameters(), lr=0.05)
    for step in range(30):
        dense.zero_grad(), tables.zero_grad()
        forward(*batch_of(step)).backward()
        if clip:
            clip(0.3)
        dense.step(), tables.step()
        yield step


def halves(client, name):
    torch.manual_seed(0)
    model = offload(Recommender(), client, optimizer=pserver.Adagrad(lr=0.05), prefix=name)
    tables = Optimizer(client, model)
    clip = (lambda limit: tables.clip_grad_norm_(limit, model.parameters())) if name == "clipped" else None
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in train(
        model, parallel, tables, lambda step: [x.chunk(2)[client.rank] for x in batch(step)], clip
    ):
        if client.rank == 0 and step % 10 == 0:
            with torch.no_grad():
                model(*batch(1000))
    return {"user": weights(model.user), "item": weights(model.item), "head": model.head.state_dict()}


def counter(client, name, **spec):
    module = Embedding(table_of(client, torch.zeros(4, 1), name, **spec))
    return module, Optimizer(client, module)


def idle_rank(client):
    (module, optimizer), start = counter(client, "idle"), client.step
    if client.rank == 0:
        module(T([1])).backward(T([[6.0]]))
    norm = optimizer.clip_grad_norm_(100)
    optimizer.step()
    optimizer.step()
    return weights(module)[:, 0].tolist(), client.step - start, norm.item()


def summed_norm(client):
    module, optimizer = counter(client, "summed", reduce="sum")
    module(T([1, 2])).backward(T([[1.0], [5]]) if client.rank else T([[2.0], [-1]]))
    return optimizer.clip_grad_norm_(1).item()


def overflow(client, name, scaler):
    (module, optimizer), start = counter(client, name), client.step
    for step in range(3):
        scaler.scale(module(T([step])).sum() * (math.inf if (step, client.rank) == (1, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return weights(module)[:, 0].tolist(), client.step - start, scaler.get_scale()


def bad_gradient(client):
    module, optimizer = counter(client, "bad")
    module(T([0])).backward(T([[math.nan if client.rank else 1.0]]))
    try:
        optimizer.step()
    except (ValueError, pserver.StepRefused) as error:
        return str(error), weights(module).any().item()


def own_seeds(client):
    start = torch.full((4, 1), 1.0 + client.rank)
    return weights(
        offload(nn.Embedding.from_pretrained(start), client, optimizer=pserver.SGD(), prefix="seeds")
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with pserver.connect(step_timeout=60) as client:
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=client.rank, world_size=2)
        found = {name: halves(client, name) for name in ("plain", "clipped")}
        found |= {each.__name__: each(client) for each in (idle_rank, summed_norm, bad_gradient, own_seeds)}
        found["scaler"] = overflow(client, "scaler", torch.amp.GradScaler("cpu", 8))
        found["sharded scaler"] = overflow(client, "sharded", ShardedGradScaler("cpu", 8))
    torch.save(found, folder / f"{client.rank}.pt")
    dist.destroy_process_group()
