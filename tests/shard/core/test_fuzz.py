"""Whatever a shard accepts, it must apply, describe, snapshot and replay to the same state."""

import shutil
from collections import Counter

import pytest

from pserver.shard.core.dispatch import handle
from pserver.shard.core.operations import OPERATIONS, operation_of
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_MESSAGE_LENGTH
from pserver_proto.wire.payload import EMPTY
from tests.direct import contents, open_storage, take_snapshot

from .fuzzer import Fuzzer

REQUESTS = 250


def open_limited(folder, shards):
    storage = open_storage(folder, 0, shards)
    storage.core.catalog.budget.limit = storage.core.pull_limit = 1 << 20
    return storage


def fuzz(seed, folder):
    """Counts the operations that reached the log, and the refusals."""
    fuzzer, seen = Fuzzer(seed), Counter()
    shards = fuzzer.random.randint(1, 2)
    storage = open_limited(folder, shards)

    def send(now):
        request, payload = fuzzer.next(storage.core)
        logged = storage.log.written
        try:
            reply, _ = handle(storage.core, request, payload, now)
            storage.core.catch_up()
        except Exception as error:
            error.add_note(f"at {str(request)[:2000]}")
            raise
        name = "commit" if request.HasField("commit") else operation_of(request).name
        seen[name] += storage.log.written > logged
        if reply.HasField("failure"):
            assert (
                reply.failure.code != pb.Failure.INTERNAL and len(reply.failure.message) <= MAX_MESSAGE_LENGTH
            )
            seen["refused"] += 1

    try:
        for now in range(REQUESTS):
            send(now)
            if fuzzer.random.random() < 0.02:
                take_snapshot(storage, between=lambda: send(now))  # noqa: B023
            if fuzzer.random.random() < 0.04 or now == REQUESTS - 1:
                reply, _ = handle(storage.core, pb.Request(describe={}), EMPTY, now)
                assert not reply.HasField("failure") and reply.ByteSize() < 1 << 20
                before = contents(storage.core)
                storage.close()
                storage = open_limited(folder, shards)
                assert contents(storage.core) == before
    finally:
        storage.close()
    return seen


LONG_RUNS = [pytest.param(range(start, start + 2000), marks=pytest.mark.soak) for start in (1000, 3000)]


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.slow), *LONG_RUNS], ids=str
)
def test_nothing_that_is_accepted_is_fatal(seeds, tmp_path, quick_storage):
    seen = Counter()
    for seed in seeds:
        try:
            seen += fuzz(seed, tmp_path / "data")
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        shutil.rmtree(tmp_path / "data")
    changes = [name for name, operation in OPERATIONS.items() if operation.check and operation.logged]
    assert [name for name in [*changes, "refused"] if not seen[name]] == []
