"""A copy that cannot finish joining does not hold up its primary's writers for long."""

import contextlib

import pytest

from pserver.shard.core import feed
from pserver.shard.core.dispatch import handle
from pserver.shard.standby import follower
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.wire.payload import EMPTY

from .copies import FAILOVER_AFTER, SimulatedCopy
from .pairs import PairedWorld


@pytest.mark.parametrize(
    ("can_give_way", "seconds"), [(True, 2 * FAILOVER_AFTER), (False, 12 * FAILOVER_AFTER)]
)
def test_a_joining_copy_whose_disk_is_full_is_dropped(monkeypatch, can_give_way, seconds):
    monkeypatch.setattr(feed, "MAX_BYTES", 2 * feed._LEAST_BYTES)
    monkeypatch.setattr(follower, "_FIRST_REST_SECONDS", follower._LAST_REST_SECONDS)
    with contextlib.closing(PairedWorld(0, disks="synced")) as world:
        world._faults_left.clear()
        primary, joiner = world.shards[0].copies
        pair, append = primary.core.pair, joiner.append
        monkeypatch.setattr(SimulatedCopy, "is_durable", False)
        joiner.crash(wipe=True)
        world._run_until(
            lambda: pair.is_alone and pair.feed and pair.feed.holds_writers, 30, "it does not follow"
        )

        def refuse(record, payload, *, essential):
            if not (essential and can_give_way):
                raise OutOfSpace("its disk is full")
            append(record, payload, essential=essential)

        joiner.append = refuse
        for writer in range(1, 5):
            handle(primary.core, pb.Request(register=pb.Register(writer=writer)), EMPTY, world.now)
        assert pair.feed.is_full
        world._run_until(lambda: not (pair.feed and pair.feed.is_full), seconds, "writers are held up")
