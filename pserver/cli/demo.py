"""`pserver demo`."""

from __future__ import annotations

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a small model, kill a shard half-way, and get the same bits",
        description="Train on a generated graph with 2 shards and 2 trainers. Then train again, kill a "
        "shard half-way, and compare the two results bit for bit.",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver.launch.job import second_rank
    from pserver.models.demo import demonstrate

    return demonstrate(second_rank)
