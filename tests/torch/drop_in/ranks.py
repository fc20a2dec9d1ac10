"""What each of two ranks does under torchrun. Each case gives the local outcome, and then the drop-in one."""

import contextlib
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pserver

from ..helpers import Recommender, batch
from ..libraries import under_lightning, under_transformers
from .twins import LR, drop_in, sgd


def share(step):
    return [ids.chunk(2)[dist.get_rank()] for ids in batch(step)]


def train(model, optimizer, steps, clip=None):
    for step in steps:
        optimizer.zero_grad()
        with getattr(model, "no_sync", contextlib.nullcontext)():
            model(*share(2 * step)).backward()
        model(*share(2 * step + 1)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def whole(model):
    state = model.state_dict().items()
    return {
        key: (value.full_tensor() if hasattr(value, "full_tensor") else value).clone() for key, value in state
    }


def both(client, program, make=Recommender):
    outcomes = []
    for is_remote in (False, True):
        torch.manual_seed(0)
        model = drop_in(make(), client) if is_remote else make()
        outcomes.append((program(model), whole(model)))
    return outcomes


def ddp(client, folder):
    return both(client, lambda model: train(DistributedDataParallel(model), sgd(model), range(8)))


def ddp_with_bucket_views_and_scaled_gradients(client, folder):
    def program(model):
        parallel, optimizer = DistributedDataParallel(model, gradient_as_bucket_view=True), sgd(model)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            optimizer.zero_grad(set_to_none=step % 2)
            for half in range(2):
                overflows = (step, half, dist.get_rank()) == (3, 0, 1)
                scaler.scale(parallel(*share(2 * step + half)) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    return both(client, program)


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Embedding(4, 1), nn.Embedding(4, 1)

    def forward(self, ids, uses_both):
        return (self.always(ids) + (self.sometimes(ids) if uses_both else 0)).sum()


def ddp_of_embeddings_that_a_rank_may_leave_unused(client, folder):
    def program(model):
        parallel, optimizer = DistributedDataParallel(model, find_unused_parameters=True), sgd(model)
        for step in range(4):
            optimizer.zero_grad()
            for half in range(2):
                parallel(torch.tensor([step]), (half, dist.get_rank()) == (0, step % 2)).backward()
            for parameter in model.parameters():
                parameter.grad.mul_(0.5)
            optimizer.step()

    return both(client, program, Sometimes)


def ddp_clips_by_the_mean_of_the_ranks_norms(client, folder):
    model = drop_in(nn.Embedding.from_pretrained(torch.zeros(2, 1), False), client)
    parallel, rank = DistributedDataParallel(model), dist.get_rank()
    (parallel(torch.tensor([rank])) * (2, 6)[rank]).sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 2)
    exact = pserver.torch.Optimizer(client, model).clip_grad_norm_(torch.inf, model.parameters())
    sgd(model).step()
    expected = 4.0, 2.5**0.5, torch.tensor([[-0.05], [-0.15]])
    return expected, (norm.item(), exact.item(), model.weight.detach().clone())


def zero_redundancy(client, folder):
    def program(model):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LR)
        train(DistributedDataParallel(model), optimizer, range(4))

    return both(client, program)


def fsdp2(client, folder):
    def program(model):
        fully_shard(model.user)
        train(fully_shard(model), sgd(model), range(4), clip=1e6)
        model(*share(0)).backward()
        for parameter in model.parameters():
            parameter.grad.mul_(0.25)
        sgd(model).step()

    return both(client, program)


def fsdp2_clips_as_ddp_does(client, folder):
    outcomes = []
    for prefix, wrap in (("ddp.", DistributedDataParallel), ("fsdp.", fully_shard)):
        torch.manual_seed(0)
        wrapped = wrap(model := drop_in(Recommender(), client, prefix=prefix))
        train(wrapped, sgd(model), range(4), clip=0.2)
        outcomes.append(whole(model))
    return outcomes


def rewound(client, folder, wrap):
    """The weights at a save, and after more steps and a load."""
    wrapped = wrap(model := drop_in(Recommender(), client))
    optimizer = torch.optim.Adam(model.parameters())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(wrapped, optimizer), strict=True))

    start = client.step
    state()
    train(wrapped, optimizer, range(2))
    dcp.save(state(), checkpoint_id=folder)
    saved = whole(model), 2
    train(wrapped, optimizer, range(2))
    dcp.load(loaded := state(), checkpoint_id=folder)
    set_state_dict(wrapped, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    restored = whole(model), client.step - start - 2
    train(wrapped, optimizer, range(1))
    return saved, restored


def checkpoint_with_ddp(client, folder):
    return rewound(client, folder, DistributedDataParallel)


def checkpoint_with_fsdp2(client, folder):
    return rewound(client, folder, fully_shard)


def refusal(action, message):
    try:
        action()
    except (RuntimeError, TypeError) as error:
        if message not in str(error):
            raise
        return True, True
    return True, False


def fsdp1_is_refused(client, folder):
    model = drop_in(Recommender(), client)
    return refusal(lambda: FullyShardedDataParallel(model, device_id=torch.device("cpu")), "use fully_shard")


def our_clipping_refuses_fsdp1(client, folder):
    model = pserver.torch.offload(Recommender(), client, optimizer=pserver.SGD())
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    optimizer = pserver.torch.Optimizer(client, wrapped)
    return refusal(lambda: optimizer.clip_grad_norm_(1, wrapped.parameters()), "use fully_shard")


def our_clipping_is_exact_with_fsdp2(client, folder):
    def program(model):
        fully_shard(model)(*share(0)).backward()
        if not hasattr(model.user, "table"):
            return nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor().item()
        return pserver.torch.Optimizer(client, model).clip_grad_norm_(0.1, model.parameters()).item()

    return both(client, program)


def clipping_by_value_is_refused_with_fsdp2(client, folder):
    (model := fully_shard(drop_in(Recommender(), client)))(*share(0)).backward()
    return refusal(lambda: nn.utils.clip_grad_value_(model.parameters(), 0.1), "would not reach the rows")


def averaging_by_hand_is_refused(client, folder):
    (model := drop_in(Recommender(), client))(*share(0)).backward()
    return refusal(lambda: dist.all_reduce(next(model.parameters()).grad.data), "the shards combine")


def lightning(client, folder):
    return [
        under_lightning.fit(each, strategy="ddp", devices=2, precision="bf16-mixed")
        for each in (None, client)
    ]


def lightning_resumes(client, folder):
    options = {"strategy": "ddp", "devices": 2, "rule": "Adagrad", "weight_limit": 500}
    under_lightning.fit(client, folder=folder, max_steps=6, **options)
    resumed = under_lightning.fit(client, folder=folder, resume=folder / "last.ckpt", **options)
    again = under_lightning.fit(None, **options)
    return again, resumed


def transformers(client, folder):
    return [under_transformers.fit(folder, each, max_grad_norm=0, bf16=True) for each in (None, client)]


def transformers_resumes(client, folder):
    options = {"rule": "Adagrad", "saves": True, "weight_limit": 500}
    first = under_transformers.fit(folder, client, **options)
    dist.barrier()
    return first, under_transformers.fit(folder, client, resume=str(folder / "checkpoint-9"), **options)


CASES = [
    ddp,
    ddp_with_bucket_views_and_scaled_gradients,
    ddp_of_embeddings_that_a_rank_may_leave_unused,
    ddp_clips_by_the_mean_of_the_ranks_norms,
    zero_redundancy,
    fsdp2,
    fsdp2_clips_as_ddp_does,
    checkpoint_with_ddp,
    checkpoint_with_fsdp2,
    fsdp1_is_refused,
    our_clipping_refuses_fsdp1,
    our_clipping_is_exact_with_fsdp2,
    clipping_by_value_is_refused_with_fsdp2,
    averaging_by_hand_is_refused,
    lightning,
    lightning_resumes,
    transformers,
    transformers_resumes,
]


def connect_by_the_process_group():
    hidden = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    client = pserver.connect(mode="sync", step_timeout=30)
    os.environ.update(hidden)
    assert (client.rank, client.world_size) == (dist.get_rank(), 2)
    return client


if __name__ == "__main__":
    folder, outcomes = Path(sys.argv[1]), {}
    dist.init_process_group()
    with connect_by_the_process_group() as client:
        for case in CASES:
            try:
                outcomes[case.__name__] = case(client, folder / case.__name__)
            except Exception:
                outcomes[case.__name__] = traceback.format_exc()
            dist.barrier()
            for name in client.tables() if client.rank == 0 else ():
                client.drop_table(name)
            dist.barrier()
    torch.save(outcomes, folder / f"{client.rank}.pt")
    dist.destroy_process_group()
