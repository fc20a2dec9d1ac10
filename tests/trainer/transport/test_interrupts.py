"""Signals, a close from another thread, and forks, while a client is in use."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from tests.paths import SERVE
from tests.support import plain_table, stub, wait_until

from .helpers import run


def test_ctrl_c_in_a_wait_leaves_the_client_usable(shared_cluster, path):
    addresses = shared_cluster(2, *SERVE)
    code = f"""
import os, signal, threading, pserver
from tests.support import pb, plain_table, stub, wait_until
signal.signal(signal.SIGINT, signal.default_int_handler)
client = path.connect({addresses}, mode="sync", rank=0, world_size=2)
table = plain_table(client)
def interrupt():
    wait_until(lambda: stub({addresses[1]!r}).Call(pb.Request()).round.waiting_for)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    table.push([11], [[1]])
except KeyboardInterrupt:
    pserver.connect({addresses}, mode="sync", rank=1, world_size=2).close()
    table.push([11], [[2]])
    print(table.pull([11]).item())
    path.reach(client)
"""
    done = run(code, path)
    assert (done.stdout, done.returncode) == ("-3.0\n", 0), done.stderr


def test_interrupts_at_any_moment_neither_hang_nor_tear_a_push(shared_cluster, path):
    code = f"""
import random, signal, pserver
from tests.support import plain_table
signal.signal(signal.SIGALRM, signal.default_int_handler)
client, rng = path.connect({shared_cluster(2, *SERVE)}), random.Random(0)
table = plain_table(client)
for number in range(100):
    table.push([0, 11], [[1], [1]])
    if number % 2:  # The others may be interrupted while they dial.
        path.reach(client)
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.005))
        for _ in range(1000):
            table.pull([0, 11])
            table.push([0, 11], [[1], [1]])
    except KeyboardInterrupt:
        pass
table.push([0, 11], [[1], [1]])
print(*-table.pull([0, 11])[:, 0])
client.close()
"""
    done = run(code, path)
    assert done.returncode == 0, done.stderr
    one, other = map(float, done.stdout.split())
    assert one == other > 100


def test_closing_ends_an_operation_that_another_thread_is_waiting_in(shared_cluster, path):
    addresses = shared_cluster(2, *SERVE)
    with ThreadPoolExecutor(1) as pool:
        with (
            pytest.raises(RuntimeError),
            path.connect(addresses, mode="sync", rank=0, world_size=2) as client,
        ):
            pushing = pool.submit(plain_table(client).push, [0], [[1]])
            wait_until(lambda: stub(addresses[0]).Call(pb.Request()).round.waiting_for)
            assert path.is_used_by(client)
            raise RuntimeError
        with pytest.raises(pserver.PServerError, match="closed"):
            pushing.result(60)


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(shared_cluster, path):
    code = f"""
import os, pserver
from tests.support import plain_table
addresses = {shared_cluster(2, *SERVE)}
client = path.connect(addresses)
table = plain_table(client)
table.push([0], [[1]])
if not (pid := os.fork()):
    try:
        table.pull([0])
    except pserver.PServerError as error:
        print(error, flush=True)
    client.close()
    with path.connect(addresses, mode="read") as own:
        print(own.table("t").pull([0]).item(), flush=True)
    os._exit(0)
os.waitpid(pid, 0)
table.push([0], [[1]])
assert path.is_used_by(client), "the child has left its parent's path open"
print(table.pull([0]).item())
"""
    done = run(code, path)
    assert "forked from; connect again" in done.stdout and done.stdout.endswith("-1.0\n-2.0\n"), done.stderr
