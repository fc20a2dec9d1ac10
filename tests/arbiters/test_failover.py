"""Real shards fail over through a real etcd and a real Kubernetes API server."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import pserver
from tests.support import column, command, plain_table, wait_until

from .copies import Shard
from .services import Service
from .test_lease import lease


class Arbiter(NamedTuple):
    service: Service
    url: str
    variables: dict[str, str]


@pytest.fixture(scope="module", params=["etcd", "api_server"])
def arbiter(request):
    """A key of its own, or a Lease with an account that may only get and update it."""
    service, name = request.getfixturevalue(request.param), f"shard-{os.urandom(4).hex()}"
    if request.param == "etcd":
        return Arbiter(service, service.url(name), {})
    service.apply([lease(name)])
    return Arbiter(service, f"kubernetes:{name}", service.account(name, ["get", "update"], [name]))


@pytest.fixture(scope="module")
def shared_shard(arbiter, tmp_path_factory):
    """The tests share it, so each begins with whatever roles the last one has left."""
    with Shard(tmp_path_factory.mktemp("copies"), arbiter.url, arbiter.variables) as shard:
        shard.start()
        yield shard


@pytest.fixture
def shard(shared_shard):
    for copy in (shared_shard.a, shared_shard.b):
        if not copy.is_running:
            copy.start()
    shared_shard.in_step()
    return shared_shard


class Counter:
    """A job whose every step adds 1 to a row, so that a lost or repeated step shows."""

    def __init__(self, client, name):
        self._table, self._steps = plain_table(client, name, height=1), 0

    def step(self):
        self._table.push([0], [[-1]])
        self._steps += 1
        assert column(self._table) == [self._steps]


@contextlib.contextmanager
def counting(address, name):
    with pserver.connect(address, mode="sync", job=name, takeover=True) as client:
        counter = Counter(client, name)
        counter.step()
        yield counter


@pytest.fixture
def counter(shard, name):
    with counting(shard.address, name) as counter:
        yield counter


def is_alone(copy):
    standing = copy.standing
    return standing.serves and not standing.pairing.standby


def failure_of(*arguments):
    done = command(*arguments)
    assert done.returncode == 1, done.stdout
    return done.stderr


def test_a_killed_primary_is_replaced_and_returns_as_the_standby(shard, counter):
    # The roles change each time, so the copy with --standby-of and the one without both come back empty.
    for _ in range(2):
        primary, standby = shard.in_step()
        epoch = primary.standing.pairing.epoch
        primary.destroy()
        counter.step()
        assert is_alone(standby) and standby.standing.pairing.epoch > epoch
        primary.start()
        counter.step()
    shard.in_step()
    copies = json.loads(command("status", "--json", "--addresses", shard.address).stdout)["shards"][0][
        "copies"
    ]
    assert sorted(copy["role"] for copy in copies) == ["primary", "standby"]


def test_a_frozen_standby_is_dropped_and_joins_again(shard, counter):
    primary, standby = shard.in_step()
    with standby.frozen():
        counter.step()
        assert is_alone(primary)
    shard.in_step()[0].kill()
    counter.step()


def test_a_frozen_primary_that_wakes_serves_nothing_and_joins(shard, counter, arbiter, name):
    primary, standby = shard.in_step()
    with (
        pserver.connect(primary.address, mode="read", timeout=2) as reader,
        ThreadPoolExecutor() as pool,
        contextlib.ExitStack() as outage,
    ):
        table = reader.table(name)
        assert column(table) == [1]
        with primary.frozen():
            counter.step()
            assert is_alone(standby)
            # When it wakes, nobody is there to tell it that it has been replaced.
            outage.enter_context(standby.frozen())
            outage.enter_context(arbiter.service.frozen())
            stale = pool.submit(table.pull, [0])
        with pytest.raises(pserver.ShardUnavailable):
            stale.result()
    assert shard.in_step() == (standby, primary)
    counter.step()


def test_steps_need_no_arbiter_but_a_failover_waits_for_it(shard, counter, arbiter):
    primary, standby = shard.in_step()
    with ThreadPoolExecutor() as pool:
        with arbiter.service.frozen():
            for _ in range(20):
                counter.step()
            primary.kill()
            step = pool.submit(counter.step)
            standby.wait_for_problem("does not answer, and arbiter")
            said = rf"its primary at {primary.address} does not answer, and arbiter .* did not answer"
            with pytest.raises(pserver.ShardUnavailable, match=said):
                pserver.connect(shard.address, mode="read", timeout=2)
            assert not step.done()
        step.result()
    assert is_alone(standby)


def test_a_dead_standby_is_dropped_and_is_not_promoted_while_behind(shard, counter):
    primary, standby = shard.in_step()
    standby.kill()
    counter.step()
    assert is_alone(primary)
    primary.kill()
    standby.start()
    standby.wait_for_problem(primary.address)
    assert "promoting it would lose steps" in failure_of("promote", standby.address)
    assert not standby.standing.serves
    primary.start()
    counter.step()


def test_after_the_loss_of_both_copies_only_an_operator_starts_afresh(shard, name):
    with counting(shard.address, name):
        pass
    for copy in (shard.a, shard.b):
        copy.destroy()
    shard.start()
    for copy in (shard.a, shard.b):
        copy.wait_for_problem(f"run `pserver promote --empty {copy.address}`")
        assert not copy.standing.serves
    assert "--empty" in failure_of("promote", shard.a.address)
    assert command("promote", "--empty", shard.a.address).returncode == 0
    assert shard.in_step() == (shard.a, shard.b)
    with counting(shard.address, name) as counter:
        counter.step()


def test_a_key_of_another_cluster_is_named_and_left_alone(shard, arbiter, open_with, tmp_path):
    key = open_with(arbiter.url, arbiter.variables)
    before = key.read()
    with Shard(tmp_path, arbiter.url, arbiter.variables) as other:
        other.a.arbiter = ""
        other.a.start()
        with counting(other.a.address, "other"):
            pass
        other.a.kill()
        # An empty copy whose own primary is away turns to the one that the arbiter names.
        other.b.start()
        other.b.wait_for_problem("give that cluster an arbiter key of its own")
        other.a.arbiter = arbiter.url
        other.a.start()
        other.a.wait_for_problem("key belongs to another cluster; give this one a key of its own")
    assert key.read() == before


def test_copies_with_different_arbiters_do_not_pair(etcd, name, tmp_path):
    with Shard(tmp_path, etcd.url(name), {}) as shard:
        shard.b.arbiter = etcd.url("another")
        shard.start()
        problem = shard.b.wait_for_problem("give both copies the same --arbiter")
        assert name in problem and "another" in problem
        assert problem in command("status", "--addresses", shard.address).stdout
        wait_until(lambda: is_alone(shard.a))
