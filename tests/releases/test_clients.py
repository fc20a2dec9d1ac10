"""A release's client on today's shards gives the bits that today's client gives."""

import pytest

import pserver

from .jobs import HALF_WAY, STEPS, as_rank, train_together
from .trainer import Trainer

with_and_without_shared_memory = pytest.mark.parametrize(
    "shared_memory", [True, False], ids=["memory", "tcp"]
)


@with_and_without_shared_memory
def test_it_trains_asynchronously(release, shards, async_bits, shared_memory):
    with release.trainer(shards, shared_memory=shared_memory) as old:
        old.train(STEPS)
        assert old.shares_memory() == shared_memory
        assert old.bits() == async_bits


@with_and_without_shared_memory
def test_it_shares_a_job_with_a_rank_of_todays(release, shards, sync_bits, shared_memory):
    with (
        release.trainer(shards, **as_rank(0), shared_memory=shared_memory) as old,
        Trainer(shards, **as_rank(1), shared_memory=shared_memory) as new,
    ):
        train_together([old, new], STEPS)
        assert old.shares_memory() == shared_memory
        assert old.bits() == new.bits() == sync_bits


def test_it_saves_and_loads(release, shards, async_bits, tmp_path):
    with release.trainer(shards) as old:
        old.train(HALF_WAY)
        old.save(tmp_path, "dense weights")
        old.train(HALF_WAY + 3)

        assert old.load(tmp_path) == "dense weights"
        assert old.step() == HALF_WAY
        old.train(STEPS)
        assert old.bits() == async_bits


def test_it_saves_a_running_job_with_a_read_only_token(release, sync_bits, tmp_path, monkeypatch):
    monkeypatch.setenv("PSERVER_TOKEN", "may-write")
    monkeypatch.setenv("PSERVER_READ_TOKEN", "may-only-read")
    with (
        pserver.LocalCluster(2) as cluster,
        Trainer(cluster.addresses, **as_rank(0)) as first,
        Trainer(cluster.addresses, **as_rank(1)) as second,
    ):
        train_together([first, second], STEPS)
        with release.trainer(cluster.addresses, token="may-only-read") as reader:
            reader.save(tmp_path, "")
            assert reader.is_denied_a_write()

    with pserver.LocalCluster(2) as cluster, Trainer(cluster.addresses) as new:
        new.load(tmp_path)
        assert new.step() == STEPS
        assert new.bits() == sync_bits
