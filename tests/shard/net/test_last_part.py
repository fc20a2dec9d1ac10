"""The part that completes a round: what runs beside it, whom it wakes, and what it reserves."""

import asyncio
import threading

import numpy as np
import pytest

from pserver.shard.core import dispatch, rounds
from pserver.shard.net import runner as runner_module
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver_proto import shard_pb2 as pb
from pserver_proto.jobs import first_attempt_after
from pserver_proto.wire.payload import EMPTY
from tests.shard.test_limits import core_with
from tests.support import raw_rows

FENCE = first_attempt_after(0)


def core_of_two_ranks(**spec):
    core = core_with(**spec)
    for rank in (0, 1):
        join = pb.Join(job=pb.Job(run=1, members=[pb.Member()] * 2), rank=rank, client=1, fence=FENCE)
        assert not dispatch.handle(core, pb.Request(join=join), EMPTY, 0)[0].HasField("failure")
    return core


def part(rank, count, dim=1):
    rows, payload = raw_rows(range(count), np.ones((count, dim), "f4"))
    message = pb.Part(run=1, rank=rank, client=1, attempt=FENCE + 1, kind=pb.Part.PUSH, rows=[rows])
    return pb.Request(part=message, wait_ms=1000, brief=True), np.frombuffer(payload, np.uint8)


@pytest.mark.parametrize("stage", ["check_together", "digest_of"])
def test_a_pull_beside_the_last_part_finds_no_offer_until_that_is_whole(monkeypatch, stage):
    core, seen, work = core_of_two_ranks(height=2, dim=1), [], getattr(rounds, stage)

    def after_a_pull(*arguments):
        seen.append(dispatch.peek(core, pb.Request(pull=pb.Pull(), brief=True), EMPTY)[0].round)
        return work(*arguments)

    monkeypatch.setattr(rounds, stage, after_a_pull)
    dispatch.handle(core, *part(0, 1), 0)
    assert dispatch.handle(core, *part(1, 1), 0)[0].round.ready.digest
    assert seen == [pb.Round(run=1, waiting_for=[1])]


async def test_a_large_part_is_not_held_for_a_small_one_that_has_overtaken_its_answer(monkeypatch):
    runner = Runner(core_of_two_ranks(height=100, dim=1), None, Stats())
    monkeypatch.setattr(runner_module, "_INLINE_BYTES", 500)
    release, in_thread = threading.Event(), runner._in_thread
    monkeypatch.setattr(runner, "_in_thread", lambda work: release.wait(20) and in_thread(work))
    both = asyncio.gather(runner.execute(*part(0, 100)), runner.execute(*part(1, 1)))
    await asyncio.sleep(0)
    release.set()
    for reply, _ in await both:
        assert reply.round.HasField("ready") and not reply.waited_seconds
    await runner.close()


def test_a_restart_reserves_nothing_for_a_round_that_was_refused_for_lack_of_memory():
    core, restarted = (core_of_two_ranks(height=None, dim=1024) for _ in range(2))
    core.catalog.budget.limit = 2 << 20
    dispatch.handle(core, *part(0, 5000, 1024), 0)
    assert dispatch.handle(core, *part(1, 1, 1024), 0)[0].round.ready.out_of_space
    for held in core.rounds.parts.values():
        restarted.thaw_part(held.part, held.payload)
    assert restarted.rounds.ready == core.rounds.ready
    assert restarted.catalog.get("t").store.capacity == core.catalog.get("t").store.capacity
