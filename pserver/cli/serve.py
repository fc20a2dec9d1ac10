"""`pserver serve`."""

import argparse
import dataclasses
import datetime
import functools
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pserver.shard.config import Config
    from pserver_trainer.transport.caller import Caller

DEFAULT_PORT = 7100
_SWITCH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def size(text: str) -> int:
    """Bytes, from a number with an optional K, M, G or T; these are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    count = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 16G")
    return count


# Each flag's type, placeholder, default and help.
_FLAGS: dict[str, tuple[Any, str, Any, str]] = {
    "shard": (int, "I", 0, "this shard's index, from 0 (default: 0)"),
    "shards": (int, "N", 1, "how many shards the cluster has (default: 1)"),
    "listen": (str, "HOST:PORT", None, f"port 0 picks a free one (default: 127.0.0.1:{DEFAULT_PORT}+I)"),
    "direct_port": (
        int,
        "PORT",
        None,
        "also offer plain TCP here, which is faster than gRPC; 0 picks a port",
    ),
    "data_dir": (
        Path,
        "DIR",
        None,
        "keep a log and snapshots here, to survive a crash; one folder per shard",
    ),
    "fsync": (bool, "", False, "sync the log before each reply, to survive a power cut too"),
    "log_limit": (
        size,
        "SIZE",
        None,
        "snapshot at this log size (default: 4 times the tables, at least 256M)",
    ),
    "standby_of": (str, "HOST:PORT", None, "copy that shard and keep in step with it, ready to take over"),
    "arbiter": (
        str,
        "URL",
        None,
        "etcd://HOST:PORT/KEY or kubernetes:LEASE; lets either copy go on alone without an operator",
    ),
    "advertise": (str, "HOST:PORT", None, "where the other copy can reach this one (default: from --listen)"),
    "failover_after": (
        float,
        "SECONDS",
        3.0,
        "silence after which the other copy counts as lost (default: 3)",
    ),
    "checkpoint_root": (str, "URL", None, "below this folder or URL, the shard saves and loads its own rows"),
    "disk_dir": (Path, "DIR", None, "working space for the rows of tables with tier='disk'"),
    "cache_memory": (
        size,
        "SIZE",
        None,
        "the part of --max-memory that caches those rows (default: a quarter, at most 1G)",
    ),
    "device": (str, "DEVICE", "cpu", "where rows live and steps run: cpu or cuda:K (default: cpu)"),
    "threads": (int, "N", None, "threads for one large operation (default: this shard's share of the cores)"),
    "max_memory": (size, "SIZE", None, "refuse new tables and rows past this (default: 80%% of the memory)"),
    "max_pending": (
        size,
        "SIZE",
        None,
        "bound on transfers under way, and so on each (default: half the memory)",
    ),
    "token_file": (Path, "FILE", None, "holds the read-write token; or set PSERVER_TOKEN"),
    "read_token_file": (Path, "FILE", None, "holds a read-only token; or set PSERVER_READ_TOKEN"),
    "tls_cert": (Path, "FILE", None, "serve TLS with this PEM certificate chain"),
    "tls_key": (Path, "FILE", None, "the certificate's private key"),
    "tls_client_ca": (Path, "FILE", None, "require client certificates signed by this authority"),
    "insecure": (bool, "", False, "allow listening beyond loopback with no token and no client certificates"),
    "metrics": (str, "HOST:PORT", None, "serve Prometheus metrics over HTTP here"),
    "log_format": (str, "FORMAT", "text", "text or json (default: text)"),
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="run one shard",
        description="Run one shard until SIGTERM or Ctrl-C. It prints one line when it is ready.",
        epilog="Each flag can be set in the environment: --data-dir is PSERVER_DATA_DIR, --fsync is PSERVER_FSYNC=1.",
    )
    for name, (kind, placeholder, _, text) in _FLAGS.items():
        how = (
            {"action": "store_const", "const": True}
            if kind is bool
            else {"type": kind, "metavar": placeholder}
        )
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, **how)
    parser.add_argument("--parent-fd", type=int, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def _setting(args: argparse.Namespace, name: str) -> Any:
    kind, _, default, _ = _FLAGS[name]
    variable = f"PSERVER_{name.upper()}"
    given, text = getattr(args, name), os.environ.get(variable)
    if given is not None or not text:
        return default if given is None else given
    try:
        return _SWITCH[text.lower()] if kind is bool else kind(text)
    except (ValueError, KeyError, argparse.ArgumentTypeError):
        expected = {bool: "1 or 0", int: "a whole number", float: "a number"}.get(
            kind, "a size such as 512M or 16G"
        )
        raise ValueError(f"{variable} is {text!r}, expected {expected}") from None


class _JsonLines(logging.Formatter):
    """A log format with one JSON object per line."""

    def __init__(self, shard: int) -> None:
        super().__init__()
        self._shard = shard

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(
            timespec="milliseconds"
        )
        entry = {
            "time": time,
            "level": record.levelname,
            "shard": self._shard,
            "message": super().format(record),
        }
        return json.dumps(entry)


def run(args: argparse.Namespace) -> int:
    values = {name: _setting(args, name) for name in _FLAGS} | {"parent_fd": args.parent_fd}
    values["listen"] = values["listen"] or f"127.0.0.1:{DEFAULT_PORT + values['shard']}"
    if values["log_format"] not in ("text", "json"):
        raise ValueError(f"--log-format is {values['log_format']!r}, expected text or json")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if values["log_format"] == "json":
        logging.root.handlers[0].setFormatter(_JsonLines(values["shard"]))

    from pserver.shard.config import Config
    from pserver.shard.server import serve

    config = Config(**{field.name: values[field.name] for field in dataclasses.fields(Config)})
    if sys.stderr.isatty():
        logging.getLogger("pserver").info("starting; a first start compiles the kernels, and takes longer")
    serve(config, functools.partial(_new_caller, config))
    return 0


def _new_caller(config: "Config") -> "Caller":
    """A copy reaches the other as a client would, with the shard's own token. Most shards never need one."""
    from pserver_proto.wire.tokens import find_token
    from pserver_trainer.transport.caller import Caller
    from pserver_trainer.transport.credentials import Credentials

    token = find_token(config.token_file, "PSERVER_TOKEN")
    return Caller(Credentials.resolve(token, tls=bool(config.tls_cert)))
