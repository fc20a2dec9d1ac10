import json
import os
import signal
import socket
import subprocess
import sys

import pytest

import pserver
from tests.launch.process_checks import alive, listening, wait_until_ended


@pytest.mark.slow
def test_a_shard_restarts_on_its_port_whether_dead_stopped_or_alive(tmp_path):
    with pserver.LocalCluster(2, data_dir=tmp_path) as cluster, pserver.connect(cluster.addresses) as client:
        addresses, seen = cluster.addresses, set(cluster.pids)
        table = client.table("t", height=2, dim=1, optimizer=pserver.SGD(lr=1), init=pserver.Zeros())
        for number in (signal.SIGKILL, signal.SIGSTOP, 0):
            table.push([0, 1], [[1.0], [1.0]])
            os.kill(cluster.pids[1], number)
            cluster.restart(1)
            seen.update(cluster.pids)
        assert table.to_dense().tolist() == [[-3], [-3]]
        assert (cluster.addresses, len(seen)) == (addresses, 5)
        with pytest.raises(ValueError, match=r"shard 2 is outside \[0, 2\)"):
            cluster.restart(2)
    assert not any(map(alive, seen))
    assert not any(map(listening, addresses))
    cluster.close()
    with pytest.raises(ValueError, match="before close"):
        cluster.restart(0)


def test_a_shard_that_cannot_start_gives_its_own_error(tmp_path):
    (tmp_path / "shard-1").write_text("a file, where a folder belongs")
    with pytest.raises(pserver.ShardUnavailable, match=r"^shard 1 did not start: .*shard-1"):
        pserver.LocalCluster(2, data_dir=tmp_path)


@pytest.mark.parametrize("shards", [0, 2.0, "2", True])
def test_a_bad_number_of_shards_is_named(shards):
    with pytest.raises((ValueError, TypeError), match=f"LocalCluster: shards is {shards!r}, expected"):
        pserver.LocalCluster(shards)


def test_further_flags_reach_the_shard():
    with pytest.raises(pserver.ShardUnavailable, match="--no-such-flag"):
        pserver.LocalCluster(1, serve_args=["--no-such-flag"])


def test_shards_take_no_folder_or_port_from_the_environment_but_do_take_the_rest(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        given = {"DATA_DIR": tmp_path, "FSYNC": 1, "METRICS": address, "LISTEN": address, "TOKEN": "secret"}
        for name, value in given.items():
            monkeypatch.setenv(f"PSERVER_{name}", str(value))
        with pserver.LocalCluster(1) as cluster, pytest.raises(pserver.AccessDenied):
            pserver.connect(cluster.addresses, token="wrong")
    assert not list(tmp_path.iterdir())


FORKING_PARENT = """
import json, os, sys
import pserver

with pserver.LocalCluster(1) as cluster:
    if os.fork() == 0:
        sys.exit()  # leaves the `with` block and runs the exit handlers
    os.wait()
    if (lingering := os.fork()) == 0:
        sys.stdin.read()
        os._exit(0)
    print(json.dumps([cluster.pids, cluster.addresses, lingering]), flush=True)
    sys.stdin.read()
"""


def test_shards_end_with_a_killed_parent_whatever_its_forked_children_do(tmp_path):
    (tmp_path / "pserver.py").write_text("raise SystemExit('the working directory was searched')")
    command = [sys.executable, "-P", "-c", FORKING_PARENT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as parent:
        pids, addresses, lingering = json.loads(parent.stdout.readline())
        assert listening(addresses[0])
        parent.kill()
        wait_until_ended(pids)
        assert alive(lingering)
