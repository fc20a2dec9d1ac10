"""A push with `wait=False` keeps its place among the calls, and its error is never lost."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver_trainer.connection import connection_of
from tests.support import column, plain_table, run_ranks

from .test_look_ahead import stalled

NAN = [[np.nan]]
CALLS = {
    "pull": (lambda client, table: table.pull([0]).item(), -1),
    "to_dense": (lambda client, table: table.to_dense()[0, 0], -1),
    "scan": (lambda client, table: next(table.scan())[1].item(), -1),
    "count": (lambda client, table: table.count(), 1),
    "steps": (lambda client, table: table.steps(), 1),
    "assign": (lambda client, table: table.assign([0], [[5]]) or table.pull([0]).item(), 5),
    "push": (lambda client, table: table.push([0], [[1]]) or client.step, 2),
    "push later": (lambda client, table: table.push([0], [[1]], wait=False).result() or client.step, 2),
    "drop_table": (lambda client, table: client.drop_table("t") or client.step, 1),
    "close": (lambda client, table: client.close() or client.step, 1),
}
LOOKS = {
    "step": (lambda client, table: client.step, 1),
    "stats": (lambda client, table: client.stats()["pushes"]["calls"], 1),
}


@pytest.mark.parametrize("name", CALLS | LOOKS)
def test_a_later_call_comes_after_the_push(client, name):
    (call, expected), table = (CALLS | LOOKS)[name], plain_table(client, admit_after=1, expire_after=9)
    release, backlog = threading.Event(), connection_of(client)._backlog
    backlog.add(release.wait)
    future = table.push([0], [[1]], wait=False)
    assert not future.done() and not future.cancel()
    # The delay only gives a call that does not wait the time to overtake.
    threading.Timer(0.05, release.set).start()
    assert call(client, table) == expected
    assert future.result(0) is None


@pytest.mark.parametrize("name", CALLS)
def test_the_next_call_raises_an_error_that_nobody_has_collected_once_and_does_nothing(client, name):
    table = plain_table(client)
    table.push([0], NAN, wait=False)
    client.prefetch({table: [0]})
    assert (client.step, client.stats()["pushes"]["calls"]) == (0, 0)
    with pytest.raises(pserver.StepRefused) as raised:
        CALLS[name][0](client, table)
    assert "earlier push with wait=False" in raised.value.__notes__[0]
    if name == "close":
        with pytest.raises(pserver.PServerError, match="closed"):
            table.count()
    else:
        assert column(table) == [0] * 12


def test_an_error_that_was_collected_is_not_raised_again(client):
    table = plain_table(client)
    with pytest.raises(pserver.StepRefused):
        table.push([0], NAN, wait=False).result()
    assert isinstance(table.push([12], [[1]], wait=False).exception(), ValueError)
    assert isinstance(client.push([table], wait=False).exception(), TypeError)
    assert column(table) == [0] * 12


def test_a_wait_that_has_timed_out_has_not_collected_the_error(client):
    table = plain_table(client)
    with stalled(client), pytest.raises(TimeoutError):
        table.push([0], NAN, wait=False).result(0)
    with pytest.raises(pserver.StepRefused):
        table.count()


@pytest.mark.parametrize(
    ("name", "kind"), [("pull", pserver.OutcomeUnknown), ("push", pserver.ShardUnavailable)]
)
def test_an_unknown_outcome_is_not_taken_for_that_of_a_later_write(client, name, kind):
    def push():
        raise pserver.OutcomeUnknown("the write is open")

    table = plain_table(client)
    connection_of(client).push_later(push)
    with pytest.raises(pserver.PServerError, match="the write is open") as raised:
        CALLS[name][0](client, table)
    assert (raised.type, client.step) == (kind, 0)


def test_the_caller_may_reuse_its_dicts_at_once(client):
    table = plain_table(client)
    gradients, rates = {table: ([0], [[1]])}, {table: 3}
    with stalled(client):
        client.push(gradients, lr=rates, wait=False)
        gradients.clear()
        rates[table] = 5
    assert table.pull([0]).item() == -3


def test_the_caller_may_refill_a_rate_that_is_an_array_at_once(client):
    table, rate = plain_table(client), np.array(3.0)
    with stalled(client):
        table.push([0], [[1]], lr=rate, wait=False)
        rate[...] = 5
    assert table.pull([0]).item() == -3


@pytest.mark.parametrize("value", [1, np.nan])
def test_an_error_that_leaves_the_with_block_lets_the_push_end_first(client, caplog, value):
    with pytest.raises(KeyError), pserver.connect(connection_of(client).shards.addresses) as failing:
        table, release = plain_table(failing), threading.Event()
        connection_of(failing)._backlog.add(release.wait)
        table.push([0, 11], [[1], [value]], wait=False)
        threading.Timer(0.05, release.set).start()
        raise KeyError
    assert column(client.table("t"))[::11] == ([-1, -1] if value == 1 else [0, 0])
    assert ("wait=False has failed" in caplog.text) == (value != 1)


def test_a_callback_may_use_the_client(client):
    table, seen = plain_table(client), []
    with stalled(client):
        future = table.push([0], [[1]], wait=False)
        client.prefetch({table: [0]})
        future.add_done_callback(lambda _: seen.append((table.pull([0]).item(), client.step)))
        future.add_done_callback(lambda _: table.push([0], [[1]]))
    assert (table.pull([0]).item(), seen) == (-2, [(-1, 1)])


def test_a_callback_that_exits_does_not_break_the_client(client):
    table = plain_table(client)
    with stalled(client):
        table.push([0], [[1]], wait=False).add_done_callback(sys.exit)
    assert (client.step, table.pull([0]).item()) == (1, -1)


def test_a_push_whose_client_is_closed_while_it_waits_for_its_turn_is_refused(client):
    table, connection = plain_table(client), connection_of(client)
    with stalled(client) as release:
        table.push([0], [[1]], wait=False).add_done_callback(lambda _: client.close())
        collect = connection._backlog.collect
        connection._backlog.collect = lambda **options: (release(), collect(**options))
        with pytest.raises(pserver.PServerError, match="closed"):
            table.push([0], [[1]], wait=False).result(20)


def test_a_rank_goes_on_while_its_push_waits_for_the_others_and_all_hear_of_a_refusal(shared_cluster):
    has_returned = threading.Event()

    def work(client):
        table = plain_table(client, reduce="sum")
        assert client.rank == 0 or has_returned.wait(60)
        future = table.push([0], [[1]], wait=False)
        assert client.rank == 1 or not future.done()
        has_returned.set()
        table.push([0], NAN if client.rank else [[1]], wait=False)
        with pytest.raises(pserver.StepRefused, match="not finite"):
            table.push([0], [[1]], wait=False)
        return table.pull([0]).item(), client.step

    assert run_ranks(shared_cluster(2), 2, work) == [(-2, 2)] * 2


ENDS_WITHOUT_CLOSING = """
import atexit, sys, threading, pserver
from pserver_trainer.connection import connection_of

for value in (1.0, float("nan")):
    client, release = pserver.connect(sys.argv[1:], shared_memory=value != 1), threading.Event()
    table = client.table("t")
    connection_of(client)._backlog.add(release.wait)
    table.push([0], [[value]], wait=False)
    client.prefetch({table: [0]})
    atexit.register(release.set)
"""


def test_a_process_that_ends_finishes_its_push_and_reports_one_that_fails(client):
    table = plain_table(client)
    done = subprocess.run(
        [sys.executable, "-c", ENDS_WITHOUT_CLOSING, *connection_of(client).shards.addresses],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        timeout=200,
    )
    assert done.stderr.count("the last push with wait=False has failed") == 1, done.stderr
    assert (table.pull([0]).item(), done.returncode) == (-1, 0)
