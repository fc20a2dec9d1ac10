"""Asks one copy of a shard how it stands, or promotes it. It loads no kernels."""

from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable, from_failure
from pserver_proto.wire.grpc_options import SERVICE

from .transport.credentials import Credentials
from .transport.diagnosis import diagnose

GREET = pb.Request(greet=pb.Greet())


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
