"""Clients and shards keep no memory, thread, descriptor or link that they no longer need."""

import os

import numpy as np
import psutil
import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.paths import SERVE
from tests.support import plain_table, wait_until


@pytest.mark.parametrize(
    ("steps", "reconnects"),
    [pytest.param(1500, 30, marks=pytest.mark.slow), pytest.param(50_000, 200, marks=pytest.mark.soak)],
)
def test_memory_threads_and_descriptors_stay_flat(path, steps, reconnects):
    ids, values = np.arange(64), np.ones((64, 16), "f4")
    with pserver.LocalCluster(1, serve_args=SERVE) as cluster:
        processes = [psutil.Process(), psutil.Process(cluster.pids[0])]

        def run(count):
            for _ in range(count):
                with path.connect(cluster.addresses) as client:
                    table = plain_table(client, height=None, dim=16)
                    for _ in range(steps // reconnects):
                        table.push(ids, table.pull(ids) * 0 + values)

        def usage():
            return np.array([(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in processes])

        run(reconnects // 5)
        warm = usage()
        run(reconnects)
        wait_until(lambda: (usage() - warm <= [8, 4, 4]).all(), 10)


def test_clients_that_close_at_any_stage_of_dialling_leave_no_descriptor(own_cluster, path):
    def descriptors():
        return np.array([psutil.Process(pid).num_fds() for pid in (os.getpid(), *own_cluster.pids)])

    path.connect(own_cluster.addresses).close()
    before = descriptors()
    for _ in range(10):
        path.connect(own_cluster.addresses).close()
        pserver.connect(own_cluster.addresses, **path.options).close()
    wait_until(lambda: (descriptors() - before < 5).all(), 10)


def test_a_call_that_fails_before_it_sends_anything_keeps_no_link(client):
    for call in (client.save, client.load, lambda path: client.export("t", path)):
        with pytest.raises(TypeError):
            call(None)
    assert len(connection_of(client).transport._links) == 2, "one for each shard"
