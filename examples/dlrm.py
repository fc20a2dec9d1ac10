"""A small DLRM: 26 categorical features on the shards, and dense layers under DistributedDataParallel.

    pserver launch --shards 2 -- torchrun --nproc-per-node 2 examples/dlrm.py --checkpoint dlrm-checkpoint

Stop it at any point and run it again: it goes on from its last checkpoint, and ends as if never stopped.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import pserver
import pserver.torch

NUMBERS, CATEGORIES, DIM = 13, 26, 16
Examples = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class DLRM(nn.Module):
    def __init__(self, client: pserver.Client) -> None:
        super().__init__()
        # Ids are hashes of (feature, value), so one table without a height serves all the features.
        table = client.table(
            "categories",
            height=None,
            dim=DIM,
            optimizer=pserver.Adagrad(lr=0.02),
            init=pserver.Normal(0.01, seed=0),
        )
        features = {f"C{i}": pserver.torch.Embedding(table) for i in range(CATEGORIES)}
        self.categories = pserver.torch.EmbeddingCollection(features)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU())
        self.pairs = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, offset=1)
        self.top = nn.Sequential(nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        rows = self.categories({f"C{i}": ids[:, i] for i in range(CATEGORIES)})
        vectors = torch.stack([dense, *rows.values()], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def read_criteo(path: Path) -> Examples:
    """Lines of a label, 13 integers and 26 categories, with tabs or commas between."""
    cells = np.array([line.replace(",", "\t").split("\t") for line in path.read_text().splitlines()])
    counts = np.where(cells[:, 1 : 1 + NUMBERS] == "", "0", cells[:, 1 : 1 + NUMBERS]).astype(np.float32)
    return examples(cells[:, 0].astype(np.float32), counts, cells[:, 1 + NUMBERS :])


def made_up(count: int = 20_000) -> Examples:
    """Clicks that depend on one number and two categories."""
    rng = np.random.default_rng(0)
    counts, values = rng.geometric(0.2, (count, NUMBERS)), rng.zipf(1.3, (count, CATEGORIES)) % 1000
    logits = rng.normal(0, 1.5, 1000)[values[:, :2]].sum(axis=1) + np.log(counts[:, 0]) - 2
    return examples(logits > rng.logistic(size=count), counts, values.astype(str))


def examples(labels: np.ndarray, counts: np.ndarray, values: np.ndarray) -> Examples:
    ids = np.stack([pserver.hash_ids(values[:, i], salt=f"C{i}") for i in range(CATEGORIES)], axis=1)
    return torch.tensor(np.log1p(counts.clip(0))).float(), torch.tensor(ids), torch.tensor(labels).float()


def train(client: pserver.Client, args: argparse.Namespace) -> None:
    numbers, ids, labels = read_criteo(args.data) if args.data else made_up()
    held_out = len(labels) // 10
    torch.manual_seed(0)
    model = DLRM(client)
    parallel = nn.parallel.DistributedDataParallel(model)
    dense, remote = torch.optim.Adam(model.parameters(), lr=3e-3), pserver.torch.Optimizer(client, model)
    state = {"model": model, "dense": dense, "remote": remote}

    def save() -> None:
        if client.rank == 0:
            torch.save({name: part.state_dict() for name, part in state.items()}, buffer := io.BytesIO())
            client.save(args.checkpoint, extra=buffer.getvalue())

    resuming = (args.checkpoint / "manifest.json").exists()
    dist.barrier()  # Every rank looks before rank 0 saves.
    if resuming:
        saved = torch.load(io.BytesIO(client.load(args.checkpoint)), weights_only=True)
        for name, part in state.items():
            part.load_state_dict(saved[name])
        say(client, f"resuming at step {client.step}")
    else:
        save()  # The shards may outlive the trainers, so even the first steps need a point to rewind to.

    batches = torch.arange(held_out, len(labels)).unfold(0, args.batch, args.batch)
    steps = args.steps or len(batches) // client.world_size
    for step in range(client.step, steps):
        # A batch depends on nothing but the step, which makes the step the whole position in the data.
        batch = batches[(step * client.world_size + client.rank) % len(batches)]
        loss = nn.functional.binary_cross_entropy_with_logits(
            parallel(numbers[batch], ids[batch]), labels[batch]
        )
        dense.zero_grad()
        loss.backward()
        dense.step()
        remote.step()
        if client.step % args.save_every == 0 or client.step == steps:
            save()
            say(client, f"step {client.step}: loss {loss.item():.4f}")

    if client.rank == 0:
        with torch.no_grad():
            logits, truth = model(numbers[:held_out], ids[:held_out]), labels[:held_out]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, truth)
        baseline = nn.functional.binary_cross_entropy(truth.mean().expand_as(truth), truth)
        print(f"held-out log loss {loss:.4f}; predicting the mean gives {baseline:.4f}")


def say(client: pserver.Client, message: str) -> None:
    if client.rank == 0:
        print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that every rank can read")
    parser.add_argument("--data", type=Path, help="a file in Criteo's format (default: made-up clicks)")
    parser.add_argument("--steps", type=int, help="default: one pass over the data")
    parser.add_argument("--batch", type=int, default=128, help="examples per rank")
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with pserver.connect(mode="sync") as client:
        train(client, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
