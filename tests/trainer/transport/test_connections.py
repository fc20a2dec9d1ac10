"""Starting, stopping and reaching shards."""

import os
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver.launch.processes import PSERVER
from pserver_trainer.connection import connection_of
from pserver_trainer.transport import streams
from tests.support import column, command, free_address, plain_table


def test_a_trainer_may_start_first_and_a_shard_stops_cleanly_on_sigterm():
    address = free_address()
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(pserver.connect, address, timeout=200)
        time.sleep(0.3)
        assert not connecting.done()
        environment = os.environ | {"PSERVER_LISTEN": address}
        with subprocess.Popen(
            [*PSERVER, "serve"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as shard:
            try:
                client = connecting.result()
                assert plain_table(client).count() == 12
            finally:
                shard.terminate()
            output, errors = shard.communicate(timeout=60)
    client.close()
    assert (shard.returncode, output.decode(), errors) == (0, f"shard 0 of 1 listening on {address}\n", b"")


def test_a_port_in_use_is_refused_in_one_line(shared_cluster):
    address = shared_cluster(1)[0]
    done = command("serve", "--listen", address)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_a_wrong_shard_list_is_refused(shared_cluster):
    one, two = shared_cluster(2)
    for addresses in ([two, one], [one], [one, one], [one, two, two]):
        with pytest.raises(pserver.ClusterMismatch, match=r"is shard \d of 2, but is listed as shard"):
            pserver.connect(addresses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"addresses": None}, "PSERVER_ADDRESSES"),
        ({"addresses": "localhost"}, "expected HOST:PORT"),
        ({"mode": "both"}, "mode is 'both'"),
        ({"rank": 1}, "need mode='sync'"),
        ({"job": "mine"}, "need mode='sync'"),
        ({"mode": "sync", "world_size": 2}, "there is no rank"),
        ({"mode": "sync", "rank": 2, "world_size": 2}, "rank is 2"),
        ({"mode": "sync", "job": "a\nb"}, "printable"),
        ({"timeout": 0}, "timeout is 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pserver.connect(**{"addresses": "127.0.0.1:1"} | options)


def test_defaults_come_from_the_environment(shared_cluster, monkeypatch):
    given = {
        "PSERVER_ADDRESSES": ", ".join(shared_cluster(2)),
        "PSERVER_MODE": "sync",
        "RANK": "1",
        "WORLD_SIZE": "3",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pserver.connect() as client:
        assert (client.mode, client.rank, client.world_size) == ("sync", 1, 3)


def test_an_absent_shard_is_named():
    address = free_address()
    with pytest.raises(pserver.ShardUnavailable, match=rf"shard 0 \({address}\) has not answered for 0.3 s"):
        pserver.connect(address, timeout=0.3)


def test_the_inner_stream_is_used_and_the_public_one_can_stand_in(shared_cluster, monkeypatch, caplog):
    addresses = shared_cluster(2)
    for kind in (streams.InnerStream, streams.PublicStream):
        with pserver.connect(addresses, shared_memory=False) as client:
            table = plain_table(client, kind.__name__, height=4000, dim=500)
            table.push(range(4000), np.ones((4000, 500)))
            assert (table.pull(range(4000)) == -1).all()
            assert {type(link._carrier.stream) for link in connection_of(client).transport._links} == {kind}
            assert caplog.text.count("has changed its inner layer") == (kind is streams.PublicStream)
        with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(pserver.ShardUnavailable):
            pserver.connect(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.2)
        monkeypatch.setattr(streams, "InnerStream", None)


def test_proxy_variables_are_ignored(shared_cluster, monkeypatch):
    addresses = shared_cluster(2)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pserver.connect(addresses, timeout=10) as client:
            plain_table(client).push([0], [[1]])
            assert column(client.table("t"))[0] == -1
        assert select.select([proxy], [], [], 0)[0] == []


def test_importing_pserver_loads_nothing_heavy():
    code = "import sys, pserver; print(*sys.modules)"
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert "pserver" in loaded
    assert not loaded & {"pserver.shard", "numba", "grpc", "torch", "cupy", "ray", "pyarrow"}
