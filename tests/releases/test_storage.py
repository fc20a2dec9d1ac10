"""Today's code goes on from a release's data directories and checkpoints, to the bits of an undisturbed run."""

import contextlib
import json

import pserver
from pserver_proto import shard_pb2 as pb
from tests.support import free_address, stub, wait_until

from .installs import RELEASES, TODAY
from .jobs import HALF_WAY, STEPS, as_rank, train_together
from .trainer import Trainer


@contextlib.contextmanager
def job_killed_afterwards(release, data_dir):
    """A job wholly of the release, half-way through. Each shard has a snapshot, and steps in the log after it."""
    addresses = [free_address(), free_address()]
    with contextlib.ExitStack() as trainers:
        with release.shards(addresses, data_dir, "--log-limit=16K"):
            ranks = [trainers.enter_context(release.trainer(addresses, **as_rank(rank))) for rank in (0, 1)]
            train_together(ranks, HALF_WAY - 3)
            wait_until(lambda: all(newest_snapshots(data_dir)))
        # Back at the default limit, the shards take no more snapshots.
        before = newest_snapshots(data_dir)
        with release.shards(addresses, data_dir):
            train_together(ranks, HALF_WAY)
            yield addresses, ranks
    assert newest_snapshots(data_dir) == before


def newest_snapshots(data_dir):
    """Each shard's, or None. A kill may leave an older one beside it, which the next start removes."""
    return [max(data_dir.glob(f"shard-{i}/snapshot-*[0-9]"), default=None) for i in (0, 1)]


def rounds(addresses):
    """Each shard's own account of the open round. Asking commits nothing."""
    return [stub(address).Call(pb.Request(describe=pb.Describe()), timeout=60).round for address in addresses]


def is_waiting_for_rank_1(addresses):
    return all(state.step == HALF_WAY and state.waiting_for == [1] for state in rounds(addresses))


def is_decided_but_not_committed(addresses):
    return all(state.step == HALF_WAY and state.ready.step == HALF_WAY + 1 for state in rounds(addresses))


def job_status(install, addresses):
    job = json.loads(install.pserver("status", "--json", "--timeout=60", "--addresses", ",".join(addresses)))[
        "job"
    ]
    return job["step"], job["waiting_for"]


def test_shards_killed_with_one_ranks_part_logged(release, sync_bits, tmp_path):
    with job_killed_afterwards(release, tmp_path) as (addresses, ranks):
        ranks[0].begin("train", HALF_WAY + 1)
        wait_until(lambda: is_waiting_for_rank_1(addresses))
        assert job_status(release, addresses) == (HALF_WAY, [1])

    with pserver.LocalCluster(2, data_dir=tmp_path) as cluster:
        assert job_status(TODAY, cluster.addresses) == (HALF_WAY, [1])
        # With no rank 0 alive, this step can end only on the part that the release logged.
        with Trainer(cluster.addresses, **as_rank(1)) as second:
            second.train(HALF_WAY + 1)
            with Trainer(cluster.addresses, **as_rank(0)) as first:
                assert first.step() == HALF_WAY + 1
                train_together([first, second], STEPS)
                assert first.bits() == sync_bits


def test_shards_killed_with_a_round_decided_but_not_committed(release, sync_bits, tmp_path):
    with job_killed_afterwards(release, tmp_path) as (addresses, ranks):
        # A small step's commit rides on the ranks' next message, and they send none.
        train_together(ranks, HALF_WAY + 1)
        assert is_decided_but_not_committed(addresses)
        assert job_status(release, addresses) == (HALF_WAY + 1, [])

    with (
        pserver.LocalCluster(2, data_dir=tmp_path) as cluster,
        Trainer(cluster.addresses, **as_rank(0)) as first,
        Trainer(cluster.addresses, **as_rank(1)) as second,
    ):
        assert first.step() == second.step() == HALF_WAY + 1
        train_together([first, second], STEPS)
        assert first.bits() == sync_bits


def test_a_job_with_a_round_decided_but_not_committed_is_resized(release, sync_bits, tmp_path):
    with job_killed_afterwards(release, tmp_path) as (addresses, ranks):
        train_together(ranks, HALF_WAY + 1)
        assert is_decided_but_not_committed(addresses)

    with (
        pserver.LocalCluster(2, data_dir=tmp_path) as cluster,
        Trainer(cluster.addresses, **as_rank(0) | {"world_size": 3}, resize=True) as of_three,
        Trainer(cluster.addresses, **as_rank(0), resize=True) as first,
        release.trainer(cluster.addresses, **as_rank(1)) as second,
    ):
        assert of_three.step() == first.step() == second.step() == HALF_WAY + 1
        train_together([first, second], STEPS)
        assert first.bits() == sync_bits


def test_a_checkpoint_loads(release, shards, async_bits, tmp_path):
    addresses = [free_address(), free_address()]
    with release.shards(addresses, tmp_path / "data"), release.trainer(addresses) as old:
        old.train(HALF_WAY)
        old.save(tmp_path / "checkpoint", "dense weights")
        saved = old.bits()

    with Trainer(shards) as new:
        assert new.load(tmp_path / "checkpoint") == "dense weights"
        assert new.step() == HALF_WAY
        assert new.bits() == saved
        new.train(STEPS)
        assert new.bits() == async_bits


def test_release_1_loads_a_series_full_checkpoint_and_refuses_an_increment(shards, async_bits, tmp_path):
    series = pserver.Checkpoints(tmp_path / "series")
    with Trainer(shards) as new:
        for step in (HALF_WAY, HALF_WAY + 1):
            new.train(step)
            series.save(new.client, extra=b"dense weights")

    addresses, increment = [free_address(), free_address()], series.path(HALF_WAY + 1)
    with RELEASES[0].shards(addresses, tmp_path / "data"), RELEASES[0].trainer(addresses) as old:
        assert old.load(series.path(HALF_WAY)) == "dense weights"
        done = RELEASES[0].attempt("-m", "pserver", "load", increment, "--addresses", ",".join(addresses))
        assert (
            done.returncode == 1 and f"{increment}/manifest.json' has format 2, newer than 1" in done.stderr
        )
        assert old.step() == HALF_WAY
        old.train(STEPS)
        assert old.bits() == async_bits
