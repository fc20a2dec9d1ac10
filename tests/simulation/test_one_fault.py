"""A simulated pair under one chosen fault, for outcomes that no invariant of the random schedules sees."""

import contextlib
import errno
import math
import os

import pytest

from pserver.shard.core.pair import STANDBY
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable
from pserver_proto.wire.payload import EMPTY

from .pairs import PairedWorld


@pytest.fixture
def world():
    """One pair, in step, with an arbiter and without --fsync."""
    with contextlib.closing(PairedWorld(0, disks="cached")) as calm:
        calm._faults_left.clear()
        yield calm


def wait(world, seconds):
    end = world.now + seconds
    world._run_until(lambda: world.now > end, math.inf, "")


def join_again(world, standby):
    standby.crash(wipe=True)
    world._run_until(lambda: standby.copy and standby.core.pair.role == STANDBY, 10, "it has not joined")
    wait(world, 1)


def in_step(*copies):
    return [each.copy.standings.own().in_step for each in copies]


def test_a_slow_flush_shows_on_both_copies_and_does_not_hold_up_a_takeover(world):
    primary, standby = world.shards[0].copies
    standby.flush = lambda: standby.sleep(100)
    join_again(world, standby)
    assert in_step(primary, standby) == [False, False]
    primary.stop()
    world._run_until(lambda: standby.core.pair.serves, 1, "no takeover within a second")


def test_a_failed_flush_is_named_and_not_tried_again_and_the_standby_can_still_take_over(world):
    primary, standby = world.shards[0].copies
    tries = []

    async def fail():
        tries.append(world.now)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    standby.flush = fail
    join_again(world, standby)
    wait(world, 10)
    assert len(tries) == 1 and in_step(primary, standby) == [False, False]
    assert "its log cannot be written out (Input/output error)" in standby.copy.standings.own().problem
    primary.stop()
    world._run_until(lambda: standby.core.pair.serves, 1, "no takeover within a second")
    assert not standby.copy.standings.own().problem


def test_without_an_arbiter_a_primary_remembers_its_standby_after_a_power_cut(world):
    primary, standby = world.shards[0].copies
    world.arbiter.name = ""
    for each in (primary, standby):
        each.crash()
    world.mend()
    world.shards[0].lose(standby)
    world.mend()
    named = standby.core.pair.copy
    del primary.store.log[primary.store.synced :]
    primary.crash()
    world.mend()
    assert primary.core.pair.pairing.standby == standby.core.pair.copy == named


def test_a_primary_that_cannot_answer_does_not_log_its_clients_retries(world):
    primary, standby = world.shards[0].copies
    standby.stop()
    world.cut_until[primary.address, "arbiter"] = math.inf
    answers, first = [], primary.core.pair.number
    for count in range(1, 6):
        primary.receive(pb.Request(register=pb.Register(writer=1)), EMPTY, answers.append)
        world._run_until(lambda count=count: len(answers) == count, 10, "no answer")
    assert all(isinstance(each, ShardUnavailable) for each in answers)
    assert primary.core.pair.number == first + 1
