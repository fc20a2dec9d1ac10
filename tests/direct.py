"""A real client joined straight to cores in this process, and ways to compare what shards hold."""

import contextlib
import time

import numpy as np

import pserver
from pserver.shard.core.dispatch import handle
from pserver.shard.core.shard import ShardCore, new_lineage
from pserver.shard.disk.store import DiskTier
from pserver.shard.storage.data_dir import DataDir
from pserver.shard.storage.log_format import RecordReader
from pserver.shard.tables.catalog import Catalog
from pserver.shard.tables.scans import scan_piece
from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.devices import get_backend
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.client import Client
from pserver_trainer.connection import Connection, connection_of
from pserver_trainer.protocol.session import Seat, Session
from pserver_trainer.protocol.shards import Answer, Shards


def small_tier(folder, cache_bytes=512):
    """A disk tier in which a few dozen short rows already overflow the cache and several segments."""
    return DiskTier(folder, cache_bytes, segment_bytes=512)


def catalog(shard=0, shards=1, disk=None):
    return Catalog(shard, shards, get_backend("cpu"), disk=disk)


def new_cores(shards, disk_dir=None):
    return [
        ShardCore(catalog(shard, shards, disk_dir and small_tier(disk_dir)), new_lineage())
        for shard in range(shards)
    ]


def open_storage(folder, shard=0, shards=1, disk=None, **options):
    return DataDir(folder, catalog(shard, shards, disk), **options)


class DirectTransport:
    usable = True

    def __init__(self, cores, before):
        self.cores = cores
        self.before = before
        """Sees each request first. It may return a reply to give in the core's place."""

    def check_usable(self):
        pass

    def close(self):
        pass

    def paths(self):
        return []

    def run(self, start, timeout=None):
        with contextlib.closing(start(lambda shard, size: aligned_bytes(size))) as operation:
            try:
                messages = next(operation)
                while True:
                    try:
                        answers = {shard: self._ask(shard, sent) for shard, sent in messages.items()}
                    except pserver.PServerError as error:
                        messages = operation.throw(error)
                    else:
                        messages = operation.send(answers)
            except StopIteration as end:
                return end.value

    def _ask(self, shard, message):
        request = pb.Request.FromString(message.request.SerializeToString())
        if isinstance(reply := self.before(shard, request), pb.Reply):
            return Answer(reply, EMPTY)
        answer = Answer(*handle(self.cores[shard], request, message.payload.copy(), time.monotonic()))
        self.cores[shard].catch_up()
        return answer


def connect(
    cores, job=None, *, rank=0, world_size=1, takeover=False, resize=False, before=lambda shard, request: None
):
    """Synchronous if there is a `job`. Nothing else runs while it waits, so its waits are short."""
    shards = Shards([f"direct:{i}" for i in range(len(cores))], time.monotonic, 1.0, 0.05)
    seat = Seat(job, rank, world_size) if job else None
    session = Session(shards, "sync" if job else "async", seat, takeover=takeover, resize=resize)
    transport = DirectTransport(cores, before)
    transport.run(lambda _: session.open())
    return Client(Connection(session, transport))


def without_views(client):
    """Have the shards answer this client as release 1's do, so that its saves make writers wait."""
    transport = connection_of(client).transport
    ask = transport._ask

    def ask_an_old_shard(shard, message):
        message.request.ClearField("freeze")
        return ask(shard, message)

    transport._ask = ask_an_old_shard
    return client


def without_storage_options(cores, old):
    """A `before` with which one shard describes itself as release 1's do."""

    def describe(shard, request):
        if shard == old and request.HasField("describe"):
            reply, _ = handle(cores[shard], request, EMPTY, time.monotonic())
            reply.info.takes_storage_options = reply.info.has_disk_tier = False
            return reply

    return describe


def take_snapshot(storage, between=lambda: None):
    writer = storage.begin_snapshot()
    try:
        while piece := writer.view.take():
            writer.write(piece)
            between()
        if not writer.view.abandoned:
            storage.finish_snapshot(writer)
    finally:
        storage.core.abandon_frozen_view()


def is_vast(table):
    """Whether it is a dense table on the disk tier whose unwritten rows are too many to list."""
    return (table.implied_rows or 0) > 100_000


def stored_rows(core, *, written_only=False):
    """Every column of every live row and waiting count, by table and id."""
    found = {}
    for table in core.catalog:
        for content in (pb.Scan.ROWS, pb.Scan.WAITING) if not table.load else ():
            cursor = None
            while cursor != 0:
                records, cursor = scan_piece(table, content, cursor or 0, written_only or is_vast(table))
                for i, key in enumerate(records.get("ids", ())):
                    found[table.spec.name, content, int(key)] = {
                        k: v[i].tobytes() for k, v in records.items()
                    }
    return found


def contents(core):
    """All that a restart must keep."""
    info = pb.ShardInfo()
    core.describe(info)
    info.durable = False
    for table in info.tables:
        table.rows = table.bytes = 0
    parts = {rank: (each.part, each.payload.tobytes()) for rank, each in core.rounds.parts.items()}
    move = core.move.record.SerializeToString(deterministic=True)
    return info, core.writers.numbers(), parts, core.rounds.ready, move, stored_rows(core)


def drop_tables(core):
    """A core that is done with gives up its files and its share of the cache, without waiting for the collector."""
    for table in core.catalog:
        core.catalog.drop(table.spec.name)


def files_of_snapshot(path):
    return pb.Snapshot.FromString(next(iter(RecordReader(path / "state")))[0]).files


def recovered(folder, *place):
    storage = open_storage(folder, *place)
    storage.close()
    return contents(storage.core)


def make_tables(client, height=12):
    """A dense table, and one whose rows are admitted and expire."""
    init = pserver.Normal(std=1, seed=1)
    return (
        client.table(
            "dense", height=height, dim=2, optimizer=pserver.Adam(lr=0.1), init=init, placement="hash"
        ),
        client.table(
            "sparse",
            height=None,
            dim=2,
            optimizer=pserver.Adagrad(),
            init=init,
            admit_after=2,
            expire_after=4,
        ),
    )


def train(client, tables, steps, count=6):
    """Batches depend on the step's number alone."""
    for step in steps:
        rng = np.random.default_rng(step)
        ids = {table: rng.integers(0, table.height or 3 * count, count) for table in tables}
        client.push({table: (ids[table], rng.standard_normal((count, table.dim))) for table in tables})


def read_tree(root):
    """Each file's bytes, and None for each folder."""
    return {path.relative_to(root): None if path.is_dir() else path.read_bytes() for path in root.rglob("*")}


def write_tree(root, tree):
    root.mkdir()
    for name, data in sorted(tree.items()):
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)
    return root
