"""Snapshots bound the time of a replay, which for small steps is far from its bytes."""

import contextlib

import numpy as np
import pytest

import pserver
from pserver.shard.storage import replay_time
from pserver.shard.storage.replay_time import ReplayTime, replay_limit
from pserver_proto import shard_pb2 as pb
from tests.direct import catalog, connect, open_storage, take_snapshot

pytestmark = pytest.mark.usefixtures("quick_storage")


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(replay_time, "_LEAST_LIMIT_SECONDS", 0.02)


def steps_until_snapshot(storage, client, tables=1, most=200):
    made = [client.table(f"t{i}", height=16, dim=1, optimizer=pserver.SGD()) for i in range(tables)]
    for step in range(most):
        if storage.wants_snapshot():
            return step
        client.push(dict.fromkeys(made, (np.arange(16), np.ones((16, 1)))))
    return None


@pytest.mark.parametrize("job", [None, "job"])
def test_tiny_steps_ask_for_snapshots_and_sooner_if_they_name_more_tables(tmp_path, short_limit, job):
    with contextlib.closing(open_storage(tmp_path)) as storage:
        client, counts = connect([storage.core], job), []
        for tables in (1, 1, 4):
            counts.append(steps_until_snapshot(storage, client, tables))
            take_snapshot(storage)
        assert 30 < counts[0] <= counts[1] < 60 and 5 < counts[2] < counts[1] / 2


def test_a_restart_counts_what_it_has_replayed(tmp_path, short_limit):
    with contextlib.closing(open_storage(tmp_path)) as storage:
        assert steps_until_snapshot(storage, connect([storage.core]), most=30) is None
        storage.begin_snapshot().view.close()
    with contextlib.closing(open_storage(tmp_path)) as storage:
        assert 0 < steps_until_snapshot(storage, connect([storage.core])) < 30


def test_steps_that_are_logged_during_a_snapshot_count_towards_the_next(tmp_path, short_limit):
    with contextlib.closing(open_storage(tmp_path)) as storage:
        client = connect([storage.core])
        writer = storage.begin_snapshot()
        assert steps_until_snapshot(storage, client)
        storage.finish_snapshot(writer)
        assert storage.wants_snapshot()


def test_a_log_limit_alone_decides_if_it_is_given(tmp_path, short_limit):
    with contextlib.closing(open_storage(tmp_path, log_limit=1 << 30)) as storage:
        assert steps_until_snapshot(storage, connect([storage.core]), most=80) is None


def test_filling_tables_counts_but_one_table_is_no_reason_for_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_time, "_LEAST_LIMIT_SECONDS", 0.01)
    with contextlib.closing(open_storage(tmp_path)) as storage:
        client = connect([storage.core])
        client.table("t", height=1 << 20, dim=4, optimizer=pserver.SGD())
        assert not storage.wants_snapshot()
        for _ in range(7):
            client.drop_table("t")
            client.table("t", height=1 << 20, dim=4, optimizer=pserver.SGD())
        assert storage.wants_snapshot()


def test_the_default_limit_comes_long_before_256_mib_of_tiny_steps_and_grows_with_the_tables():
    estimate, step = ReplayTime(catalog()), pb.Request(write=pb.Write(rows=[pb.Rows()]))
    for _ in range(30_000):
        estimate.count(step, 640)
    assert replay_limit(1 << 20) < estimate.seconds < replay_limit(4 << 30)
