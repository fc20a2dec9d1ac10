"""Forks and idle connections, where versions of grpcio differ. `make test-oldest` and `test-newest` run these too."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.support import plain_table

pytestmark = pytest.mark.slow

FORKS = 40
FORKING_TRAINER = f"""
import os, signal, sys, threading, pserver
from tests.support import pb, plain_table, stub, wait_until

addresses = sys.argv[1:]
client = pserver.connect(addresses, mode="sync", rank=0, world_size=2)
table = plain_table(client)
done, pulled = threading.Event(), threading.Event()
threading.excepthook = lambda failure: (print(failure, file=sys.stderr), os._exit(1))

def keep_pulling():
    while not done.is_set():
        table.pull([0, 11])
        pulled.set()

threads = [threading.Thread(target=keep_pulling), threading.Thread(target=table.push, args=([0], [[1]]))]
for thread in threads:
    thread.daemon = True
    thread.start()
wait_until(lambda: stub(addresses[0]).Call(pb.Request()).round.waiting_for)
for _ in range({FORKS}):
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            with pserver.connect(addresses, mode="read", timeout=10) as own:
                own.table("t").pull([0, 11])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0, "a child could not read"
    pulled.clear()
    assert pulled.wait(30), "the parent has stopped reading"
assert all(thread.is_alive() for thread in threads), "every fork came in the middle of the push"
done.set()
pserver.connect(addresses, mode="sync", rank=1, world_size=2).close()
for thread in threads:
    thread.join()
print(table.pull([0]).item())
client.close()
"""


def test_a_child_that_is_forked_during_a_call_connects_and_its_parent_goes_on(shared_cluster):
    done = subprocess.run(
        [sys.executable, "-c", FORKING_TRAINER, *shared_cluster(2)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
        timeout=200,
    )
    assert (done.stdout, done.returncode) == ("-1.0\n", 0), done.stderr


def test_idle_connections_outlast_several_keepalive_pings(shared_cluster):
    addresses = shared_cluster(2)
    clients, streams = [], []
    # Older versions answer a ping only at a poll every 5 s, so some must connect at each phase of that.
    for _ in range(10):
        clients.append(pserver.connect(addresses))
        plain_table(clients[-1])
        streams += [(link, link._carrier) for link in connection_of(clients[-1]).transport._links]
        time.sleep(0.5)
    time.sleep(20)
    for client in clients:
        client.table("t").pull([0, 11])
    kept = [link._carrier is stream for link, stream in streams]
    for client in clients:
        client.close()
    assert kept == [True] * 20
