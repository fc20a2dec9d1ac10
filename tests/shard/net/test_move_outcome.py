"""The outcome of a move is on the disk when the mover ends, even without --fsync."""

import os

import pytest

from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from tests.direct import open_storage

LEAVING = [(pb.Move.COPYING, 0), (pb.Move.PAUSED, 0), (pb.Move.LEFT, 1), (pb.Move.LEFT, 0)]
ARRIVING = [(pb.Move.ARRIVING, 0), (pb.Move.ARRIVED, 0)]


@pytest.mark.parametrize("messages", [LEAVING, ARRIVING], ids=["old", "new"])
async def test_only_the_last_message_of_the_mover_waits_for_the_disk(tmp_path, monkeypatch, messages):
    storage, syncs = open_storage(tmp_path), []
    runner, lineages = Runner(storage.core, storage, Stats()), [storage.core.lineage]
    monkeypatch.setattr(os, "fsync", syncs.append)
    for stage, despite in messages:
        assert not syncs
        move = pb.Move(number=1, stage=stage, sources=lineages, targets=lineages, addresses=["a:1"])
        reply, _ = await runner.execute(pb.Request(move=move, despite_move=despite), EMPTY)
        assert reply.info.move.stage == stage
    assert len(syncs) == 1
    await runner.close()
    storage.close()
