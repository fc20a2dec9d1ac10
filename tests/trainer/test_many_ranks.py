"""What keeps a round cheap for many ranks: threads, short replies, and one reservation of memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver.cli import main
from pserver_trainer.transport.link import Link
from tests.reference import ReferenceTable, same_bits
from tests.support import plain_table, run_ranks, wait_until


def test_a_round_that_is_summed_on_three_threads_has_the_bits_of_one_process():
    height, ranks = 50_000, 4

    def batch(rank):
        rng = np.random.default_rng(rank)
        return rng.permutation(height)[:30_000], rng.standard_normal((30_000, 8), "f4")

    def rank(client):
        table = plain_table(client, height=height, dim=8)
        table.push(*batch(client.rank))
        return table.pull(np.arange(height))

    with pserver.LocalCluster(1, serve_args=["--threads=3"]) as cluster:
        found = run_ranks(cluster.addresses, ranks, rank)[0]
    reference = ReferenceTable("SGD", {"lr": 1}, np.zeros((height, 8), "f4").__getitem__, "mean")
    reference.step([batch(rank) for rank in range(ranks)])
    assert same_bits(found, reference.pull(range(height)))


def test_the_messages_of_a_step_do_not_grow_with_the_ranks(shared_cluster, monkeypatch):
    sizes, finish = [], Link._finish

    def measured(link, reply, payload):
        if (request := link._message.request).WhichOneof("operation") in ("part", "pull"):
            sizes.append(request.ByteSize() + reply.ByteSize())
        return finish(link, reply, payload)

    def rank(client):
        table = plain_table(client)
        for _ in range(3):
            table.push([0], [[1]])
            table.pull([0])

    monkeypatch.setattr(Link, "_finish", measured)
    largest = []
    for ranks in (2, 32):
        sizes.clear()
        run_ranks(shared_cluster(1), ranks, rank)
        largest.append(max(sizes))
    assert largest[1] - largest[0] < 30  # Less than a byte for each further rank.


def test_a_round_that_a_leaving_rank_completes_is_refused_if_it_does_not_fit(capsys):
    def status():
        main(["status", "--addresses", *cluster.addresses])
        return capsys.readouterr().out

    with (
        pserver.LocalCluster(1, serve_args=["--max-memory=2M"]) as cluster,
        pserver.connect(cluster.addresses, mode="sync", rank=0, world_size=2) as client,
        pserver.connect(cluster.addresses, mode="sync", rank=1, world_size=2) as leaving,
        ThreadPoolExecutor() as pool,
    ):
        table = plain_table(client, height=None, dim=64)
        pushing = pool.submit(table.push, np.arange(20_000), np.ones((20_000, 64)))
        wait_until(lambda: "waiting for rank 1" in status())
        leaving.close()
        with pytest.raises(pserver.OutOfSpace, match="table 't' has no memory"):
            pushing.result()
        table.push([0], np.ones((1, 64)))
        assert (table.count(), client.step, table.pull([0])[0, 0]) == (1, 1, -1)
