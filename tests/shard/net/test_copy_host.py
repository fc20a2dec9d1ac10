"""What a server does for its `Copy` that the simulator's host only imitates."""

import asyncio
import contextlib
import os
from unittest import mock

from pserver.shard.core import dispatch
from pserver.shard.net.copy_host import CopyHost
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from tests.direct import connect, open_storage
from tests.support import plain_table


def test_replies_that_wait_for_a_standby_share_one_sync(tmp_path):
    async def answer_together(storage, count):
        runner = Runner(storage.core, storage, Stats())
        host = CopyHost(runner, storage, None, None, None)
        await asyncio.gather(*(host.sync() for _ in range(count)))
        await runner.close()

    with contextlib.closing(open_storage(tmp_path, fsync=True)) as storage:
        core = storage.core
        table = plain_table(connect([core]))
        table.push([0], [[1]])
        pairing = pb.Pairing(lineage=core.lineage, primary=core.pair.copy, standby=1)
        dispatch.replay(core, pb.Request(pairing=pairing), EMPTY, 0.0)
        core.pair.meet_standby()
        with mock.patch.object(os, "fsync", wraps=os.fsync) as fsync:
            for _ in range(5):
                table.push([0], [[1]])
            assert fsync.call_count == 0
            asyncio.run(answer_together(storage, 5))
        assert fsync.call_count == 1 and not storage.log.owes_sync(storage.log.written)
