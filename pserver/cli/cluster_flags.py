"""The flags of the commands that talk to running shards."""

import argparse
import contextlib
import os
from typing import Any

from pserver_trainer.connect import parse_addresses

# gRPC takes a much longer deadline for one that has passed.
_MAX_SECONDS = 1e9


def add_addresses(parser_or_group: Any) -> None:
    parser_or_group.add_argument(
        "--addresses",
        metavar="LIST",
        help="HOST:PORT of each shard, in order, with commas between (default: PSERVER_ADDRESSES)",
    )


def add_timeout(parser: argparse.ArgumentParser, default: float) -> None:
    text = f"how long to wait for a shard (default: {default:g})"
    parser.add_argument("--timeout", type=seconds, default=default, metavar="SECONDS", help=text)


def addresses(args: argparse.Namespace) -> list[str]:
    if not (args.addresses or os.environ.get("PSERVER_ADDRESSES")):
        raise ValueError("no shards were named; pass --addresses HOST:PORT,... or set PSERVER_ADDRESSES")
    return parse_addresses(args.addresses)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"found {text!r}, expected seconds, above 0 and at most {_MAX_SECONDS:g}"
    )
