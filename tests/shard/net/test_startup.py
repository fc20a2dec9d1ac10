"""A shard that is starting says how far it has come, and is waited for as long as it advances."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import pserver
from pserver.shard.net.access import Access
from pserver.shard.net.connections import Connections
from pserver.shard.net.grpc_methods import grpc_handler
from pserver.shard.net.runner import Runner
from pserver.shard.net.service import Service
from pserver.shard.net.startup import Startup
from pserver.shard.net.stats import Stats
from pserver.shard.storage.progress import Progress
from pserver_trainer.survey import reports
from tests.direct import connect, make_tables, new_cores, open_storage, take_snapshot, train
from tests.support import command, free_address, plain_table, wait_until


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
async def starting(tmp_path):
    """A service with no runner yet, whose start the test moves by hand."""
    service, clock = Service(Access(0, 1, None, None), Connections(1 << 30, Stats())), Clock()
    service.startup = Startup(clock)
    (tmp_path / "log").write_bytes(bytes(4096))
    service.startup.progress.begin("replaying its log", [tmp_path / "log"])
    service.startup.progress.reach(1024)
    server = grpc.aio.server(handlers=[grpc_handler(service)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield service, clock, address
    await server.stop(None)


async def problem(address):
    report = await asyncio.to_thread(next, reports([address], 60))
    return report["shards"][0]["problem"]


async def test_a_client_waits_beyond_its_timeout_for_a_start_that_advances(starting):
    service, _, address = starting
    assert await problem(address) == "the shard is replaying its log, 1 KiB of 4 KiB"
    connecting = asyncio.create_task(asyncio.to_thread(pserver.connect, [address], timeout=3))
    assert not (await asyncio.wait([connecting], timeout=3.3))[0]
    service.runner = Runner(new_cores(1)[0], None, Stats())
    service.startup.finish()
    await asyncio.to_thread((await connecting).close)
    await service.runner.close()


async def test_the_wait_ends_at_the_step_timeout_with_the_progress(starting):
    with pytest.raises(pserver.StepTimeout, match="is replaying its log, 1 KiB of 4 KiB, and has been for"):
        await asyncio.to_thread(pserver.connect, [starting[2]], step_timeout=0.05)


async def test_a_start_that_is_stuck_is_not_waited_for(starting):
    service, clock, address = starting
    assert service.startup.is_advancing()
    clock.now = 60
    assert (await problem(address)).endswith("1 KiB of 4 KiB, and has made no progress for 60 s")
    with pytest.raises(pserver.ShardUnavailable, match="has not answered"):
        await asyncio.to_thread(pserver.connect, [address], timeout=0.1)
    service.startup.progress.reach(2048)
    assert service.startup.is_advancing()


def test_the_cpu_time_of_the_starting_thread_is_progress_and_that_of_others_is_not():
    clock = Clock()
    startup = Startup(clock)

    def advances():
        clock.now += 60
        return startup.is_advancing()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(startup.watch_this_thread).result()
        wait_until(lambda: not advances())
        thread.submit(sum, range(1_000_000)).result()
        assert advances()


def test_a_recovery_counts_the_bytes_of_its_snapshot_and_of_its_logs(tmp_path, quick_storage):
    with contextlib.closing(open_storage(tmp_path)) as storage:
        client = connect([storage.core])
        tables = make_tables(client)
        train(client, tables, range(3))
        take_snapshot(storage)
        train(client, tables, range(3))
        storage.begin_snapshot().view.close()
        train(client, tables, range(3))
    seen = []

    class Recorded(Progress):
        def reach(self, done):
            super().reach(done)
            seen.append(self.position)

    open_storage(tmp_path, progress=Recorded()).close()
    for stage, files in (("reading its snapshot", "*/*.safetensors"), ("replaying its log", "log-*")):
        total = sum(path.stat().st_size for path in tmp_path.glob(files))
        done = [position.done for position in seen if (position.stage, position.total) == (stage, total)]
        assert len(done) > 2 and done == sorted(done) and done[-1] == total


SLOW_REPLAY = """
import os, sys
from pserver import cli
from pserver.shard.storage import data_dir

def replay(*arguments, real=data_dir.replay, gate=sys.argv.pop(1)):
    while not os.path.exists(gate):
        pass
    real(*arguments)

data_dir.replay = replay
cli.main()
"""


@pytest.mark.slow
def test_a_real_shard_shows_its_replay_and_keeps_a_client_waiting(tmp_path):
    with contextlib.closing(open_storage(tmp_path / "data")) as storage:
        plain_table(connect([storage.core])).push([0], np.ones((1, 1)))
    address, gate = free_address(), tmp_path / "go on"
    flags = ["serve", f"--listen={address}", f"--data-dir={tmp_path / 'data'}"]

    def pull():
        with pserver.connect([address], timeout=2, step_timeout=200) as client:
            return client.table("t").pull([0]).item()

    def status():
        return command("status", "--addresses", address).stdout

    with (
        subprocess.Popen([sys.executable, "-c", SLOW_REPLAY, gate, *flags]) as shard,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            wait_until(lambda: "the shard is replaying its log, " in status(), 200)
            pulling = pool.submit(pull)
            with pytest.raises(TimeoutError):
                pulling.result(12)
            gate.touch()
            assert pulling.result() == -1
        finally:
            shard.send_signal(signal.SIGKILL)
