"""A shard applies a step while its trainer goes on, and nobody can tell."""

import tracemalloc

import numpy as np
import pytest

import pserver
from pserver.shard.core.shard import ShardBroken
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY, decode_records
from tests.shard.test_limits import core_with
from tests.support import plain_table, raw_rows, stub, wait_until


async def acknowledged_but_unapplied():
    runner = Runner(core_with(height=2, dim=1), None, Stats())
    rows, payload = raw_rows([1], np.ones((1, 1), "f4"))
    for number in (1, 2):
        write = pb.Request(write=pb.Write(writer=1, number=number, rows=[rows]))
        reply, _ = await runner.execute(write, np.frombuffer(payload, np.uint8))
        assert not reply.HasField("failure")
    assert runner.core.catalog.get("t").steps == 1
    return runner


async def test_a_pull_sees_every_acknowledged_write():
    runner = await acknowledged_but_unapplied()
    pull = pb.Request(pull=pb.Pull(rows=[pb.Rows(table="t", count=1)]))
    assert (await runner.execute(pull, np.array([1]).view(np.uint8)))[1].view("f4").tolist() == [-2]
    await runner.close()


async def test_an_operation_in_a_thread_sees_every_acknowledged_write():
    runner = await acknowledged_but_unapplied()
    reply, payload = await runner.execute(pb.Request(scan=pb.Scan(table="t")), EMPTY)
    assert decode_records(reply.records, payload)["values"].tolist() == [[0], [-2]]
    await runner.close()


async def test_a_shard_that_cannot_apply_an_acknowledged_write_stops(monkeypatch):
    runner = await acknowledged_but_unapplied()
    monkeypatch.setattr(runner.core.catalog.get("t"), "step", lambda *_, **__: 1 / 0)
    runner.catch_up()
    assert runner.stopping.is_set()
    for request in (pb.Request(), pb.Request(describe=pb.Describe())):
        with pytest.raises(ShardBroken, match="ZeroDivisionError"):
            await runner.execute(request, EMPTY)
    await runner.close()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_large_synchronous_step_is_applied_before_the_next_message(tmp_path, shared_memory):
    ids, ones = np.arange(4000), np.ones((4000, 64), "f4")
    with (
        pserver.LocalCluster(2, data_dir=tmp_path) as cluster,
        pserver.connect(cluster.addresses, mode="sync", shared_memory=shared_memory) as client,
    ):
        table = plain_table(client, height=4000, dim=64)
        for step in range(1, 7):
            table.push(ids, ones)
            for address in cluster.addresses:
                wait_until(lambda: stub(address).Call(pb.Request()).round.step == step)  # noqa: B023
            if step == 4:
                cluster.restart(1)
            if step % 2 == 0:
                assert (table.pull(ids) == -step).all()


async def test_the_room_in_an_answer_allows_for_the_write_that_it_answers():
    runner = Runner(core_with(height=None, dim=1024), None, Stats())
    budget = runner.core.catalog.budget
    budget.limit = 12 << 20
    rows, payload = raw_rows(range(1900), np.ones((1900, 1024), "f4"))
    write = pb.Request(write=pb.Write(writer=1, number=1, rows=[rows]))
    reply, _ = await runner.execute(write, np.frombuffer(payload, np.uint8))
    assert runner.core.newest_logged
    runner.catch_up()
    assert reply.room == pytest.approx(budget.limit - budget.used, abs=50_000)
    await runner.close()


def test_a_client_keeps_no_payload_after_a_push(shared_cluster):
    with pserver.connect(shared_cluster(1), shared_memory=False) as client:
        table = plain_table(client, height=3000, dim=1000)
        tracemalloc.start()
        try:
            table.push(np.arange(3000), np.ones((3000, 1000), "f4"))
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept < 1 << 20 < 20 << 20 < peak
