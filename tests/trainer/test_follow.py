"""The follower between cores in this process, one poll at a time."""

import contextlib
import itertools
import logging
import shutil
import time

import numpy as np
import pytest

import pserver
from pserver.shard.core.shard import ShardCore, new_lineage
from pserver_proto import shard_pb2 as pb
from pserver_trainer.follow.clusters import CannotFollow, Cluster
from pserver_trainer.follow.follower import Follower
from pserver_trainer.follow.running import keep_following
from pserver_trainer.follow.spool import remove_abandoned_folders, temporary_folder
from pserver_trainer.protocol.shards import Shards
from tests.direct import (
    DirectTransport,
    catalog,
    connect,
    contents,
    make_tables,
    new_cores,
    open_storage,
    recovered,
    train,
    without_storage_options,
)
from tests.support import plain_table

pytestmark = pytest.mark.usefixtures("quick_storage")


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))


class Killed(BaseException):
    pass


def follower_of(source, target, *, buffer=1 << 20, takeover=False, before=lambda shard, request: None):
    def cluster(cores, flag, before):
        shards = Shards([f"direct:{i}" for i in range(len(cores))], time.monotonic, 1.0, 0.05)
        return Cluster(shards, DirectTransport(cores, before), flag, "")

    return Follower(
        cluster(source, "--from", lambda shard, request: None),
        cluster(target, "--addresses", before),
        buffer=buffer,
        takeover=takeover,
    )


def rows_of(cores):
    """Each table's stored rows, as a reader finds them."""
    client = connect(cores)
    return {
        name: {
            int(key): row.tobytes()
            for ids, values in client.table(name).scan()
            for key, row in zip(ids, values, strict=True)
        }
        for name in client.tables()
    }


def emptied(cores, *shards):
    for shard in shards or range(len(cores)):
        cores[shard] = ShardCore(catalog(shard, len(cores)), new_lineage())


def poll_after_a_failure(follower):
    with pytest.raises(pserver.PServerError) as failure:
        follower.poll()
    assert not isinstance(failure.value, CannotFollow)
    follower.poll()


class Pair:
    """A job that has taken some steps, and a serving cluster that has been brought to the last of them."""

    def __init__(self, source=2, target=3, **options):
        self.source = new_cores(source)
        self.target = new_cores(target) if isinstance(target, int) else target
        self.client = connect(self.source, "job")
        self.tables = make_tables(self.client)
        self.train(5)
        self.follower = follower_of(self.source, self.target, **options)
        self.follower.poll()
        self.progress = self.follower.progress

    def train(self, steps):
        train(self.client, self.tables, range(self.client.step, self.client.step + steps))

    def assert_level(self):
        assert rows_of(self.target) == rows_of(self.source)
        assert {core.rounds.job.step for core in self.target} == {self.client.step}
        assert not any(len(core.views) for core in self.source)


@pytest.mark.parametrize(("source", "target"), [(1, 1), (2, 3), (3, 1)])
def test_steps_deletes_and_expiries_arrive_in_one_round_for_each_poll(source, target):
    pair, seen = Pair(source, target), set()
    for poll in range(25):
        pair.train(1 + poll % 6)
        pair.tables[poll % 2].delete([poll % 12, 3])
        before = pair.target[0].rounds.job.round
        pair.follower.poll()
        assert pair.target[0].rounds.job.round == before + 1
        pair.assert_level()
        seen |= rows_of(pair.target)["sparse"].keys()
    assert seen > rows_of(pair.target)["sparse"].keys()
    assert (pair.progress.loads, pair.progress.comparisons) == (2, 0)
    assert not any(table.form.state_width for core in pair.target for table in core.catalog)
    assert all(len(core.rounds.job.recent) + len(core.rounds.job.setup) == 2 for core in pair.target)


@pytest.mark.parametrize(("height", "disks"), [(10**9, 3), (40, 2)])
def test_a_narrow_table_on_disk_is_served_from_disk_if_every_shard_has_one(tmp_path, height, disks):
    source, target = new_cores(2, tmp_path / "from"), new_cores(3, tmp_path / "to")
    target[disks:] = new_cores(3)[disks:]
    client, ids = connect(source), [*range(30), height - 1]
    options = {"storage_dtype": "bfloat16", "init": pserver.Normal(), "optimizer": pserver.RowwiseAdam()}
    table = client.table("t", height=height, dim=3, tier="disk", **options)
    client.table("small", height=None, dim=3, **options).push([1], np.ones((1, 3)))

    def assert_level_after_a_poll(follower):
        follower.poll()
        for name in ("t", "small"):
            assert connect(target).table(name).pull(ids).tobytes() == client.table(name).pull(ids).tobytes()

    table.push([1, 2, height - 1], np.ones((3, 3)))
    client.save(tmp_path / "c")
    assert_level_after_a_poll(follower := follower_of(source, target))
    table.push([2, 3, 4], np.ones((3, 3)))
    table.delete([1, 5])
    assert_level_after_a_poll(follower)
    client.load(tmp_path / "c")  # Ids 3 and 4 are unwritten again, so the source does not show them.
    assert_level_after_a_poll(follower)
    assert (follower.progress.loads, follower.progress.comparisons) == (2, 2)
    assert_level_after_a_poll(follower := follower_of(source, target))
    assert (follower.progress.loads, follower.progress.rows) == (0, 0)

    served = connect(target).table("t")
    assert (served.storage_dtype, served.tier) == ("bfloat16", "disk" if disks == 3 else "memory")
    assert connect(target).table("small").tier == "memory"
    assert sum(core.catalog.get("t").rows.stored for core in target) == (5 if disks == 3 else height)


def test_serving_shards_that_would_ignore_the_storage_type_are_refused():
    source, target = new_cores(1), new_cores(1)
    connect(source).table("t", height=4, dim=1, storage_dtype="float16")
    with pytest.raises(CannotFollow, match=r"--addresses: .* too old for storage_dtype='float16'"):
        follower_of(source, target, before=without_storage_options(target, 0)).poll()
    assert not list(target[0].catalog)


def test_an_idle_source_costs_no_round_and_no_lag():
    pair = Pair()
    before, frozen_at = contents(pair.target[0]), pair.progress.frozen_at
    pair.follower.poll()
    assert contents(pair.target[0]) == before
    assert pair.progress.frozen_at > frozen_at


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_spec_is_kept_but_for_its_optimizer_and_sections_that_do_not_fit(dtype):
    source, target = new_cores(2), new_cores(3)
    client = connect(source)
    spec = {"dtype": dtype, "sections": [2, 10], "optimizer": pserver.Adam(), "init": pserver.Normal(std=1)}
    table = plain_table(client, dim=3, **spec)
    for follower in [follower_of(source, target)] * 2 + [follower_of(source, target)]:
        table.push([1, 11], np.ones((2, 3), dtype))
        follower.poll()
        assert rows_of(target) == rows_of(source)
        client.table("t", tag="model 7")
    served = target[0].catalog.get("t").spec
    assert (served.optimizer, served.sections, served.tag) == (pserver.SGD(), None, "model 7")


def test_tables_come_go_and_change_their_spec():
    pair = Pair()
    for change in (
        lambda: plain_table(pair.client).assign([1], [[2]]),
        lambda: (pair.client.drop_table("t"), plain_table(pair.client)),
        lambda: (pair.client.drop_table("t"), plain_table(pair.client, dim=4, tag="a")),
        lambda: (pair.client.drop_table("t"), plain_table(pair.client, dim=4, tag="b")),
        lambda: pair.client.drop_table("t"),
    ):
        change()
        pair.train(1)
        pair.follower.poll()
        pair.assert_level()
        tags = [{t.spec.name: t.spec.tag for t in cores[0].catalog} for cores in (pair.source, pair.target)]
        assert tags[0] == tags[1]


def test_a_new_follower_sends_only_the_difference_and_drops_what_was_dropped_meanwhile():
    pair = Pair()
    plain_table(pair.client)
    pair.follower.poll()
    pair.client.drop_table("t")
    pair.tables[0].assign([0], [[1, 2]])
    pair.tables[1].delete([next(iter(rows_of(pair.source)["sparse"]))])
    pair.tables[1].assign([99], pair.tables[1].pull([99]))
    second = follower_of(pair.source, pair.target)
    second.poll()
    pair.assert_level()
    assert (second.progress.rows, second.progress.comparisons, second.progress.loads) == (3, 2, 0)


def test_a_load_takes_the_serving_cluster_back_too(tmp_path):
    pair = Pair()
    pair.client.save(tmp_path / "early")
    pair.train(7)
    pair.follower.poll()
    pair.client.load(tmp_path / "early")
    pair.follower.poll()
    pair.assert_level()
    assert (pair.progress.step, pair.progress.comparisons, pair.progress.loads) == (5, 2, 2)


def test_changes_over_the_buffer_are_loaded(caplog):
    pair = Pair(buffer=64)
    pair.train(5)
    pair.follower.poll()
    pair.assert_level()
    assert pair.progress.loads == 4
    assert "--buffer" in caplog.text


def test_a_source_that_comes_back_empty_wipes_nothing(tmp_path, caplog):
    pair = Pair()
    pair.client.save(tmp_path / "saved")
    pair.train(3)
    pair.follower.poll()
    served, frozen_at = rows_of(pair.target), pair.progress.frozen_at
    emptied(pair.source)
    poll_after_a_failure(pair.follower)
    pair.client = connect(pair.source, "job")
    pair.client.drop_table("another")
    pair.tables = make_tables(pair.client)
    pair.follower.poll()
    assert (pair.progress.frozen_at, pair.progress.kept_tables) == (frozen_at, 2)
    assert caplog.text.count("still serving the old rows of 2 tables") == 1
    second = follower_of(pair.source, pair.target, takeover=True)
    second.poll()
    assert (rows_of(pair.target), pair.target[0].rounds.job.step) == (served, 8)
    pair.client.load(tmp_path / "saved", tables=["sparse"])
    second.poll()
    assert rows_of(pair.target) == served | {"sparse": rows_of(pair.source)["sparse"]} != served
    pair.client.load(tmp_path / "saved")
    second.poll()
    pair.assert_level()


def test_the_last_table_is_dropped_beside_one_that_is_kept():
    source, target = new_cores(1), new_cores(1)
    plain_table(connect(target))
    client, follower = connect(source), follower_of(source, target, takeover=True)
    client.table("followed", height=1, dim=1)
    follower.poll()
    client.drop_table("followed")
    follower.poll()
    assert list(rows_of(target)) == ["t"]


def test_a_source_that_has_lost_one_shard_is_waited_for(tmp_path):
    pair = Pair()
    pair.client.save(tmp_path / "saved")
    served = contents(pair.target[0])
    emptied(pair.source, 1)
    for _ in range(3):
        with pytest.raises(pserver.ClusterMismatch):
            pair.follower.poll()
    assert contents(pair.target[0]) == served
    pair.client.load(tmp_path / "saved")
    pair.train(2)
    pair.follower.poll()
    pair.assert_level()


@pytest.mark.parametrize("lost", [(0,), (2,), (0, 1, 2)])
def test_serving_shards_that_come_back_empty_are_filled_again(lost):
    pair = Pair()
    emptied(pair.target, *lost)
    pair.train(2)
    poll_after_a_failure(pair.follower)
    pair.assert_level()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_serving_shard_replays_its_rounds_and_is_mended_if_it_has_lost_some(tmp_path, shards):
    storage = open_storage(tmp_path / "data", 0, shards)
    pair = Pair(target=[storage.core, *new_cores(shards)[1:]])
    shutil.copytree(tmp_path / "data", tmp_path / "old")
    for _ in range(3):
        pair.train(3)
        pair.follower.poll()
    expected = contents(storage.core)
    storage.close()
    assert recovered(tmp_path / "data", 0, shards) == expected
    storage = open_storage(tmp_path / "old", 0, shards)
    pair.target[0] = storage.core
    poll_after_a_failure(pair.follower)
    pair.assert_level()
    assert (pair.progress.comparisons, pair.progress.loads) == ((2, 2) if shards == 1 else (0, 4))
    storage.close()


@pytest.mark.parametrize("holds_parts", [False, True])
def test_serving_shards_that_are_at_different_steps_are_never_read_as_one(tmp_path, holds_parts):
    def train_and_poll():
        """With `holds_parts`, it ends once both shards have the round's part, and before either has its commit."""
        pair.train(3)
        pair.follower.poll()
        if holds_parts:
            pair.train(1)
            hooks.append(kill_at_a_commit)
            with pytest.raises(Killed):
                pair.follower.poll()
            hooks.clear()

    def kill_at_a_commit(request):
        if request.HasField("commit") and all(core.rounds.parts for core in pair.target):
            raise Killed

    def read(request):
        with contextlib.suppress(pserver.PServerError):
            seen.add(connect(pair.target).table("dense").pull(range(12)).tobytes())

    storage, hooks, seen = open_storage(tmp_path / "data", 0, 2), [], set()
    pair = Pair(
        target=[storage.core, new_cores(2)[1]], before=lambda _, request: [hook(request) for hook in hooks]
    )
    train_and_poll()
    shutil.copytree(tmp_path / "data", tmp_path / "old")
    train_and_poll()
    storage.close()
    storage = open_storage(tmp_path / "old", 0, 2)
    pair.target[0] = storage.core
    hooks.append(read)
    with contextlib.suppress(pserver.JobConflict, pserver.ClusterMismatch):
        pair.follower.poll()
    pair.follower.poll()
    storage.close()
    assert seen == {pair.tables[0].pull(range(12)).tobytes()}


def _round(pair):
    pair.train(6)


def _new_and_dropped_tables(pair):
    pair.train(6)
    pair.client.drop_table("sparse")
    plain_table(pair.client).assign([1], [[2]])


def _lost_shard(pair):
    pair.train(6)
    emptied(pair.target, 0)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", [Killed, pserver.ShardUnavailable])
@pytest.mark.parametrize(
    ("change", "buffer"),
    [(_round, 1 << 20), (_round, 64), (_new_and_dropped_tables, 1 << 20), (_lost_shard, 1 << 20)],
)
def test_a_poll_may_be_cut_off_before_any_message(change, buffer, fault, stride):
    for cut in itertools.count(3 % stride, stride):
        left = [-1]

        def count_down(shard, request, left=left):
            left[0] -= 1
            if not left[0]:
                raise fault("cut off")

        pair = Pair(1, 2, buffer=buffer, before=count_down)
        old = rows_of(pair.target)
        change(pair)
        if change is _lost_shard:
            with pytest.raises(pserver.ClusterMismatch):
                pair.follower.poll()
        left[0] = cut + 1
        try:
            pair.follower.poll()
        except (Killed, pserver.PServerError):
            assert not left[0]
        else:
            if left[0] > 0:
                break
        if change is _round and buffer > 64:
            assert rows_of(pair.target) in (old, rows_of(pair.source))
        train(pair.client, pair.tables[:1], [0])
        (follower_of(pair.source, pair.target) if fault is Killed else pair.follower).poll()
        pair.assert_level()
        assert not any(core.needs_load or core.load != pair.target[0].load for core in pair.target)
    assert cut >= 6


def test_a_step_that_is_not_finite_is_never_served():
    pair = Pair()
    table = plain_table(pair.client, optimizer=pserver.SGD(1e14))
    table.assign([3], [[-np.finfo(np.float32).max]])
    pair.follower.poll()
    served = rows_of(pair.target)
    pair.train(1)
    pair.client.push({table: ([3], [[1e18]])})
    with pytest.raises(pserver.PServerError, match="id 3 has a value that is not finite"):
        pair.follower.poll()
    assert rows_of(pair.target) == served
    table.delete([3])
    pair.follower.poll()
    pair.assert_level()


def test_a_cluster_cannot_follow_itself():
    pair = Pair()
    before = contents(pair.source[0])
    with pytest.raises(CannotFollow, match="cannot follow itself"):
        follower_of(pair.source, pair.source, takeover=True).poll()
    assert contents(pair.source[0]) == before


def test_a_wrong_list_is_refused():
    one, other = Pair(), Pair()
    with pytest.raises(CannotFollow, match=r"--from: .* list every shard once"):
        follower_of(one.source[::-1], one.target).poll()
    with pytest.raises(CannotFollow, match="different clusters"):
        follower_of(one.source, [one.target[0], *other.target[1:]], takeover=True).poll()
    one.assert_level()


@pytest.mark.parametrize(("job", "found"), [("theirs", "is serving job 'theirs'"), (None, "holds table 't'")])
def test_the_shards_of_others_take_a_takeover(job, found):
    pair, target = Pair(), new_cores(2)
    plain_table(connect(target, job)).assign([1], [[2]])
    theirs, before = rows_of(target), contents(target[0])
    with pytest.raises(CannotFollow, match=f"{found}.*--takeover"):
        follower_of(pair.source, target).poll()
    assert contents(target[0]) == before
    follower = follower_of(pair.source, target, takeover=True)
    follower.poll()
    assert rows_of(target) == rows_of(pair.source) | theirs
    connect(target, "later", takeover=True)
    with pytest.raises(CannotFollow, match="now is serving job 'later'"):
        follower.poll()


def test_a_second_follower_ends_the_first():
    pair = Pair()
    second = follower_of(pair.source, pair.target)
    second.poll()
    for _ in range(2):
        with pytest.raises(CannotFollow, match="another follower has taken over"):
            pair.follower.poll()
    pair.train(1)
    second.poll()
    pair.assert_level()


def test_an_outage_takes_one_line_of_the_log_and_the_lag_grows(caplog):
    polls = itertools.count(1)
    is_down, lags = [False], []

    def fail(shard, request):
        if is_down[0]:
            raise pserver.ShardUnavailable("it is down")

    def pause(seconds):
        lags.append(pair.progress.lag)
        is_down[0] = (poll := next(polls)) <= 20
        return poll < 23

    pair = Pair(before=fail)
    caplog.set_level(logging.INFO, "pserver")
    keep_following(pair.follower, 0.01, pause)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "INFO"]
    assert pair.progress.failures == 20
    assert lags[:21] == sorted(lags[:21])


def test_only_an_assign_may_name_a_table_twice_and_only_to_delete_and_to_set():
    (core,) = cores = new_cores(1)
    plain_table(connect(cores))
    rows, delete = pb.Rows(table="t", dim=1), pb.Rows(table="t", delete=True)
    payload = np.zeros(8, np.uint8)
    assert len(core.prepare_updates([delete, rows], payload, "part", assign=True)) == 2
    for listed, assign in (([rows, rows], True), ([delete, delete], True), ([delete, rows], False)):
        with pytest.raises(ValueError, match="names a table twice"):
            core.prepare_updates(listed, payload, "part", assign=assign)


def test_only_abandoned_spools_are_removed(tmp_path):
    (tmp_path / "tmp/pserver-follow-spool-dead/checkpoint").mkdir(parents=True)
    with temporary_folder() as folder:
        remove_abandoned_folders()
        assert list((tmp_path / "tmp").iterdir()) == [folder.parent]
    assert not list((tmp_path / "tmp").iterdir())
