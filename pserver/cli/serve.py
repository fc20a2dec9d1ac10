"""`pserver serve`."""

import argparse
import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

DEFAULT_PORT = 7100


def size(text: str) -> int:
    """Bytes, from a number with an optional K, M, G or T; these are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    count = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 16G")
    return count


def register(commands: Any) -> None:
    parser = commands.add_parser("serve", help="run one shard", description="Run one shard until SIGTERM.")
    add = parser.add_argument
    add("--shard", type=int, default=0, metavar="I", help="this shard's index, from 0 (default: 0)")
    add("--shards", type=int, default=1, metavar="N", help="how many shards the cluster has (default: 1)")
    add(
        "--listen", metavar="HOST:PORT", help=f"port 0 picks a free one (default: 127.0.0.1:{DEFAULT_PORT}+I)"
    )
    add("--data-dir", type=Path, metavar="DIR", help="keep a log and snapshots here, to survive a crash")
    add("--fsync", action="store_true", help="sync the log before each reply, to survive a power cut too")
    add(
        "--log-limit",
        type=size,
        metavar="SIZE",
        help="take a snapshot when the log is this large (default: 4 times the tables, at least 256M)",
    )
    add("--device", default="cpu", help="where rows live and steps run: cpu or cuda:K (default: cpu)")
    add(
        "--max-memory",
        type=size,
        metavar="SIZE",
        help="refuse new tables and rows past this (default: 80%% of the machine's or container's memory)",
    )
    add("--parent-fd", type=int, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver.shard.server import Settings, serve

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    args.listen = args.listen or f"127.0.0.1:{DEFAULT_PORT + args.shard}"
    serve(Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}))
    return 0
