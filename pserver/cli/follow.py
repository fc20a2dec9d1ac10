"""`pserver follow`."""

import argparse
import logging
import os
import signal
import sys
from typing import Any

from pserver.cli import cluster_flags
from pserver.cli.serve import size
from pserver_proto.wire.tokens import HEADER, find_token, header_value
from pserver_trainer.connect import parse_addresses
from pserver_trainer.transport.credentials import TLS, Credentials

_TLS_VARIABLES = [f"PSERVER_FROM_TLS_{name}" for name in ("CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")]


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "follow",
        help="keep a serving cluster at whole steps of a training one",
        description="Keep the serving shards of --addresses at whole steps of the training shards of --from, "
        "until SIGTERM or Ctrl-C.",
        epilog="The serving shards' token and TLS settings come from the usual variables. The source has its own: "
        f"PSERVER_FROM_TOKEN, PSERVER_FROM_TOKEN_FILE, {', '.join(_TLS_VARIABLES)}.",
    )
    parser.add_argument(
        "--from",
        dest="source",
        metavar="LIST",
        required=True,
        help="the training shards, which are only read",
    )
    cluster_flags.add_addresses(parser)
    parser.add_argument(
        "--from-token-file", metavar="FILE", help="holds the source's token; a read-only one is enough"
    )
    parser.add_argument(
        "--interval",
        type=cluster_flags.seconds,
        default=0.2,
        metavar="SECONDS",
        help="time from one poll to the next (default: 0.2)",
    )
    parser.add_argument(
        "--buffer",
        type=size,
        default="1G",
        metavar="SIZE",
        help="the most changes to apply while readers go on; past this, the tables are loaded (default: 1G)",
    )
    parser.add_argument("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics over HTTP here")
    parser.add_argument(
        "--takeover", action="store_true", help="write to shards whose tables or job are not a follower's"
    )
    cluster_flags.add_timeout(parser, 10.0)
    parser.set_defaults(run=run)


def _source_credentials(token_file: str | None) -> Credentials:
    """These never fall back on the serving shards' settings, whose read-write token the source must not see."""
    token = find_token(token_file or os.environ.get("PSERVER_FROM_TOKEN_FILE"), "PSERVER_FROM_TOKEN")
    settings = [os.environ.get(name) or None for name in _TLS_VARIABLES]
    return Credentials(
        () if token is None else ((HEADER, header_value(token)),), TLS(*settings) if any(settings) else None
    )


def run(args: argparse.Namespace) -> int:
    # Loading the kernels takes a while, and comes before the follower has its own handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    source, target = parse_addresses(args.source), cluster_flags.addresses(args)
    source_credentials, target_credentials = _source_credentials(args.from_token_file), Credentials.resolve()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    from pserver_trainer.follow.running import Settings, follow

    options = {name: getattr(args, name) for name in ("interval", "buffer", "timeout", "takeover", "metrics")}
    follow(Settings(source, source_credentials, target, target_credentials, **options))
    return 0
