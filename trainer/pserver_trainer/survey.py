"""Asks each shard once how it stands, for `pserver status` and `pserver health`. It loads no kernels."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import copies_of
from pserver_proto.errors import ShardUnavailable
from pserver_proto.jobs import is_running
from pserver_proto.tables.spec import TableSpec

from .protocol.shards import decided
from .protocol.tables import sections_of
from .standings import GREET, call_method, claim_of, describe_standing, why_failed, why_no_pair
from .transport.credentials import Credentials

_UNBOUNDED_ROOM = 2**61
"""A shard whose writes take neither memory nor disk reports more room than this."""


def is_serving(address: str, timeout: float) -> bool:
    """The answer of a shard's health service."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    credentials = Credentials.resolve()
    with credentials.channel(address) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            raise ShardUnavailable(f"{address}: {why_failed(address, credentials, error, timeout)}") from None
    return bool(reply.status == reply.SERVING)


def reports(addresses: Sequence[str], timeout: float) -> Iterator[dict[str, Any]]:
    """A new report on the cluster whenever one is taken, in the form of `pserver status --json`."""
    credentials = Credentials.resolve()
    shards = [copies_of(address) for address in addresses]
    with contextlib.ExitStack() as stack:
        calls = {
            copy: call_method(stack.enter_context(credentials.channel(copy)))
            for copy in itertools.chain(*shards)
        }

        def start(request: pb.Request) -> dict[str, Any]:
            options = {"timeout": timeout, "metadata": credentials.metadata}
            return {copy: call.future(request, **options) for copy, call in calls.items()}

        def outcome(copy: str, call: Any) -> pb.Reply | str:
            return why_failed(copy, credentials, call, timeout) if call.exception() else call.result()

        while True:
            described, greeted = start(pb.Request(describe=pb.Describe())), start(GREET)
            greetings = {copy: outcome(copy, call) for copy, call in greeted.items()}
            serving = [
                max(copies, key=lambda copy: claim_of(_standing(greetings[copy]))) for copies in shards
            ]
            report = _summarize(addresses, [outcome(copy, described[copy]) for copy in serving])
            for entry, copies in zip(report["shards"], shards, strict=True):
                _add_copies(entry, {copy: greetings[copy] for copy in copies})
            yield report


def _standing(greeting: pb.Reply | str) -> pb.Standing | None:
    return None if isinstance(greeting, str) else greeting.standing


def _add_copies(entry: dict[str, Any], greetings: Mapping[str, pb.Reply | str]) -> None:
    """A shard that has never had a standby lists none."""
    standings = {copy: each.standing for copy, each in greetings.items() if not isinstance(each, str)}
    is_paired = len(greetings) > 1 or any(
        each.role or each.pairing.other_address for each in standings.values()
    )
    absent = dict.fromkeys(describe_standing(pb.Standing()))
    entry["copies"] = [
        {"address": copy}
        | (absent | {"problem": each} if isinstance(each, str) else describe_standing(each.standing))
        for copy, each in greetings.items()
        if is_paired
    ]
    if len(greetings) > 1:
        answers = list(standings.values())
        entry["problem"] = why_no_pair(answers) or entry["problem"] or _weakness(answers)


def _weakness(standings: Sequence[pb.Standing]) -> str | None:
    """Why a shard that serves, and is listed with two copies, might not survive the loss of one."""
    primary, *others = sorted(standings, key=claim_of, reverse=True) or [pb.Standing()]
    if primary.in_step and not any(other.copy == primary.pairing.standby for other in others):
        return (
            f"it serves, but its standby, {primary.pairing.other_address}, is not listed or cannot be reached"
        )
    if any(other.serves for other in others):
        return "it serves, but its other copy is a primary too; start that one with --standby-of"
    if not (others and all(each.in_step for each in standings)):
        return "it serves, but has no standby in step"
    return "it serves, but a copy has a problem" if any(each.problem for each in standings) else None


def _shard(index: int, address: str, answers: Sequence[pb.Reply | str]) -> dict[str, Any]:
    answer = answers[index]
    entry: dict[str, Any] = {
        "shard": index,
        "address": address,
        "device": None,
        "durable": None,
        "bytes": None,
        "room": None,
        "leases": None,
        "views": None,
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
    return entry | {
        "device": info.device,
        "durable": info.durable,
        "bytes": size,
        "room": answer.room if answer.room < _UNBOUNDED_ROOM else None,
        "leases": info.leases,
        "views": info.views,
        "problem": problem,
    }


def _table(found: Mapping[int, pb.TableInfo], shards: int) -> dict[str, Any]:
    sections = list(found.values())
    spec = TableSpec.from_message(sections[0].spec)
    rows = [section.rows for section in sections]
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
        "storage_dtype": spec.storage_dtype,
        "tier": spec.tier,
        "disk": _disk([section.disk for section in sections]) if spec.on_disk else None,
    }


def _disk(uses: Sequence[pb.DiskUse]) -> dict[str, Any]:
    names = [field.name for field in pb.DiskUse.DESCRIPTOR.fields]
    totals = {name: sum(getattr(use, name) for use in uses) for name in names}
    pulled = totals["hits"] + totals["misses"]
    return totals | {"hit_rate": totals["hits"] / pulled if pulled else None}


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


def _summarize(addresses: Sequence[str], answers: Sequence[pb.Reply | str]) -> dict[str, Any]:
    """`answers` holds each shard's reply to Describe, or why there is none."""
    replies = [answer for answer in answers if not isinstance(answer, str)]
    infos = [reply.info for reply in replies]
    names = sorted({table.spec.name for info in infos for table in info.tables})
    return {
        "shards": [_shard(index, address, answers) for index, address in enumerate(addresses)],
        "tables": [_table(sections_of(infos, name), len(addresses)) for name in names],
        "job": _job(replies, len(addresses)),
    }
