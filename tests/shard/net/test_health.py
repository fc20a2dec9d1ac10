"""The health service on a real gRPC server, with a standing that the test changes."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pserver.shard.net.copy_host import CopyHost
from pserver.shard.net.standard_services import StandardServices
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.grpc_options import CLIENT_OPTIONS, SERVICE

SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture
async def served():
    server = grpc.aio.server()
    services, port = StandardServices(server), server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CLIENT_OPTIONS) as channel:
        yield services, health_pb2_grpc.HealthStub(channel)
    await server.stop(None)


async def serving(stub):
    requests = [health_pb2.HealthCheckRequest(service=name) for name in ("liveness", "", SERVICE)]
    return [request.service for request in requests if (await stub.Check(request)).status == SERVING]


async def test_a_check_answers_from_the_standing_of_that_moment(served):
    (services, stub), standing = served, pb.Standing()
    await services.follow(lambda: standing)
    assert await serving(stub) == ["liveness"]
    standing.in_step = True
    assert await serving(stub) == ["liveness", ""]
    standing.serves = True
    assert await serving(stub) == ["liveness", "", SERVICE]


async def test_a_watcher_is_told_of_changes_and_a_stopping_shard_stays_unready(served):
    (services, stub), standing = served, pb.Standing()
    await services.follow(lambda: standing)
    watch = stub.Watch(health_pb2.HealthCheckRequest())
    assert (await watch.read()).status != SERVING
    standing.serves = True
    await services.refresh()
    assert (await watch.read()).status == SERVING
    await services.follow(None)
    assert (await watch.read()).status != SERVING
    assert await serving(stub) == ["liveness"]


async def test_a_watcher_is_not_left_with_a_passing_state_that_only_a_check_has_seen(served):
    (services, stub), standing = served, pb.Standing(serves=True)
    host = CopyHost(None, None, None, None, services.refresh)
    await services.follow(lambda: standing)
    await host.report(standing)
    standing.serves = False
    assert await serving(stub) == ["liveness"]
    standing.serves = True
    await host.report(standing)
    assert (await stub.Watch(health_pb2.HealthCheckRequest()).read()).status == SERVING
