"""`pserver promote`."""

import argparse
from typing import Any

from pserver.cli import cluster_flags
from pserver_proto.checks import split_address


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "promote",
        help="have one copy of a shard go on without the other",
        description="Have a standby take over, or a primary stop waiting for its standby. "
        "Without an arbiter, first make sure that the other copy has not been promoted.",
    )
    parser.add_argument("address", metavar="HOST:PORT", help="the copy that is to go on")
    parser.add_argument(
        "--empty", action="store_true", help="both copies' data is lost: start this one with no tables"
    )
    cluster_flags.add_timeout(parser, 30.0)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver_trainer.standings import promote
    from pserver_trainer.transport.credentials import Credentials

    split_address(args.address, "the copy to promote")
    standing = promote(args.address, Credentials.resolve(), args.timeout, empty=args.empty)
    company = (
        f"its standby is {standing.pairing.other_address}"
        if standing.pairing.standby
        else "it has no standby"
    )
    print(
        f"{args.address} is the primary of shard {standing.index} in epoch {standing.pairing.epoch}; {company}"
    )
    return 0
