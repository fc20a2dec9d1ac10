"""The health and reflection services of gRPC."""

import logging
from collections.abc import Callable
from typing import Any

import grpc

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.grpc_options import SERVICE

logger = logging.getLogger("pserver.shard")


class StandardServices:
    """A source tree without their packages still serves."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._health: Any = None
        self._standing: Callable[[], pb.Standing] = pb.Standing
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:
            logger.warning("this shard has no health service and no reflection: %s", error)
            return
        self._health = health.aio.HealthServicer()
        self._check_as_last_set, self._health.Check = self._health.Check, self._check
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def follow(self, standing: Callable[[], pb.Standing] | None) -> None:
        """Take the shard's health from `standing`. Without one, the shard is starting or stopping."""
        self._standing = standing or pb.Standing
        await self.refresh()

    async def refresh(self) -> None:
        """Read the standing again, and tell those who watch the shard's health."""
        standing = self._standing()
        states = {"liveness": True, "": standing.serves or standing.in_step, SERVICE: standing.serves}
        for name, is_well in states.items() if self._health else ():
            await self._health.set(name, "SERVING" if is_well else "NOT_SERVING")

    async def _check(self, request: Any, context: Any) -> Any:
        """A check must not contradict what `pserver status` has just shown."""
        await self.refresh()
        return await self._check_as_last_set(request, context)
