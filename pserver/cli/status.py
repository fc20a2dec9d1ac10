"""`pserver status` and `pserver health`. They change nothing, and load no kernels."""

import argparse
import json
import sys
import time
from typing import Any

from pserver.cli import cluster_flags
from pserver.cli.columns import columns
from pserver_proto.checks import copies_of
from pserver_proto.errors import PServerError
from pserver_proto.limits import size_text
from pserver_trainer.connect import parse_addresses

_WATCH_SECONDS = 1.0


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "status",
        help="show shards, tables and the running job",
        description="Show shards, tables and the running job. The exit status is 1 if a shard has a problem.",
    )
    cluster_flags.add_addresses(parser)
    parser.add_argument("--watch", action="store_true", help="show it again every second")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.set_defaults(run=run_status)
    health = commands.add_parser(
        "health",
        help="exit with 0 if a shard is serving",
        description="Exit with 0 if a shard is serving or is a standby in step, and otherwise with 1.",
    )
    health.add_argument("address", metavar="HOST:PORT", help="one shard")
    health.set_defaults(run=run_health)
    for each in (parser, health):
        cluster_flags.add_timeout(each, 3.0)


def run_health(args: argparse.Namespace) -> int:
    from pserver_trainer.survey import is_serving

    listed = [copy for address in parse_addresses(args.address) for copy in copies_of(address)]
    if len(listed) > 1:
        raise ValueError(f"health takes one shard, not {len(listed)}; `pserver status` asks several")
    serving = is_serving(listed[0], args.timeout)
    print(("serving" if serving else "not serving") + _role(listed[0], args.timeout))
    return 0 if serving else 1


def _role(address: str, timeout: float) -> str:
    """Health needs no token. With one, a copy of a pair says more."""
    from pserver_trainer.standings import describe_standing, standing_of
    from pserver_trainer.transport.credentials import Credentials

    try:
        standing = standing_of(address, Credentials.resolve(), timeout)
    except (PServerError, ValueError, OSError):
        return ""
    if not (standing.role or standing.pairing.other_address):
        return ""
    text = ": {role}, epoch {epoch}, lag {lag}".format_map(describe_standing(standing))
    return f"{text}; {standing.problem}" if standing.problem else text


def run_status(args: argparse.Namespace) -> int:
    from pserver_trainer.survey import reports

    clear = "\033[H\033[J" if args.watch and not args.json and sys.stdout.isatty() else ""
    for report in reports(cluster_flags.addresses(args), args.timeout):
        print(clear + (json.dumps(report) if args.json else render(report)), flush=True)
        if not args.watch:
            break
        time.sleep(_WATCH_SECONDS)
    return 1 if any(shard["problem"] for shard in report["shards"]) else 0


def _state(shard: dict[str, Any]) -> str:
    views = f", {shard['views']} view{'s' * (shard['views'] != 1)} open" if shard["views"] else ""
    return shard["problem"] or f"ok{views}{', but writes are held' if shard['leases'] else ''}"


def _dtype(table: dict[str, Any]) -> str:
    return f"{table['dtype']} as {table['storage_dtype']}" if table["storage_dtype"] else str(table["dtype"])


def _disk_line(name: str, use: dict[str, Any]) -> list[Any]:
    rate = None if use["hit_rate"] is None else f"{use['hit_rate']:.1%}"
    return [name, use["rows"], size_text(use["file_bytes"]), size_text(use["cached_bytes"]), rate]


def _copy_line(shard: dict[str, Any], copy: dict[str, Any]) -> list[Any]:
    behind = "no standby in step" if copy["role"] == "primary" else "not in step"
    state = copy["problem"] or ("in step" if copy["in_step"] else behind)
    return [shard["shard"], copy["address"], copy["role"], copy["epoch"], copy["lag"], state]


def render(report: dict[str, Any]) -> str:
    shards = [
        [
            s["shard"],
            s["address"],
            s["device"],
            {True: "yes", False: "no"}.get(s["durable"]),
            None if s["bytes"] is None else size_text(s["bytes"]),
            None if s["room"] is None else size_text(s["room"]),
            _state(s),
        ]
        for s in report["shards"]
    ]
    keys = ["name", "height", "dim", "dtype", "optimizer", "steps", "rows", "skew"]
    tables = [
        [*((table | {"dtype": _dtype(table)})[key] for key in keys), size_text(table["bytes"])]
        for table in report["tables"]
    ]
    lines = [*columns([["shard", "address", "device", "durable", "memory", "room", "state"], *shards])]
    if copies := [_copy_line(shard, copy) for shard in report["shards"] for copy in shard["copies"]]:
        lines += ["", *columns([["shard", "copy", "role", "epoch", "lag", "state"], *copies])]
    if tables:
        lines += ["", *columns([["table", *keys[1:], "memory"], *tables])]
    elif not any(shard["problem"] for shard in report["shards"]):
        lines += ["", "no tables"]
    if on_disk := [_disk_line(table["name"], table["disk"]) for table in report["tables"] if table["disk"]]:
        lines += ["", *columns([["table", "rows on disk", "disk", "cache", "hit rate"], *on_disk])]
    if job := report["job"]:
        waiting = (
            f", waiting for rank {', '.join(map(str, job['waiting_for']))}" if job["waiting_for"] else ""
        )
        state = waiting if job["running"] else ", finished"
        name = repr(job["name"]) if job["name"] else "(unnamed)"
        lines += ["", f"job {name}: {job['world_size']} ranks, step {job['step']}{state}"]
    return "\n".join(lines)
