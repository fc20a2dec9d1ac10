"""Helpers for tests that use real shards."""

import contextlib
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

import pserver
from pserver.launch.processes import PSERVER
from pserver_proto import shard_pb2 as pb
from pserver_proto.shard_pb2_grpc import ShardStub
from pserver_proto.wire.grpc_options import CLIENT_OPTIONS


def run_ranks(addresses, world_size, work, **options):
    """Run `work(client)` as each rank of a job, in threads, and return the results."""

    def rank(number):
        options.setdefault("step_timeout", 60)
        with pserver.connect(addresses, mode="sync", rank=number, world_size=world_size, **options) as client:
            return work(client)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(rank, range(world_size)))


def plain_table(client, name="t", **spec):
    """Zeros under SGD at a rate of 1, so that a row is minus the sum of its gradients."""
    return client.table(
        name, **{"height": 12, "dim": 1, "optimizer": pserver.SGD(1), "init": pserver.Zeros()} | spec
    )


def column(table):
    return table.to_dense()[:, 0].tolist()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return result


def free_address():
    """An address that stays free for the caller's server, though other tests run at the same time.

    Its port is below those that the system hands out. A closed connection lingers on it for a minute, which
    keeps other callers away, but not a server, since servers set SO_REUSEADDR.
    """
    for port in random.Random().sample(range(20_000, 30_000), 20):
        with contextlib.suppress(OSError), socket.socket() as listener:
            listener.bind(("127.0.0.1", port))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.listen()
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
            return f"127.0.0.1:{port}"
    raise AssertionError("there is no free port")


def command(*arguments, **options):
    return subprocess.run(
        [*PSERVER, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def stub(address):
    """The generated stub, as any gRPC client would have it."""
    return ShardStub(grpc.insecure_channel(address, CLIENT_OPTIONS))


def raw_rows(ids, values, table="t", **fields):
    """A Rows message and its payload, put together without the client's codec."""
    ids, values = np.array(ids, "<i8"), np.asarray(values)
    number = pb.FLOAT32 if values.real.dtype == np.float32 else pb.FLOAT64
    found = {"count": len(ids), "values_at": ids.nbytes, "dim": values.shape[1], "number": number}
    return pb.Rows(
        table=table, complex=values.dtype.kind == "c", **found | fields
    ), ids.tobytes() + values.tobytes()
