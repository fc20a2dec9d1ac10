"""A reader may save, but cannot hold up writers for long."""

import itertools

import pytest

from pserver.shard.core import leases
from pserver.shard.core.dispatch import handle
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from tests.direct import connect, new_cores
from tests.support import plain_table


@pytest.fixture
def core():
    (core,) = new_cores(1)
    handle(core, pb.Request(register={"writer": 1}), EMPTY, 0.0)
    return core


def passes(core, now, **request):
    return not handle(core, pb.Request(**request), EMPTY, now)[0].HasField("failure")


def seconds_with_writes(core, reader, seconds=600):
    """`reader(now)` gives the reader's requests. A writer tries once a second."""
    written = []
    for now in range(seconds):
        for request in reader(now):
            passes(core, now, **request)
        if passes(core, now, write={"writer": 1, "number": now + 1}):
            written.append(now)
    return written


def pin(lease, seconds=600):
    return {"pin": {"lease": lease, "seconds": seconds, "by_reader": True}}


@pytest.mark.parametrize(
    "reader",
    [
        lambda now: [] if now else [pin(1)],
        lambda now: [pin(1)],
        lambda now: [{"lease": 1} if now else pin(1)],
        lambda now: [pin(now + 2), pin(now + 1, 0)],
        lambda now: [pin(now // 25 + 1, 0 if now % 25 == 24 else 600)],
    ],
    ids=["disconnects", "pins again", "renews", "takes new leases", "lets one write through"],
)
def test_writers_get_half_the_time_however_a_reader_renews(core, reader):
    written = seconds_with_writes(core, reader)
    assert written[0] > 0 and len(written) > 280
    assert max(later - earlier for earlier, later in itertools.pairwise([0, *written])) < 35


def test_a_reader_gets_longer_to_save_large_tables(core, monkeypatch):
    monkeypatch.setattr(leases, "READER_BYTES_PER_SECOND", 4)
    plain_table(connect([core]), height=100)
    assert seconds_with_writes(core, lambda now: [pin(1)])[0] == 131


def test_a_late_copy_of_a_pin_does_not_bring_back_a_lease_that_has_ended(core):
    assert seconds_with_writes(core, lambda now: [pin(1), pin(1, 0), pin(1)], 2) == [0, 1]
