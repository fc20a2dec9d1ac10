"""`connect(resize=True)`. Its races and deaths are in the simulation."""

import contextlib
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import pserver
import pserver.aio
from pserver.shard.core import screens
from pserver.shard.core.dispatch import handle
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.connection import connection_of, router_of
from tests.direct import connect, new_cores
from tests.support import column, free_address, plain_table, run_ranks


def train(client, until):
    """Each rank sets its share of the rows to 100. Every step then takes the mean of 1 to `world_size` off each."""
    table, own = plain_table(client), np.arange(client.rank, 12, client.world_size)
    table.assign(own, np.full((len(own), 1), 100))
    for _ in range(client.step, until):
        table.push(np.arange(12), np.full((12, 1), client.rank + 1))
    return column(table)


@pytest.mark.slow
def test_a_finished_job_goes_on_with_each_new_size(shared_cluster):
    addresses = shared_cluster(2)
    for size, until, expected in [(2, 2, 97), (3, 3, 95), (3, 4, 93), (1, 6, 91), (2, 7, 89.5)]:
        found = run_ranks(addresses, size, lambda client, n=until: train(client, n), job="j", resize=True)
        assert found == [[expected] * 12] * size


KILLED_RANK = """
import os, signal, sys, pserver
from tests.trainer.test_resize import train
train(pserver.connect(sys.argv[1:-1], mode="sync", job="j", rank=int(sys.argv[-1]), world_size=2, resize=True), 2)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_job_outlives_its_killed_ranks_and_a_shard_that_restarts_after_the_resize(tmp_path, pytestconfig):
    with pserver.LocalCluster(2, data_dir=tmp_path) as cluster, contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", KILLED_RANK, *cluster.addresses]
        ranks = [subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath) for rank in range(2)]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(240) for rank in ranks] == [-signal.SIGKILL] * 2
        with (
            pytest.raises(RuntimeError),
            pserver.connect(cluster.addresses, mode="sync", job="j", rank=0, world_size=3, resize=True),
        ):
            raise RuntimeError("a crash, so that the rank does not leave")
        cluster.restart(0)
        assert run_ranks(cluster.addresses, 3, lambda client: train(client, 3), job="j") == [[95] * 12] * 3


@pytest.mark.slow
async def test_aio_resizes_and_the_old_rank_is_fenced_out(shared_cluster):
    seat = {"addresses": shared_cluster(2), "mode": "sync", "job": "j", "rank": 0}
    with pserver.connect(**seat, world_size=1) as old:
        train(old, 2)
        with pytest.raises(pserver.JobConflict, match=r"world size 1, step 2.*resize=True"):
            await pserver.aio.connect(**seat, world_size=2)
        async with await pserver.aio.connect(**seat, world_size=2, resize=True) as new:
            assert (new.step, new.world_size) == (2, 2)
            with pytest.raises(pserver.JobConflict, match="replaced"):
                old.table("t").push([0], [[1]])
        assert column(old.table("t")) == [98] * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "async"}, "needs mode='sync', but the mode is 'async'"),
        ({"mode": "read"}, "needs mode='sync', but the mode is 'read'"),
        ({"mode": "sync"}, "pass job= or set PSERVER_JOB"),
        ({"mode": "sync", "job": "j", "takeover": True}, "pass only one"),
    ],
)
def test_arguments_that_do_not_go_with_it(options, message):
    with pytest.raises(ValueError, match=message):
        pserver.connect([free_address()], resize=True, timeout=1, **options)


def test_with_the_same_size_it_leaves_the_other_ranks_alone():
    cores = new_cores(2)
    for rank in (0, 1, 0):
        connect(cores, "j", rank=rank, world_size=2, resize=True)
    assert [core.rounds.job.run for core in cores] == [1, 1]


def die_at_join(shard, request):
    if request.HasField("join"):
        raise pserver.ShardUnavailable("the process dies here")


@pytest.mark.parametrize("cut_off", [False, True])
def test_an_unfinished_job_is_kept_from_others_even_in_the_middle_of_a_resize(cut_off):
    cores = new_cores(2)
    train(connect(cores, "j"), 2)
    if cut_off:
        with pytest.raises(pserver.ShardUnavailable):
            connect(cores, "j", world_size=2, resize=True, before=die_at_join)
    with pytest.raises(pserver.JobConflict, match="job 'j'"):
        connect(cores, "other", resize=True)
    with pytest.raises(pserver.JobConflict, match="asynchronous writes"):
        connect(cores).table("t").push([0], [[1]])
    assert connect(cores, "other", takeover=True).step == 0


def test_a_shard_that_is_too_old_is_named_before_anything_changes():
    def old_shard(shard, request):
        if shard == 1 and request.HasField("describe"):
            reply, _ = handle(cores[shard], request, EMPTY, time.monotonic())
            reply.info.takes_resizes = False
            return reply

    cores = new_cores(2)
    client = connect(cores, "j", resize=True, before=old_shard)
    train(client, 1)
    with pytest.raises(pserver.PServerError, match=r"shard 1 .* too old for resize=True"):
        connect(cores, "j", world_size=2, resize=True, before=old_shard)
    client.table("t").push([0], [[1]])
    assert (client.step, client.table("t").pull([0])) == (2, 98)


def resized_twice(cores):
    connect(cores, "j", world_size=2, resize=True)
    return connect(cores, "j", resize=True)


@pytest.mark.parametrize("loader", ["the ranks", "another client"])
@pytest.mark.parametrize("saved", ["before", "after"])
def test_the_set_up_stays_skipped_after_a_load(tmp_path, caplog, loader, saved):
    cores = new_cores(2)
    train(client := connect(cores, "j"), 2)
    (client if saved == "before" else resized_twice(cores)).save(tmp_path / "c")
    if loader == "another client":
        connect(cores, takeover=True).load(tmp_path / "c")
        connect(cores, "j")
    client = resized_twice(cores)
    if loader == "the ranks":
        client.load(tmp_path / "c")
    table = client.table("t")
    table.assign([3], [[100]])
    assert (client.step, column(table)) == (2, [98] * 12) and "before its resize" in caplog.text
    table.assign([3], [[7]])
    assert table.pull([3]) == 7


@pytest.mark.slow
def test_an_assign_that_was_the_same_on_every_rank_is_still_known_by_its_ids(shared_cluster):
    def old(client):
        plain_table(client).assign([0], [[100]])
        client.table("t").push([0], [[1]])

    def new(client):
        client.table("t").assign([1], [[5]])
        client.table("t").assign([0], [[100]])
        return column(client.table("t"))[:2]

    addresses = shared_cluster(2)
    run_ranks(addresses, 2, old, job="j")
    assert run_ranks(addresses, 1, new, job="j", resize=True) == [[99, 5]]


def test_an_assign_that_is_never_skipped_neither_is_nor_stands_for_another():
    def start(client, value):
        """As a script does that calls `load_state_dict` and then sets a row."""
        table = plain_table(client)
        connection_of(client).assign(router_of(table), [0], [[value]], once=False)
        table.assign([1], [[value]])
        return table

    cores = new_cores(2)
    start(connect(cores, "j"), 5).push([1], [[1]])
    table = start(resized_twice(cores), 7)
    table.assign([2], [[9]])
    assert column(table)[:3] == [7, 4, 9]


def test_a_save_keeps_the_table_that_a_set_up_assign_is_known_by(tmp_path):
    cores = new_cores(2)
    train(connect(cores, "j"), 2)
    resized_twice(cores).save(tmp_path / "c")
    connect(cores, takeover=True).load(tmp_path / "c")
    connect(cores, "j")
    other = resized_twice(cores).table("other", height=2, dim=1)
    for value in (1, 2):
        other.assign([0], [[value]])
        assert other.pull([0]) == value


def test_a_load_from_the_ranks_mends_a_set_up_of_another_size(tmp_path):
    saver = connect(new_cores(2), "j")
    train(saver, 2)
    saver.save(tmp_path / "c")
    client = connect(new_cores(2), "j", resize=True)
    plain_table(client).assign([3], [[100]])
    client.load(tmp_path / "c")
    assert (client.step, column(client.table("t"))) == (2, [98] * 12)


@pytest.mark.parametrize(("first", "expected"), [(0, [5, 5, 0, 5]), (1, [0, 5, 5, 5])])
def test_an_assign_of_the_loop_counts_as_set_up_only_in_step_0(caplog, first, expected):
    def loop(client, until):
        table = plain_table(client)
        for step in range(client.step, until):
            if step >= first:
                table.assign([step], [[5]])
            table.push([11], [[1]])
        return column(table)[:4]

    cores = new_cores(2)
    loop(connect(cores, "j"), 2)
    assert loop(resized_twice(cores), 4) == expected
    assert ("before its resize" in caplog.text) == (first == 0)


def test_a_job_whose_fingerprints_would_outgrow_their_limit_goes_on_with_its_old_size(monkeypatch):
    cores = new_cores(2)
    train(connect(cores, "j"), 2)
    monkeypatch.setattr(screens, "MAX_FINGERPRINT_BYTES", cores[0].rounds.fingerprint_bytes)
    monkeypatch.setattr(screens, "_ROUND_BYTES", 0)
    with pytest.raises(ValueError, match="fingerprints are over the limit"):
        connect(cores, "j", world_size=2, resize=True)
    assert train(connect(cores, "j"), 3) == [97] * 12
