"""The health and reflection services of gRPC."""

import logging
from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.grpc_options import SERVICE

logger = logging.getLogger("pserver.shard")


class StandardServices:
    """A source tree without their packages still serves."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._health: Any = None
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:
            logger.warning("this shard has no health service and no reflection: %s", error)
            return
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def report(self, standing: pb.Standing | None) -> None:
        """Without a standing, the shard is starting or stopping."""
        serves = standing is not None and standing.serves
        is_ready = serves or (standing is not None and standing.in_step)
        for name, is_well in (("liveness", True), ("", is_ready), (SERVICE, serves)) if self._health else ():
            await self._health.set(name, "SERVING" if is_well else "NOT_SERVING")
