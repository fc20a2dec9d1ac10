"""A small transformer that predicts a text's next byte, helped by a hashed n-gram table on pserver.

    python examples/ngram_lm.py book.txt
    torchrun --nproc-per-node 2 examples/ngram_lm.py book.txt --checkpoint ngram-checkpoint

It starts a shard of its own, unless PSERVER_ADDRESSES names some. With --checkpoint, stop it at any point and
run it again: it goes on from its last checkpoint, and ends as if never stopped.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import pserver
import pserver.torch

CONTEXT, WIDTH, LAYERS = 64, 128, 2
WINDOW = CONTEXT + 1  # The inputs, and the byte after the last of them.
ORDERS = (2, 3, 4, 6)  # The lengths of the n-grams. Their rows, side by side, are as wide as the model.
MOST_HELD_OUT = 200_000


class Batch(NamedTuple):
    inputs: torch.Tensor
    ngrams: torch.Tensor
    targets: torch.Tensor


class Model(nn.Module):
    def __init__(self, table: pserver.Table | None) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.bytes.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.ngrams = None if table is None else pserver.torch.Embedding(table)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The loss, in nats per byte."""
        x = self.bytes(batch.inputs) + self.positions
        if self.ngrams is not None:
            x = x + self.ngrams(batch.ngrams).flatten(2)
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch.targets.flatten())


def ngram_table(client: pserver.Client, args: argparse.Namespace) -> pserver.Table:
    # Without momentum, RowwiseAdam keeps one number per row. A row starts as zeros, so an unseen n-gram adds nothing.
    return client.table(
        "ngrams",
        height=args.rows,
        dim=WIDTH // len(ORDERS),
        optimizer=pserver.RowwiseAdam(lr=args.table_lr, betas=(0, 0.99)),
        storage_dtype="bfloat16",
        tier=args.tier,
    )


def ngram_ids(inputs: np.ndarray, rows: int) -> np.ndarray:
    """For each position, the rows of the n-grams that end there. No later byte has a say in them."""
    code, ids = np.zeros(inputs.shape, np.uint64), []
    for back in range(max(ORDERS)):
        code[:, back:] += inputs[:, : CONTEXT - back].astype(np.uint64) + 1
        code *= np.uint64(0x9E3779B97F4A7C15)  # An odd multiplier stirs every byte into the high bits.
        if back + 1 in ORDERS:
            ids.append((code >> 24) % rows)
    return np.stack(ids, axis=-1).astype(np.int64)


def batch_at(text: np.ndarray, starts: np.ndarray, rows: int) -> Batch:
    windows = text[starts[:, None] + np.arange(WINDOW)].astype(np.int64)
    inputs, targets = windows[:, :-1], windows[:, 1:]
    return Batch(torch.tensor(inputs), torch.tensor(ngram_ids(inputs, rows)), torch.tensor(targets))


def read_text(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and the end of the file, which is held out."""
    try:
        text = np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}; name a text file to train on")
    if len(text) < 10 * WINDOW:
        sys.exit(f"{path} has {len(text)} bytes, expected at least {10 * WINDOW}; name a longer text")
    held_out = min(len(text) // 10, MOST_HELD_OUT)
    return text[:-held_out], text[-held_out:]


def train(client: pserver.Client, text: np.ndarray, args: argparse.Namespace) -> Model:
    torch.manual_seed(0)
    model = Model(None if args.no_table else ngram_table(client, args))
    parallel = nn.parallel.DistributedDataParallel(model)
    dense = torch.optim.Adam(model.parameters(), lr=args.lr)
    # With wait=False, a step's push goes on in the background. Like prefetch, that changes no bit.
    remote = [] if model.ngrams is None else [pserver.torch.Optimizer(client, model, wait=False)]
    settings = {name: getattr(args, name) for name in ("no_table", "rows", "batch", "lr", "table_lr")}
    settings |= {"ranks": client.world_size, "text": f"crc32 {zlib.crc32(text):08x}"}

    def save(step: int) -> None:
        if args.checkpoint and client.rank == 0:
            weights, buffer = dict(model.named_parameters()), io.BytesIO()
            torch.save([settings, step, weights, dense.state_dict()], buffer)
            client.save(args.checkpoint, extra=buffer.getvalue())

    def batch_for(step: int) -> Batch:
        # A batch depends on nothing but the step and the rank, so the step is the whole position in the data.
        starts = np.random.default_rng([step, client.rank]).integers(len(text) - CONTEXT, size=args.batch)
        return batch_at(text, starts, args.rows)

    done = 0
    resuming = args.checkpoint and (args.checkpoint / "manifest.json").exists()
    dist.barrier()  # Every rank looks before rank 0 saves.
    if resuming:
        with pserver.open_checkpoint(args.checkpoint) as checkpoint:
            saved, done, weights, state = torch.load(io.BytesIO(checkpoint.extra), weights_only=True)
        changes = [f"{key}={saved[key]}, not {now}" for key, now in settings.items() if saved[key] != now]
        if changes:
            sys.exit(f"{args.checkpoint} is of a run with {'; '.join(changes)}; name another --checkpoint")
        client.load(args.checkpoint)
        model.load_state_dict(weights)
        dense.load_state_dict(state)
        say(f"resuming at step {done}")
    elif model.ngrams is not None and model.ngrams.table.steps():
        sys.exit("an earlier run has trained table 'ngrams'; name its --checkpoint, or use new shards")
    else:
        save(0)  # The shards may outlive the trainers, so even the first steps need a point to rewind to.

    following, seconds = batch_for(done + 1), []
    for step in range(done + 1, args.steps + 1):
        started = time.perf_counter()
        batch, following = following, batch_for(step + 1)
        loss = parallel(batch)
        if model.ngrams is not None:
            # The ids come from the text alone, so the next step's rows can travel during this one.
            model.ngrams.prefetch(following.ngrams)
        loss.backward()
        for optimizer in [*remote, dense]:
            optimizer.step()
            optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        if step % args.save_every == 0 or step == args.steps:
            save(step)
            say(f"step {step}: loss {loss.item():.4f}")
    if seconds:
        say(f"median step {1000 * statistics.median(seconds):.2f} ms")
    return model


@torch.no_grad()
def held_out_loss(model: Model, text: np.ndarray, rows: int) -> float:
    starts = np.arange(0, len(text) - CONTEXT, CONTEXT)
    parts = [starts[first : first + 64] for first in range(0, len(starts), 64)]
    return sum(len(part) * model(batch_at(text, part, rows)).item() for part in parts) / len(starts)


@contextlib.contextmanager
def joined(args: argparse.Namespace) -> Iterator[pserver.Client]:
    """This rank's client, in a job with the other ranks. Without PSERVER_ADDRESSES, rank 0 starts a shard."""
    addresses: list[str | list[str] | None] = [os.environ.get("PSERVER_ADDRESSES")]
    if not addresses[0]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # That shard serves only this machine.
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        if not addresses[0] and dist.get_rank() == 0:
            flags = ["--disk-dir", str(args.disk_dir)] if args.tier == "disk" else []
            addresses[0] = stack.enter_context(pserver.LocalCluster(1, serve_args=flags)).addresses
        dist.broadcast_object_list(addresses)
        with pserver.connect(addresses[0], mode="sync") as client:
            yield client
        dist.barrier()  # The shard must stay until every rank has left it.
    dist.destroy_process_group()


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}, expected 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help=f"any file; its last tenth, up to {MOST_HELD_OUT:,} bytes, is held out")
    add("--checkpoint", type=Path, help="a folder to save to and resume from, which every rank can read")
    add("--save-every", type=positive, default=100, metavar="STEPS", help="also how often the loss is shown")
    add("--steps", type=positive, default=1000, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="windows per rank and step (default: %(default)s)")
    add("--lr", type=float, default=1e-3, help="the transformer's rate (default: %(default)s)")
    add("--table-lr", type=float, default=0.03, help="the table's rate (default: %(default)s)")
    add("--no-table", action="store_true", help="train the transformer alone")
    add("--rows", type=positive, default=1_000_000, help="the table's height (default: %(default)s)")
    add("--tier", choices=["memory", "disk"], default="memory", help="where the shards keep the rows")
    add("--disk-dir", type=Path, default="ngram-rows", help="for its own shard's (default: %(default)s)")
    args = parser.parse_args()
    text, held_out = read_text(args.text)
    try:
        with joined(args) as client:
            model = train(client, text, args)
            if client.rank == 0:
                say(f"held-out loss {held_out_loss(model, held_out, args.rows):.4f} nats per byte")
    except pserver.PServerError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
