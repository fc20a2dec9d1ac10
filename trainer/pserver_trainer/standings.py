"""Asks the copies of a shard how they stand, or promotes one. It loads no kernels."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import copies_of
from pserver_proto.errors import ClusterMismatch, ShardUnavailable, from_failure
from pserver_proto.wire.grpc_options import SERVICE

from .transport import fork_gate
from .transport.credentials import Credentials
from .transport.diagnosis import diagnose

GREET = pb.Request(greet=pb.Greet())
_LOOK_SECONDS = 1.0


def call_method(channel: grpc.Channel) -> Any:
    return channel.unary_unary(f"/{SERVICE}/Call", pb.Request.SerializeToString, pb.Reply.FromString)


def why_failed(address: str, credentials: Credentials, error: Any, timeout: float) -> str:
    """Why a call failed, without gRPC's account of its attempts."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no answer in {timeout:g} s"
    unavailable = error.code() == grpc.StatusCode.UNAVAILABLE
    cause = diagnose(address, tls=credentials.tls) if unavailable else None
    return cause or str(error.details() or "no answer")


def standing_of(address: str, credentials: Credentials, timeout: float) -> pb.Standing:
    return _ask(address, GREET, credentials, timeout)


def standings_of(copies: Iterable[str], credentials: Credentials) -> dict[str, pb.Standing]:
    """Those of the copies that answer at once."""
    options = {"timeout": _LOOK_SECONDS, "metadata": credentials.metadata}
    with contextlib.ExitStack() as stack:
        fork_gate.enter()
        stack.callback(fork_gate.leave)
        channels = {copy: stack.enter_context(credentials.channel(copy)) for copy in copies}
        calls = {copy: call_method(channel).future(GREET, **options) for copy, channel in channels.items()}
        replies = {copy: call.result() for copy, call in calls.items() if not call.exception()}
    return {copy: reply.standing for copy, reply in replies.items() if reply.HasField("standing")}


def _may_serve_data(standing: pb.Standing) -> bool:
    return standing.has_data and standing.role != pb.Standing.JOINING


def why_no_pair(standings: Sequence[pb.Standing]) -> str:
    """Why the two processes that are listed as one shard's copies cannot be that, if their greetings show it."""
    if len({each.pairing.lineage for each in standings if _may_serve_data(each)}) > 1:
        return (
            "its copies hold different data; empty the one that you can spare, and start it with --standby-of"
        )
    # An empty process in the place of an earlier copy is about to be greeted, and then joins.
    known = {each.pairing.other_address for each in standings}
    if len({each.copy for each in standings if each.serves and each.address not in known}) > 1:
        empty = next((each.address for each in reversed(standings) if not each.has_data), "one of them")
        return f"both its copies are primaries; start {empty} with --standby-of"
    return ""


def first_copies(addresses: Sequence[str], credentials: Credentials) -> dict[str, str]:
    """For each shard with two copies, the one to try first. Otherwise their order might choose between two shards."""
    pairs = {address: copies_of(address) for address in addresses if len(copies_of(address)) > 1}
    found = standings_of([copy for copies in pairs.values() for copy in copies], credentials)
    first = {}
    for address, copies in pairs.items():
        if problem := why_no_pair([found[copy] for copy in copies if copy in found]):
            raise ClusterMismatch(f"shard {addresses.index(address)} ({address}): {problem}")
        first[address] = max(copies, key=lambda copy: claim_of(found.get(copy)))
    return first


def claim_of(standing: pb.Standing | None) -> tuple[bool, bool, bool, int]:
    """Of a shard's copies, the one for which this is greatest speaks for the shard."""
    if standing is None:
        return False, False, False, 0
    return True, _may_serve_data(standing), standing.serves, standing.pairing.epoch


def promote(address: str, credentials: Credentials, timeout: float, *, empty: bool = False) -> pb.Standing:
    return _ask(address, pb.Request(promote=pb.Promote(empty=empty)), credentials, timeout)


def _ask(address: str, request: pb.Request, credentials: Credentials, timeout: float) -> pb.Standing:
    with credentials.channel(address) as channel:
        try:
            reply: pb.Reply = call_method(channel)(request, timeout=timeout, metadata=credentials.metadata)
        except grpc.RpcError as error:
            raise ShardUnavailable(f"{address}: {why_failed(address, credentials, error, timeout)}") from None
    if reply.HasField("failure"):
        raise from_failure(reply.failure, address)
    if not reply.HasField("standing"):
        raise ShardUnavailable(f"{address} runs a version of pserver that has no standbys")
    return reply.standing


def describe_standing(standing: pb.Standing) -> dict[str, Any]:
    return {
        "role": pb.Standing.Role.Name(standing.role).lower(),
        "epoch": standing.pairing.epoch,
        "in_step": standing.in_step,
        "lag": standing.lag,
        "lag_seconds": round(standing.lag_seconds, 3),
        "problem": standing.problem or None,
    }
