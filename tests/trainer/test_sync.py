"""Synchronous jobs on real shards."""

import random
import threading
import time

import numpy as np
import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.reference import OPTIMIZERS, ReferenceTable, random_values, same_bits
from tests.support import column, plain_table, run_ranks


@pytest.mark.parametrize(
    ("shards", "layout"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (3, {"sections": [1, 0, 29]}),
        (3, {"placement": "hash"}),
        (2, {"height": None}),
    ],
)
def test_every_sharding_gives_the_bits_of_a_single_process(shared_cluster, shards, layout):
    dtypes = ["float32", "complex64", "float64", "complex128", "float32", "float32", "complex64", "float32"]

    def batch(step, rank, k):
        rng = np.random.default_rng([step, rank, k])
        count = int(rng.integers(40))
        return rng.integers(30, size=count), random_values(rng, (count, 3), dtypes[k])

    def rank(client):
        tables = [
            plain_table(client, f"t{k}", **{"height": 30} | layout, dim=3, dtype=dtypes[k], init=pserver.Normal(1, 7),
                        optimizer=getattr(pserver, name)(**hyper), reduce=["mean", "sum"][k % 2])
            for k, (name, hyper) in enumerate(OPTIMIZERS)
        ]  # fmt: skip
        first = [table.pull(range(30)) for table in tables]
        for step in range(8):
            client.push({table: batch(step, client.rank, k) for k, table in enumerate(tables)})
        return first, [table.pull(range(30)) for table in tables]

    first, last = run_ranks(shared_cluster(shards), 3, rank)[2]
    for k, (name, hyper) in enumerate(OPTIMIZERS):
        reference = ReferenceTable(name, hyper, first[k].__getitem__, ["mean", "sum"][k % 2])
        for step in range(8):
            reference.step([batch(step, rank, k) for rank in range(3)])
        assert same_bits(last[k], reference.pull(range(30)))


def test_empty_parts_finish_a_step_and_count_as_members(shared_cluster):
    def rank(client):
        table = plain_table(client)
        client.push({} if client.rank else {table: ([1], [[6]])})
        table.push([], [])
        return column(table), client.step

    assert run_ranks(shared_cluster(3), 2, rank) == [([0, -3] + [0] * 10, 2)] * 2


def test_a_fast_rank_never_runs_into_the_next_step(shared_cluster):
    def rank(client):
        total, mean, rng = plain_table(client, reduce="sum"), plain_table(client, "u"), random.Random(0)
        for _ in range(500):
            time.sleep(rng.random() * 0.001 * client.rank)
            client.push(dict.fromkeys((total, mean), ([0, 11], [[1], [1]])))
        return [table.pull([0, 11])[:, 0].tolist() for table in (total, mean)]

    assert run_ranks(shared_cluster(2), 2, rank) == [[[-1000, -1000], [-500, -500]]] * 2


def test_after_a_rank_leaves_the_mean_divides_by_those_who_remain(shared_cluster):
    def rank(client):
        table = plain_table(client)
        for _ in range(7 if client.rank else 10):
            table.push([11], [[0 if client.rank else 2]])
        return column(table)[11] if not client.rank else None

    assert run_ranks(shared_cluster(2), 2, rank)[0] == -(7 * 1 + 3 * 2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"values": [[np.nan]]}, "not finite"),
        ({"ids": [99]}, r"ids\[0\] is 99"),
        ({"ids": ["a"]}, "must be integers"),
        ({"lr": 0.5}, "disagree on lr"),
        ({"values": [[1.5e19]]}, "square overflows"),
    ],
)
def test_one_ranks_bad_push_is_refused_for_all_and_the_job_goes_on(shared_cluster, bad, message):
    def rank(client):
        table = plain_table(client, reduce="sum")
        with pytest.raises(pserver.StepRefused, match=message):
            table.push(**{"ids": [11], "values": [[1]]} | bad) if client.rank else table.push(
                [0, 11], [[1], [1.5e19]]
            )
        table.push([5], [[1]])
        return column(table), client.step

    assert run_ranks(shared_cluster(2), 2, rank) == [([0] * 5 + [-2] + [0] * 6, 2)] * 2


def test_assign_is_collective_and_in_rank_order(shared_cluster):
    def rank(client):
        table = plain_table(client)
        table.assign([0, 10 + client.rank], [[client.rank + 1]] * 2)
        return table.pull([0, 10, 11])[:, 0].tolist(), client.step

    assert run_ranks(shared_cluster(2), 2, rank) == [([2, 1, 2], 0)] * 2


def test_a_missing_rank_is_named_and_the_step_can_be_made_again(shared_cluster):
    addresses = shared_cluster(2)
    with pserver.connect(addresses, mode="sync", rank=0, world_size=2, step_timeout=0.3) as client:
        table = plain_table(client)
        with pytest.raises(pserver.StepTimeout, match="step 0 is waiting for rank 1"):
            table.push([0], [[100]])
        pserver.connect(addresses, mode="sync", rank=1, world_size=2).close()
        table.push([0], [[1]])
        assert (column(table)[0], client.step) == (-1, 1)


def test_an_exception_does_not_leave_and_a_restart_resumes_without_repeating_its_set_up(shared_cluster):
    addresses = shared_cluster(2)

    def script(crash_at):
        with pserver.connect(addresses, mode="sync", job="a") as client:
            table = plain_table(client)
            table.assign([0], [[100]])
            for step in range(client.step, 5):
                if step == crash_at:
                    raise RuntimeError("crash")
                table.push([0], [[1]])
            return column(table)[0]

    with pytest.raises(RuntimeError):
        script(crash_at=3)
    with pytest.raises(pserver.JobConflict, match=r"job 'a' \(world size 1, step 3\).*takeover=True"):
        pserver.connect(addresses, mode="sync", job="b")
    with pserver.connect(addresses) as other, pytest.raises(pserver.JobConflict, match="asynchronous writes"):
        other.table("t").push([0], [[1]])
    assert script(crash_at=None) == 95
    with pserver.connect(addresses) as other:
        other.table("t").push([0], [[1]])


@pytest.mark.parametrize("dropped_by", ["the job", "another client"])
def test_a_resumed_job_sets_up_again_a_table_that_was_dropped(shared_cluster, dropped_by):
    addresses = shared_cluster(2)
    for run in range(2):
        if run and dropped_by != "the job":
            with pserver.connect(addresses) as other:
                other.drop_table("t")
        with pserver.connect(addresses, mode="sync", job="a") as client:
            if dropped_by == "the job":
                client.drop_table("t")
            table = plain_table(client)
            for key in (0, 11):
                table.assign([key], [[100]])
            table.push([0], [[1]])
            assert (table.pull([0, 11])[:, 0].tolist(), client.step) == ([99, 100], run + 1)


def test_a_client_outside_a_running_job_drops_its_table_only_by_takeover(shared_cluster):
    addresses = shared_cluster(2)
    with pserver.connect(addresses, mode="sync", job="j") as rank, pserver.connect(addresses) as outsider:
        table = plain_table(rank)
        with pytest.raises(
            pserver.JobConflict, match=r"serving job 'j'.*drop table 't' from one of its ranks"
        ):
            outsider.drop_table("t")
        table.push([0], [[1]])
        with pserver.connect(addresses, takeover=True) as owner:
            owner.drop_table("t")
        assert rank.tables() == []


def test_a_second_process_with_the_same_rank_fences_out_the_first(shared_cluster):
    addresses = shared_cluster(2)
    with pserver.connect(addresses, mode="sync") as first, pserver.connect(addresses, mode="sync") as second:
        with pytest.raises(pserver.JobConflict, match="another process has joined as rank 0"):
            plain_table(first).push([0], [[1]])
        plain_table(second).push([0], [[2]])
        assert column(second.table("t"))[0] == -2


def test_with_several_tables_a_push_of_one_is_refused(shared_cluster):
    with pserver.connect(shared_cluster(1), mode="sync") as client:
        table, _ = plain_table(client), plain_table(client, "u")
        with pytest.raises(ValueError, match=r"use client\.push"):
            table.push([0], [[1]])


def test_a_reader_sees_whole_steps_and_the_last_decided_one(shared_cluster):
    addresses, done, seen = shared_cluster(3), threading.Event(), []
    with pserver.connect(addresses, mode="sync") as client, pserver.connect(addresses, mode="read") as reader:
        table, view = plain_table(client), reader.table("t")

        def read():
            while not done.is_set():
                seen.append(set(column(view)))

        thread = threading.Thread(target=read)
        thread.start()
        try:
            for _ in range(300):
                table.push(range(12), np.ones((12, 1)))
        finally:
            done.set()
            thread.join()
        assert view.pull([0]).item() == -300
    assert {len(values) for values in seen} == {1} and len({min(values) for values in seen}) > 1


@pytest.mark.slow
def test_a_step_held_past_many_keepalives_is_applied_once(shared_cluster):
    def rank(client):
        table = plain_table(client, reduce="sum")
        streams = [link._carrier for link in connection_of(client).transport._links]
        time.sleep(25 * client.rank)
        table.push([0, 11], [[1], [1]])
        assert streams == [link._carrier for link in connection_of(client).transport._links]
        return table.pull([0, 11])[:, 0].tolist()

    assert run_ranks(shared_cluster(2), 2, rank, timeout=5) == [[-2, -2]] * 2


def test_a_skipped_step_is_used_up_on_every_rank_and_changes_nothing(shared_cluster):
    def rank(client):
        table = plain_table(client)
        if client.rank == 1:
            client.skip_step("no batch")
        else:
            with pytest.raises(pserver.StepSkipped, match="step 0 was skipped by rank 1: no batch"):
                table.push([0], [[100]])
        client.skip_step("")
        table.push([0], [[1]])
        return client.step, table.steps(), table.pull([0]).item()

    assert run_ranks(shared_cluster(2), 3, rank) == [(3, 1, -1)] * 3


def test_a_bad_batch_is_not_taken_for_a_skip_whatever_its_error_says(shared_cluster):
    def rank(client):
        table = plain_table(client, "skipped by rank 1")
        with pytest.raises(pserver.StepRefused) as caught:
            table.push([99 * client.rank], [[1]])
        return isinstance(caught.value, pserver.StepSkipped)

    assert run_ranks(shared_cluster(2), 2, rank) == [False, False]


def test_a_skip_that_meets_an_assign_says_that_no_step_has_passed(shared_cluster):
    def rank(client):
        table = plain_table(client)
        with pytest.raises(
            pserver.StepRefused, match="was not skipped" if client.rank else "an assign was refused"
        ):
            client.skip_step("no batch") if client.rank else table.assign([0], [[1]])
        return client.step, table.pull([0]).item()

    assert run_ranks(shared_cluster(2), 2, rank) == [(0, 0)] * 2


@pytest.mark.parametrize(
    "gradient",
    [
        ([0, [1, 2]], [[1]]),
        ([0, 1], [[1], [2, 3]]),
        [[1], [2, 3]],
        ([10**5000], [[1]]),
        (np.zeros(0, "i4,i4"), [[1]]),
    ],
    ids=range(5),
)
def test_input_that_numpy_cannot_read_is_refused_on_every_rank(shared_cluster, gradient):
    def rank(client):
        table = plain_table(client)
        with pytest.raises(pserver.StepRefused, match="table 't'"):
            client.push({table: gradient if client.rank else ([0], [[1]])})
        return client.step

    assert run_ranks(shared_cluster(2), 2, rank) == [1, 1]
