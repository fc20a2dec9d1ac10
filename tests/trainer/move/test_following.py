"""What clients see of a move, and what the mover refuses, on cores in this process."""

import itertools
import time

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.batches.pushes import Merged
from pserver_trainer.connection import router_of
from pserver_trainer.follow.clusters import Cluster
from pserver_trainer.follow.follower import Follower
from pserver_trainer.move import attempt
from pserver_trainer.move.handover import merged_job
from pserver_trainer.move.progress import Progress
from pserver_trainer.protocol.shards import Answer
from tests.direct import make_tables, new_cores, train
from tests.support import column, plain_table

from .network import Network


@pytest.fixture
def network():
    return Network()


def use_every_call(network, addresses, mode, folder):
    """Yields what each call returns."""
    ids = np.arange(12)
    with network.connect(addresses, mode) as client:
        dense, sparse = tables = make_tables(client)
        dense.assign(ids, np.ones((12, 2)))
        train(client, tables, [0, 0])
        client.save(folder / "saved")
        yield client.pull({dense: ids, sparse: ids})[sparse].tolist()
        sparse.delete([0, 1, 2])
        client.skip_step("a bad batch")
        yield sparse.contains(ids).tolist(), dense.state(ids)["m"].tolist(), sparse.count(), dense.steps()
        yield sorted(key for found, _ in sparse.scan() for key in found.tolist())
        yield sorted(key for found, _, _ in sparse.changes() for key in found.tolist())
        yield dense.top_k([1.0, 2.0], 3)[0].tolist()
        client.drop_table("dense")
        yield client.tables()
        client.load(folder / "saved")
        train(client, tables, [1])
        yield dense.to_dense().tolist(), sparse.pull(ids).tolist(), client.step


@pytest.mark.parametrize(
    "stride", [pytest.param(7, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.soak)]
)
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_no_call_shows_a_move_that_comes_before_or_after_any_one_of_its_messages(
    mode, stride, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(attempt, "_DROP_SECONDS", 0.0)
    calm = Network()
    expected, outcomes = list(use_every_call(calm, calm.add(2), mode, tmp_path)), []

    def run(place):
        network = Network()
        old = network.add(2)
        outcome = network.move_at(place, old, network.add(3))
        assert list(use_every_call(network, old, mode, tmp_path)) == expected, f"with a move at {place}"
        assert not any(core.rounds.running for core in network.cores.values() if not core.move.is_closed)
        outcomes.extend(outcome)

    for runs in itertools.count():
        run(runs * stride)
        if len(outcomes) <= runs:
            break
    assert outcomes.count("moved") > 3 * outcomes.count("refused") > 0


def test_early_rows_and_merged_gradients_outlive_their_sections(network):
    clusters = [network.add(count) for count in (2, 3, 2)]
    client, ids = network.connect(clusters[0]), np.arange(12)[::-1].copy()
    table = plain_table(client, sections=[1, 11])
    plan = router_of(table).plan(ids)
    gradient = Merged(plan, -plan.grouped[:, None].astype(np.float32))
    for moves, (old, new) in enumerate(itertools.pairwise(clusters), 1):
        table.prefetch(ids)
        table.pull(ids[:1])
        network.move(old, new)
        client.push({table: gradient})
        assert table.pull(ids)[:, 0].tolist() == (moves * ids).tolist()
    assert column(network.connect(clusters[0]).table("t")) == [2 * key for key in range(12)]


def test_a_cursor_expires_with_the_move_and_a_feed_that_has_begun_is_read_to_its_end(network):
    old, new = network.add(2), network.add(1)
    table = plain_table(network.connect(old))
    changes = table.changes()
    network.move(old, new)
    assert sum(len(ids) for ids, _, _ in changes) == 12
    with pytest.raises(pserver.CursorExpired, match="a move"):
        table.changes(changes.cursor)


@pytest.mark.slow
def test_a_follower_goes_on_when_either_of_its_clusters_moves(network):
    source, serving = network.add(2), network.add(1)
    table = plain_table(network.connect(source))
    clusters = [Cluster(network.shards(addresses), network, "", "") for addresses in (source, serving)]
    follower = Follower(*clusters, buffer=1 << 20)
    follower.poll()
    for steps, old in enumerate((source, serving), 1):
        network.move(old, network.add(3))
        table.push([0], [[-1]])
        with pytest.raises(pserver.PServerError, match="has moved to"):
            follower.poll()
        follower.poll()
        assert column(network.connect(serving, "read").table("t"))[0] == steps


def test_a_target_that_is_not_fit_is_refused_before_anything_changes(network):
    old, used, small, left = (network.add(2) for _ in range(4))
    plain_table(network.connect(old), height=100_000)
    plain_table(network.connect(used), "other")
    network.cores[small[1]].catalog.budget.limit = 1000
    network.move(left, network.add(1))
    for target, kind, text in [
        (used, pserver.ClusterMismatch, "holds table 'other', and a move needs empty shards"),
        (small, pserver.OutOfSpace, f"{small[1]}.*needs .* of memory"),
        (small[::-1], pserver.ClusterMismatch, "is shard 1 of 2, but is listed as shard 0"),
        (old, pserver.ClusterMismatch, "in both --from and --to"),
        (left, pserver.ClusterMismatch, "has moved"),
    ]:
        with pytest.raises(kind, match=text):
            network.move(old, target)
    assert not any(network.cores[address].move.record.number for address in [*old, *used, *small])
    with pytest.raises(pserver.ClusterMismatch, match="has already moved"):
        network.move(left, small)


def test_a_table_on_the_disk_tier_needs_a_target_that_has_one(network, tmp_path):
    old = network.add(1, tmp_path)
    plain_table(network.connect(old), tier="disk")
    with pytest.raises(ValueError, match="started without --disk-dir"):
        network.move(old, network.add(1))
    assert not any(core.move.record.number for core in network.cores.values())


def test_a_client_that_has_slept_through_a_move_away_and_back_is_told_to_connect_again(network):
    home, away, back = network.add(1), network.add(1), network.add(1)
    table = make_tables(network.connect(home))[0]
    network.move(home, away)
    network.cores[home[0]] = network.cores.pop(back[0])
    network.move(away, home)
    with pytest.raises(pserver.ClusterMismatch, match=r"a move has filled this address.*connect again"):
        table.pull([0])


def test_a_shard_that_knows_no_moves_is_named(network):
    old, new = network.add(1), network.add(2)
    network.around = lambda core, _, deliver: (
        Answer(pb.Reply(), EMPTY) if core is network.cores[new[1]] else deliver()
    )
    with pytest.raises(pserver.PServerError, match=f"--to: shard 1 \\({new[1]}\\) is too old"):
        network.move(old, new)


def test_writers_that_the_passes_cannot_catch_are_slowed_down(network, monkeypatch):
    monkeypatch.setattr(attempt, "SHORT_PASS_SECONDS", 0)
    monkeypatch.setattr(attempt, "SMALL_PASS_BYTES", 0)
    old, new = network.add(2), network.add(3)
    table, pushes = plain_table(network.connect(old)), []

    class Racing(Progress):
        def end_pass(self, size, seconds):
            if not network.cores[old[0]].leases.in_force(time.monotonic()):
                pushes.append(table.push(np.arange(12), -np.ones((12, 1))))

    network.move(old, new, Racing())
    assert 1 < len(pushes) < attempt.MAX_PASSES - 1 and column(table) == [len(pushes)] * 12


def test_the_job_that_moves_has_the_newest_run_every_fence_and_only_whole_leaving_parts():
    def job(run, *seats, **fields):
        members = [pb.Member(client=fence, fence=fence, holding=holding) for fence, holding in seats]
        return pb.Job(run=run, members=members, setup=[pb.Marks(marks=[1])], **fields)

    leave, push = pb.Part.LEAVE, pb.Part.PUSH
    first = job(2, (1, leave), (5, leave), (1, push))
    second = job(2, (1, leave), (4, None), (7, push), retired=True)
    assert merged_job([first, second]) == job(2, (1, leave), (5, None), (7, None), retired=True)
    assert merged_job([job(1, (9, leave)), job(2, (1, leave))]) == job(2, (1, None))
    assert merged_job([pb.Job(run=2, retired=True), job(2, (1, None))]) == job(2, (1, None), retired=True)


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("new_count", [2, 3])
def test_a_push_that_finds_the_cluster_gone_is_refused_if_its_table_has_been_made_again(
    network, mode, new_count
):
    old, new = network.add(2), network.add(new_count)
    client = network.connect(old, mode)
    stale = plain_table(client, sections=[1, 11])
    stale.push([0], [[-1]])
    client.drop_table("t")
    remade = plain_table(client, height=20)
    network.move(old, new)
    with pytest.raises(pserver.PServerError, match="another spec"):
        stale.push([0, 11], [[-1], [-1]])
    assert column(remade) == [0] * 20


def stop_mover_at(network, old, new, stage):
    """The mover is killed just before its first message of this stage."""
    plain = network.around

    def around(core, request, deliver):
        if request.move.stage == stage:
            raise SystemExit
        return deliver()

    network.around = around
    with pytest.raises(SystemExit):
        network.move(old, new)
    network.around = plain


def test_new_shards_that_a_client_has_followed_to_need_neither_the_mover_nor_the_old_shards(network):
    old, new = network.add(2), network.add(3)
    table = plain_table(network.connect(old))
    stop_mover_at(network, old, new, pb.Move.ARRIVED)
    with pytest.raises(pserver.ClusterMismatch, match="a move is filling it"):
        network.connect(new)
    table.push([0], [[-1]])
    for address in old:
        del network.cores[address]
    assert column(network.connect(new).table("t")) == [1, *[0] * 11]


def test_an_old_shard_0_that_loses_its_data_in_the_pause_is_named_with_the_way_out(network):
    old, new = network.add(2), network.add(3)
    network.connect(old)
    stop_mover_at(network, old, new, pb.Move.LEFT)
    network.cores[old[0]] = new_cores(2)[0]
    with pytest.raises(pserver.ClusterMismatch, match=f"whether the cluster has moved to {','.join(new)}"):
        network.connect(old)
