import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pserver
from pserver.launch.processes import PSERVER
from pserver.shard.config import Config
from pserver.shard.core.dispatch import handle
from pserver.shard.core.shard import ShardCore
from pserver.shard.net import connections
from pserver.shard.net.runner import Runner
from pserver.shard.net.stats import Stats
from pserver.shard.tables import memory
from pserver.shard.tables.catalog import Catalog
from pserver_kernels.devices import get_backend
from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.framing import CHUNK_BYTES
from pserver_proto.wire.payload import EMPTY
from tests.paths import DIRECT, SERVE, SHARED_MEMORY, RawClient, WatchedShard
from tests.support import plain_table, raw_rows, run_ranks, wait_until


@pytest.fixture(scope="module")
def tight():
    with pserver.LocalCluster(2, serve_args=[*SERVE, "--max-memory=2M", "--max-pending=8M"]) as cluster:
        yield cluster.addresses


def test_past_the_memory_limit_new_rows_are_refused_on_every_shard_and_old_ones_train(tight, path):
    with path.connect(tight) as client:
        table, ones = plain_table(client, height=None, dim=64), np.ones((1000, 64))
        with pytest.raises(pserver.OutOfSpace, match=r"table 't' has no memory.*--max-memory"):
            for start in range(0, 100_000, 1000):
                table.push(np.arange(start, start + 1000), ones)
        assert table.count() == start > 10_000
        assert not table.pull(np.arange(start, start + 1000)).any()
        table.push(np.arange(1000), ones)
        assert (table.pull(np.arange(1000)) == -2).all()

    def rank(client):
        table = path.reach(client).table("t")
        with pytest.raises(pserver.OutOfSpace):
            table.push(np.arange(1000) + (10**6 if client.rank else 0), ones)
        assert client.step == 0
        table.push([0], ones[:1])
        return table.pull([0, 1])[:, 0].tolist(), table.count()

    assert run_ranks(tight, 2, rank, **path.options) == [([-3, -2], start)] * 2
    with pserver.connect(tight) as client:
        client.drop_table("t")


def test_expiry_makes_room_for_ever(tight):
    with pserver.connect(tight) as client:
        table = plain_table(client, "passing", height=None, dim=64, expire_after=8)
        for start in range(0, 100_000, 1000):
            table.push(np.arange(start, start + 1000), np.ones((1000, 64)))
        assert table.count() == 8000
        client.drop_table("passing")


def test_a_table_that_fits_only_some_shards_is_made_on_none(tight):
    with pserver.connect(tight) as client:
        with pytest.raises(pserver.OutOfSpace, match=r"shard 1 .*'big' needs 8.9\d* MiB"):
            plain_table(client, "big", height=10**6 + 1, sections=[1, 10**6])
        assert plain_table(client, "big", height=4).count() == 4


def test_a_pull_past_the_limit_is_refused(tight, path):
    with path.connect(tight) as client:
        table = plain_table(client, "wide", height=None, dim=4096)
        with pytest.raises(pserver.OutOfSpace, match="over the limit, 8 MiB"):
            table.pull(np.arange(5000))
        assert table.pull([1]).shape == (1, 4096) and path.is_used_by(client)


def test_a_push_past_one_shards_limit_reaches_no_shard_and_a_pull_just_within_it_works(tight, path):
    with path.connect(tight, timeout=10) as client:
        table = plain_table(client, "lopsided", height=10**7, dim=2, expire_after=1)
        with pytest.raises(pserver.StepRefused, match=r"shard 0 .* over its limit of 8 MiB"):
            table.push([*range(600_000), 10**7 - 1], np.ones((600_001, 2)))
        assert table.count() == 0 and not table.pull(np.arange(10**6)).any()
        table.push([0], [[1, 1]])
        client.drop_table("lopsided")
        assert path.is_used_by(client)


@pytest.fixture(scope="module")
def narrow():
    with WatchedShard("--max-pending=40M") as shard:
        yield shard


def test_a_request_that_announces_more_than_the_limit_is_refused_and_counted(narrow, path):
    before = narrow.metric("refusals_total", reason="out_of_space")
    with RawClient(narrow.address).take(path) as raw:
        raw.send(pb.Request(), np.zeros(41 << 20, np.uint8), only=1)
        assert "over the limit, 40 MiB" in raw.receive().failure.message
    assert narrow.metric("refusals_total", reason="out_of_space") == before + 1


@pytest.mark.parametrize("end", ["leaves", pytest.param("is dropped", marks=pytest.mark.slow)])
def test_a_stalled_client_holds_up_only_large_pushes_and_only_until_it_goes(narrow, path, end):
    ids, overloads = np.arange(1024), narrow.metric("refusals_total", reason="overloaded")
    with path.connect(narrow.address, timeout=200) as client, ThreadPoolExecutor(1) as pool:
        table = plain_table(client, f"{path.name} {end}", height=1024, dim=1024)
        with RawClient(narrow.address).take(path) as stalled:
            stalled.send(pb.Request(), np.zeros(39 << 20, np.uint8), only=38 << 20)
            wait_until(lambda: narrow.metric("pending_bytes") == 38 << 20)
            table.push([0], np.ones((1, 1024)))
            assert path.is_used_by(client)
            pushing = pool.submit(table.push, ids, np.ones((1024, 1024), "f4"))
            wait_until(lambda: narrow.metric("refusals_total", reason="overloaded") > overloads)
            if end == "is dropped":
                pushing.result()
        pushing.result()
        assert table.pull(ids)[:, 0].tolist() == [-2] + [-1] * 1023
        path.reach(client)
    wait_until(lambda: not narrow.metric("pending_bytes"))


@pytest.mark.slow
@pytest.mark.parametrize("path", [SHARED_MEMORY, DIRECT], ids=lambda path: path.name)
def test_a_client_that_stops_reading_its_socket_is_dropped(narrow, path):
    with pserver.connect(narrow.address) as client, RawClient(narrow.address).take(path) as deaf:
        plain_table(client, "unread", dim=1024)
        pull = pb.Request(pull=pb.Pull(rows=[pb.Rows(table="unread", count=8192)]))
        deaf.send(pull, np.zeros(8 * 8192, np.uint8))
        wait_until(lambda: narrow.metric("pending_bytes") == 32 << 20)
        wait_until(lambda: not narrow.metric("pending_bytes"))


def test_the_limit_on_rows_is_checked_before_anything_is_logged(monkeypatch):
    monkeypatch.setattr("pserver.shard.tables.table.MAX_SLOTS", 2)
    core = core_with(height=None, dim=1)
    rows, payload = raw_rows(range(3), np.ones((3, 1)))
    write = pb.Request(write=pb.Write(writer=1, number=1, rows=[rows]))
    assert "at most 2 ids" in handle(core, write, np.frombuffer(payload, np.uint8), 0)[0].failure.message


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/pods/one", "pods/memory.max"), ("4:memory:/gone", "memory/memory.limit_in_bytes")],
)
def test_the_default_follows_the_containers_limit(tmp_path, line, file):
    (tmp_path / "self").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("123456\n")
    (tmp_path / file).with_name("memory.stat").write_text("anon 456\nfile 99999\n")
    assert memory.total_memory(tmp_path, tmp_path / "self") == 123456
    assert memory.available_memory(tmp_path, tmp_path / "self") == 123000
    machine, container = memory.shared_pools(tmp_path, tmp_path / "self").items()
    assert container[1] == 123000 < machine[1] and machine[0] in memory.shared_pools()


def test_shards_on_one_host_share_its_cores(monkeypatch):
    monkeypatch.setattr("pserver.shard.config.usable_cores", lambda: 12)
    counts = [Config(0, shards, "127.0.0.1:0").kernel_threads(loopback=True) for shards in (1, 2, 20)]
    assert counts == [6, 4, 1]


async def test_transfers_are_bounded_together_and_a_stalled_one_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.02)
    pool, holding = connections.Connections(10 << 20, Stats()), asyncio.Event()

    async def stall():
        with pool.open() as connection:
            connection.account(8 << 20, moved=8 << 20)
            holding.set()
            await asyncio.sleep(60)

    stalled = asyncio.create_task(stall())
    await holding.wait()
    pool.admit(1000)
    with pytest.raises(connections.Overloaded):
        pool.admit(4 << 20)
    sweeper = asyncio.create_task(pool.drop_stalled())
    await asyncio.wait([stalled], timeout=30)
    sweeper.cancel()
    assert stalled.cancelled()
    pool.admit(10 << 20)


def creation(name="t", *, height, dim):
    spec = TableSpec(name, height, dim, "float32", pserver.SGD(1), pserver.Zeros())
    return pb.Request(create_table=pb.CreateTable(spec=spec.to_message()), wait_ms=10)


def core_with(**spec):
    core = ShardCore(Catalog(0, 1, get_backend("cpu")), 1)
    for request in (creation(**spec), pb.Request(register=pb.Register(writer=1))):
        handle(core, request, EMPTY, 0)
    return core


async def test_a_shard_that_is_filling_a_table_says_so_rather_than_fall_silent():
    core = core_with(height=1, dim=1)
    core.journal, runner = GatedJournal(), Runner(core, None, Stats())
    for request in (creation("u", height=5, dim=1), pb.Request(wait_ms=10), creation("u", height=5, dim=1)):
        assert (await runner.execute(request, EMPTY))[0].failure.code == pb.Failure.BUSY
    core.journal.released.set()
    while (reply := (await runner.execute(creation("u", height=5, dim=1), EMPTY))[0]).HasField("failure"):
        assert reply.failure.code == pb.Failure.BUSY
    assert core.catalog.get("u").rows.stored == 5
    await runner.close()


class GatedJournal:
    """Holds a large write in the middle, for as long as the test likes."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def append(self, record, payload, *, essential):
        self.entered.set()
        assert self.released.wait(60)

    def room(self):
        return 2**60

    def is_full(self):
        return False


async def test_a_small_pull_is_answered_during_a_large_push():
    count = 20_000
    core = core_with(height=count, dim=256)
    core.journal, runner = GatedJournal(), Runner(core, None, Stats())
    rows, payload = raw_rows(range(count), np.ones((count, 256), "f4"))
    write = pb.Request(write=pb.Write(writer=1, number=1, rows=[rows]))
    pushing = asyncio.create_task(runner.execute(write, np.frombuffer(payload, np.uint8)))
    await asyncio.to_thread(core.journal.entered.wait, 60)

    async def pull():
        request = pb.Request(pull=pb.Pull(rows=[pb.Rows(table="t", count=1)]))
        return set((await asyncio.wait_for(runner.execute(request, np.zeros(8, np.uint8)), 30))[1].view("f4"))

    assert await pull() == {0} and not pushing.done()
    core.journal.released.set()
    while not pushing.done():
        assert await pull() in ({0}, {-1})
        await asyncio.sleep(0)
    assert await pull() == {-1}
    await runner.close()


def test_a_shard_started_without_standard_input_stops_cleanly():
    command = ["sh", "-c", 'exec "$@" <&-', "sh", *PSERVER, "serve", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as shard:
        assert b"listening" in shard.stdout.readline()
        shard.terminate()
    assert shard.returncode == 0


@pytest.mark.parametrize(
    ("bytes_per_second", "others_wait", "dropped"),
    [(0.1, False, True), (100_000, False, False), (100_000, True, True), (10_000_000, True, False)],
)
async def test_a_transfer_that_crawls_is_dropped(monkeypatch, bytes_per_second, others_wait, dropped):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(connections, "time", clock)
    verdicts = []
    with connections.Connections(1 << 30, Stats()).open() as connection:
        for now in range(0, 60, 10):
            connection.account(900 << 20, moved=int(10 * bytes_per_second))
            verdicts.append(connection.has_stalled(now, last_overload=now if others_wait else -1))
    assert any(verdicts) == dropped


@pytest.mark.parametrize(("kib_per_second", "dropped"), [(4, True), (90, True), (103, False)])
async def test_the_slowest_transfer_moves_one_chunk_in_20_seconds(monkeypatch, kib_per_second, dropped):
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: now))
    verdicts, arrived = [], 0
    with connections.Connections(1 << 30, Stats()).open() as connection:
        for now in range(1000):
            if now * (kib_per_second << 10) >= arrived:
                arrived += CHUNK_BYTES
                connection.account(arrived, moved=CHUNK_BYTES)
            verdicts.append(connection.has_stalled(now, last_overload=-1))
    assert any(verdicts) == dropped
