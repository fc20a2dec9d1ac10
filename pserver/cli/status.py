"""`pserver status` and `pserver health`. They change nothing, and load no kernels."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pserver.cli import cluster_flags
from pserver_proto import shard_pb2 as pb
from pserver_proto.jobs import is_running
from pserver_proto.limits import size_text
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.grpc_options import SERVICE
from pserver_trainer.connect import parse_addresses
from pserver_trainer.protocol.shards import decided
from pserver_trainer.protocol.tables import sections_of
from pserver_trainer.transport.credentials import Credentials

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
        description="Exit with 0 if a shard is serving, and with 1 if it is starting, recovering or away.",
    )
    health.add_argument("address", metavar="HOST:PORT", help="one shard")
    health.set_defaults(run=run_health)
    for each in (parser, health):
        cluster_flags.add_timeout(each, 3.0)


def _reason(error: Any, timeout: float) -> str:
    """Why a call failed, without gRPC's account of its attempts."""
    if error.code().name == "DEADLINE_EXCEEDED":
        return f"no answer in {timeout:g} s"
    details: str = error.details() or "no answer"
    return "connection refused; is it running?" if "Connection refused" in details else details


def run_health(args: argparse.Namespace) -> int:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    listed = parse_addresses(args.address)
    if len(listed) > 1:
        raise ValueError(f"health takes one shard, not {len(listed)}; `pserver status` asks several")
    with Credentials.resolve().channel(listed[0]) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=args.timeout)
        except grpc.RpcError as error:
            raise ValueError(f"{args.address}: {_reason(error, args.timeout)}") from None
    serving = reply.status == reply.SERVING
    print("serving" if serving else "not serving")
    return 0 if serving else 1


def run_status(args: argparse.Namespace) -> int:
    addresses, credentials = cluster_flags.addresses(args), Credentials.resolve()
    with contextlib.ExitStack() as stack:
        calls = [
            stack.enter_context(credentials.channel(address)).unary_unary(
                f"/{SERVICE}/Call", pb.Request.SerializeToString, pb.Reply.FromString
            )
            for address in addresses
        ]
        while True:
            request = pb.Request(describe=pb.Describe())
            asked = [
                call.future(request, timeout=args.timeout, metadata=credentials.metadata) for call in calls
            ]
            report = summarize(
                addresses,
                [_reason(each, args.timeout) if each.exception() else each.result() for each in asked],
            )
            clear = "\033[H\033[J" if args.watch and not args.json and sys.stdout.isatty() else ""
            print(clear + (json.dumps(report) if args.json else render(report)), flush=True)
            if not args.watch:
                return 1 if any(shard["problem"] for shard in report["shards"]) else 0
            time.sleep(_WATCH_SECONDS)


def _shard(index: int, address: str, answers: Sequence[pb.Reply | str]) -> dict[str, Any]:
    answer = answers[index]
    entry: dict[str, Any] = {
        "shard": index,
        "address": address,
        "device": None,
        "durable": None,
        "bytes": None,
    }
    if isinstance(answer, str) or answer.HasField("failure"):
        return entry | {"problem": answer if isinstance(answer, str) else answer.failure.message}
    info, problem = answer.info, None
    clusters = [other.info.cluster for other in answers if not isinstance(other, str)]
    if (info.index, info.shards) != (index, len(answers)):
        problem = f"it is shard {info.index} of {info.shards}; list every shard, in order"
    elif any(len(cluster) > index and cluster[index] != info.lineage for cluster in clusters):
        problem = "it has come back without its tables"
    elif info.needs_load or any(table.load for table in info.tables):
        problem = "a load has not finished"
    size = sum(table.bytes for table in info.tables)
    return entry | {"device": info.device, "durable": info.durable, "bytes": size, "problem": problem}


def _table(found: Mapping[int, pb.TableInfo], shards: int) -> dict[str, Any]:
    sections = list(found.values())
    spec, rows = TableSpec.from_message(sections[0].spec), [section.rows for section in sections]
    return {
        "name": spec.name,
        "height": spec.height,
        "dim": spec.dim,
        "dtype": spec.dtype.name,
        "optimizer": type(spec.optimizer).__name__,
        "steps": max(section.steps for section in sections),
        "rows": sum(rows),
        "rows_by_shard": [found[shard].rows if shard in found else None for shard in range(shards)],
        "skew": round(max(rows) * len(rows) / sum(rows), 3) if sum(rows) else 1.0,
        "bytes": sum(section.bytes for section in sections),
    }


def _job(replies: Sequence[pb.Reply], shards: int) -> dict[str, Any] | None:
    job = max(
        (reply.info.job for reply in replies), key=lambda each: (each.run, each.round), default=pb.Job()
    )
    if not job.members:
        return None
    rounds = [reply.round for reply in replies]
    commit = decided(rounds) if len(rounds) == shards else None
    return {
        "name": job.name or None,
        "world_size": len(job.members),
        "step": job.step if commit is None else commit.step,
        "running": is_running(job),
        "waiting_for": sorted({rank for state in rounds for rank in state.waiting_for}),
        "left": [rank for rank, member in enumerate(job.members) if member.left],
    }


def summarize(addresses: Sequence[str], answers: Sequence[pb.Reply | str]) -> dict[str, Any]:
    """`answers` holds each shard's reply to Describe, or why there is none."""
    replies = [answer for answer in answers if not isinstance(answer, str)]
    infos = [reply.info for reply in replies]
    names = sorted({table.spec.name for info in infos for table in info.tables})
    return {
        "shards": [_shard(index, address, answers) for index, address in enumerate(addresses)],
        "tables": [_table(sections_of(infos, name), len(addresses)) for name in names],
        "job": _job(replies, len(addresses)),
    }


def _columns(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def render(report: dict[str, Any]) -> str:
    shards = [
        [
            s["shard"],
            s["address"],
            s["device"],
            {True: "yes", False: "no"}.get(s["durable"]),
            None if s["bytes"] is None else size_text(s["bytes"]),
            s["problem"] or "ok",
        ]
        for s in report["shards"]
    ]
    keys = ["name", "height", "dim", "dtype", "optimizer", "steps", "rows", "skew"]
    tables = [[*(table[key] for key in keys), size_text(table["bytes"])] for table in report["tables"]]
    lines = [*_columns([["shard", "address", "device", "durable", "memory", "state"], *shards])]
    if tables:
        lines += ["", *_columns([["table", *keys[1:], "memory"], *tables])]
    elif not any(shard["problem"] for shard in report["shards"]):
        lines += ["", "no tables"]
    if job := report["job"]:
        waiting = (
            f", waiting for rank {', '.join(map(str, job['waiting_for']))}" if job["waiting_for"] else ""
        )
        state = waiting if job["running"] else ", finished"
        name = repr(job["name"]) if job["name"] else "(unnamed)"
        lines += ["", f"job {name}: {job['world_size']} ranks, step {job['step']}{state}"]
    return "\n".join(lines)
