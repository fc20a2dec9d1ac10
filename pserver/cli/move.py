"""`pserver move`."""

import argparse
import contextlib
import signal
import sys
from typing import Any

from pserver.cli import cluster_flags
from pserver_trainer.connect import parse_addresses
from pserver_trainer.transport.credentials import Credentials


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "move",
        help="take a running cluster to other shards",
        description="Copy a running cluster to empty shards of any number, and hand it over. Its clients follow by "
        "themselves. If the command is cut off, run it again.",
        epilog="The token and the TLS settings come from the usual variables, and must suit both lists.",
    )
    parser.add_argument("--from", dest="source", metavar="LIST", required=True, help="the cluster's shards")
    parser.add_argument(
        "--to",
        dest="target",
        metavar="LIST",
        required=True,
        help="the new shards, as the cluster's clients are to reach them",
    )
    cluster_flags.add_timeout(parser, 60.0)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    source, target, credentials = (
        parse_addresses(args.source),
        parse_addresses(args.target),
        Credentials.resolve(),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The mover then ends a pause before it exits.

    from pserver_trainer.move.running import Printed, move

    try:
        with contextlib.closing(Printed()) as progress:
            told = move(source, target, credentials, args.timeout, progress)
    except KeyboardInterrupt:
        print(
            "pserver: interrupted; keep both clusters up, and run the same command to finish", file=sys.stderr
        )
        raise
    print(f"the cluster is now at {','.join(told)}")
    if told != target:
        print("note: an earlier run gave those addresses, and clients that follow the move get no others")
    return 0
