"""Whatever a shard accepts, it must apply, describe, snapshot and replay to the same state."""

import shutil
from collections import Counter

import pytest

from pserver.shard.core.dispatch import handle
from pserver.shard.core.operations import OPERATIONS, operation_of
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_MESSAGE_LENGTH
from pserver_proto.wire.payload import EMPTY
from tests.direct import contents, drop_tables, open_storage, small_tier, take_snapshot

from .fuzzer import WEIGHTS, WEIGHTS_FOR_MOVES, WEIGHTS_FOR_RANKINGS, WEIGHTS_FOR_VIEWS, Fuzzer
from .view_checker import ViewChecker

REQUESTS = 250
VIEW_OPERATIONS = ("freeze", "read_view", "rank_view", "close_view")


@pytest.fixture(autouse=True)
def _small_disk_tier(monkeypatch):
    """A table on the disk tier must fit the limit, and give even a vast number of unwritten rows a few at a time."""
    monkeypatch.setattr("pserver_proto.tables.footprint.SEGMENT_BYTES", 512)
    monkeypatch.setattr("pserver_proto.tables.footprint.REMEMBERED_IDS", 16)
    monkeypatch.setattr("pserver.shard.tables.table.ROW_FILE_BYTES", 4000)


def open_limited(folder, shards, tier):
    storage = open_storage(folder, 0, shards, tier)
    storage.core.catalog.budget.limit = storage.core.pull_limit = 1 << 20
    return storage


def fuzz(seed, folder, tier, weights=WEIGHTS, requests=REQUESTS, restarts=0.04):
    """Counts the operations that reached the log, and the refusals."""
    fuzzer, seen = Fuzzer(seed, weights), Counter()
    views = ViewChecker(seen)
    shards = fuzzer.random.randint(1, 2)
    storage = open_limited(folder, shards, tier)

    def send(now):
        request, payload = fuzzer.next(storage.core)
        logged, by_digest = storage.log.written, bool(request.commit.digest)
        was_resizing = storage.core.rounds.job.resizing
        only_views = request.WhichOneof("operation") in VIEW_OPERATIONS and not request.HasField("commit")
        only_views &= not storage.core.move.is_closed  # Any request may end an abandoned pause.
        before = contents(storage.core) if only_views else None
        try:
            reply, result = handle(storage.core, request, payload, now)
            storage.core.catch_up()
            assert not only_views or (contents(storage.core), storage.log.written) == (before, logged)
            fuzzer.hear(request, reply)
            views.hear(storage.core, request, reply, result)
        except Exception as error:
            error.add_note(f"at {str(request)[:2000]}")
            raise
        name = "commit" if request.HasField("commit") else operation_of(request).name
        seen[name] += storage.log.written > logged
        seen["commit by digest"] += by_digest and storage.log.written > logged
        seen["resize"] += was_resizing and name == "join" and storage.log.written > logged
        deletes = any(rows.delete and rows.count for rows in [*request.write.rows, *request.part.rows])
        seen[f"delete by {name}"] += deletes and storage.log.written > logged
        seen["state"] += request.inspect.state and len(reply.records.columns) > 1
        seen["changed rows"] += any(rows.changed_only and rows.count for rows in reply.rows)
        if reply.HasField("failure"):
            assert (
                reply.failure.code != pb.Failure.INTERNAL and len(reply.failure.message) <= MAX_MESSAGE_LENGTH
            )
            seen["refused"] += 1
            seen["view lost"] += reply.failure.code == pb.Failure.VIEW_LOST

    try:
        for now in range(requests):
            send(now)
            if fuzzer.random.random() < 0.02:
                take_snapshot(storage, between=lambda: send(now))  # noqa: B023
            if fuzzer.random.random() < restarts or now == requests - 1:
                look = {"move" if storage.core.move.is_closed else "describe": {}}
                reply, _ = handle(storage.core, pb.Request(**look), EMPTY, now)
                assert not reply.HasField("failure") and reply.ByteSize() < 1 << 20
                assert reply.info.takes_digests
                before = contents(storage.core)
                storage.close()
                drop_tables(storage.core)
                storage = open_limited(folder, shards, tier)
                assert contents(storage.core) == before
                for table in storage.core.catalog:
                    kinds = table.spec.tier, table.spec.storage_dtype, type(table.spec.optimizer).__name__
                    seen.update(kinds if table.written and table.rows.stored else ())
                    seen["cache overflow"] += bool(table.disk) and table.disk.cache.size < table.rows.stored
    finally:
        storage.close()
        drop_tables(storage.core)
    return seen


LONG_RUNS = [pytest.param(range(start, start + 2000), marks=pytest.mark.soak) for start in (1000, 3000)]


def fuzz_each(seeds, folder, **options):
    seen, tier = Counter(), small_tier(folder.with_name("rows"), cache_bytes=100)
    for seed in seeds:
        try:
            seen += fuzz(seed, folder, tier, **options)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        shutil.rmtree(folder)
    return seen


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.slow), *LONG_RUNS], ids=str
)
def test_nothing_that_is_accepted_is_fatal(seeds, tmp_path, quick_storage):
    seen = fuzz_each(seeds, tmp_path / "data")
    # A move closes the shard to much else, so it has runs of its own.
    seen += fuzz_each(seeds[::10], tmp_path / "data", weights=WEIGHTS_FOR_MOVES, requests=120)
    changes = [name for name, operation in OPERATIONS.items() if operation.check and operation.logged]
    changes = [name for name in changes if name not in ("pairing",)]
    events = ["refused", "commit by digest", "changed rows", "delete by write", "delete by part", "state"]
    events += ["disk", "cache overflow", "float16", "bfloat16", "RowwiseAdam", "resize"]
    assert [name for name in [*changes, *events] if not seen[name]] == []


VIEW_RUNS = [
    range(20),
    pytest.param(range(20, 30), marks=pytest.mark.slow),
    pytest.param(range(30, 400), marks=pytest.mark.soak),
]


@pytest.mark.parametrize("seeds", VIEW_RUNS, ids=str)
def test_a_view_changes_nothing_and_gives_the_tables_of_its_freeze(
    seeds, tmp_path, quick_storage, monkeypatch
):
    """Pieces hold a few rows, expired rows keep their slots, and a shard has room for only a few views."""
    monkeypatch.setattr("pserver.shard.tables.table.ROW_FILE_BYTES", 150)
    monkeypatch.setattr("pserver.shard.core.frozen_view.ROW_FILE_BYTES", 16)
    monkeypatch.setattr("pserver.shard.tables.table.Table.sweep", lambda *_: None)
    monkeypatch.setattr("pserver.shard.core.views.MAX_VIEWS", 14)
    monkeypatch.setattr("pserver.shard.core.views.KEPT_FROM_FEEDS", 0)
    seen = fuzz_each(seeds, tmp_path / "data", weights=WEIGHTS_FOR_VIEWS, requests=600, restarts=0.003)
    events = [
        "view of tables that have changed",
        "view of changes",
        "view of removals",
        "piece again",
        "view lost",
    ]
    assert [name for name in events if not seen[name]] == []


@pytest.mark.parametrize("seeds", VIEW_RUNS, ids=str)
def test_a_ranking_changes_nothing_and_gives_rows_of_its_piece(seeds, tmp_path, quick_storage):
    seen = fuzz_each(seeds, tmp_path / "data", weights=WEIGHTS_FOR_RANKINGS, requests=400, restarts=0.003)
    assert seen["ranking"]
