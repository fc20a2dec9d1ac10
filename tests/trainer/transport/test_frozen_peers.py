"""Shards and clients that have stopped running, though their connections stay open."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pserver
from pserver_proto.wire.grpc_options import PING_SECONDS
from pserver_trainer.connection import connection_of
from tests.paths import GRPC, WatchedShard
from tests.support import plain_table, wait_until

from .helpers import mappings_of, program


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_push_to_a_frozen_shard_has_an_unknown_outcome_and_is_then_applied_once(own_cluster, path, mode):
    with path.connect(own_cluster.addresses, mode=mode, timeout=2) as client:
        table = plain_table(client, f"{path.name} {mode}")
        table.push([0, 11], [[1], [1]])
        assert path.is_used_by(client)
        with (
            frozen(own_cluster.pids[1]),
            pytest.raises(pserver.OutcomeUnknown, match=r"shard 1 \(.*\) has not answered for 2 s"),
        ):
            table.push([0, 11], [[10], [10]])
        table.pull([1, 10])
        table.push([0, 11], [[100], [100]])
        assert (table.pull([0, 11])[:, 0].tolist(), client.step) == ([-111, -111], 3)
        path.reach(client)


def test_a_frozen_shard_is_given_up_on_while_signals_keep_coming(own_cluster, path):
    def keep_signalling():
        for count in range(3000):
            if given_up.wait(0.01):
                return count
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    given_up, usual = threading.Event(), signal.signal(signal.SIGUSR1, lambda *_: None)
    with path.connect(own_cluster.addresses, mode="read", timeout=2) as client, ThreadPoolExecutor(1) as pool:
        signalling = pool.submit(keep_signalling)
        with frozen(own_cluster.pids[1]), pytest.raises(pserver.ShardUnavailable, match=r"is it running\?$"):
            client.tables()
        given_up.set()
    signal.signal(signal.SIGUSR1, usual)
    assert signalling.result(), "the wait ended only once the signals had"


@pytest.mark.slow
def test_pings_find_a_frozen_shard_before_the_timeout_and_spare_a_quiet_one(own_cluster, path):
    with path.connect(own_cluster.addresses, timeout=200) as client, ThreadPoolExecutor(1) as pool:
        table = plain_table(client, f"{path.name} pinged")
        links = connection_of(client).transport._links
        before = [link._carrier for link in links]
        with frozen(own_cluster.pids[1]):
            pushing = pool.submit(table.push, [11], [[1]])
            wait_until(lambda: links[1]._carrier is not before[1])
            time.sleep(PING_SECONDS)
        pushing.result()
        assert table.pull([0, 11]).tolist() == [[0], [-1]] and links[0]._carrier is before[0]
        path.reach(client)


@pytest.mark.slow
def test_pings_find_a_frozen_client_which_goes_on_when_it_wakes(path):
    with WatchedShard() as shard:
        code = f"""
client = path.connect({shard.addresses})
print(flush=True)
input()
print(len(client.tables()))
path.reach(client)
"""
        with subprocess.Popen(program(code, path), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            assert trainer.stdout.readline()
            with frozen(trainer.pid):
                assert (shard.metric("streams"), shard.metric("sockets")) == (1, path != GRPC)
                wait_until(lambda: not (shard.metric("streams") or shard.metric("sockets")))
                wait_until(lambda: not mappings_of(shard.pids[0]))
            assert (trainer.communicate(b"\n")[0], trainer.returncode) == (b"0\n", 0)
