"""A worker for test_resize.py. Alone, it takes some steps and then waits for torchrun to stop it."""

import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import pserver
from pserver.torch import Optimizer, offload

STEPS_ALONE, STEPS = 3, 5

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    with pserver.connect(mode="sync", job="elastic", resize=True, step_timeout=120) as client:
        weight = torch.full((4, 1), 100.0)
        model = offload(
            nn.Embedding.from_pretrained(weight, freeze=False), client, optimizer=pserver.SGD(lr=1)
        )
        optimizer, first = Optimizer(client, model), client.step
        for step in range(first, STEPS if client.world_size > 1 else STEPS_ALONE):
            if step == STEPS_ALONE:
                # This is the first call after the resize, and must not be taken for a repeat of the upload.
                model.table.assign([3], [[7.0]])
            optimizer.zero_grad()
            (model(torch.tensor([0, 1 + client.rank])).sum() * (1 + client.rank)).backward()
            optimizer.step()
        (folder / f"rank {client.rank} of {client.world_size} from step {first}").touch()
        if client.world_size == 1:
            signal.pause()
    dist.destroy_process_group()
