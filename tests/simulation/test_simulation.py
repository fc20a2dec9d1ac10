import dataclasses
from collections import Counter

import pytest

from pserver.shard.core import dispatch
from pserver.shard.core.operations import OPERATIONS
from pserver.shard.core.rounds import Rounds
from pserver.shard.core.writers import Writers
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_trainer.protocol.member import Member

from . import scenarios, simulator
from .invariants import Invariant, Violation
from .scenarios import Folders, simulate

POINTS = [
    "join",
    "withdraw",
    "assign",
    "push",
    "leave",
    "load",
    "loaded",
    "begin_load",
    "restore",
    "end_load",
]
EVENTS = [
    "lost",
    "repeat",
    "timeout",
    "full disk",
    "kill at exit",
    "kill before apply",
    "request before apply",
    "skip",
    "interrupt at push",
    "interrupt at write",
    "denied at push",
    "ShardUnavailable after OutcomeUnknown",
    "OutOfSpace after OutcomeUnknown",
    "snapshot mid-round",
    "checkpoint mid-job",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"))


LONG_RUNS = [
    pytest.param(range(start, start + 550), marks=pytest.mark.slow if start < 1100 else pytest.mark.soak)
    for start in range(0, 3300, 550)
]


def test_a_few_schedules_keep_the_promises(folders, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders) for seed in range(80)), Counter())
    assert all(seen[event] for event in ("lost", "repeat", "rank kill at push", "shard kill at push"))


@pytest.mark.parametrize("seeds", LONG_RUNS, ids=str)
def test_every_schedule_keeps_the_promises(folders, seeds, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders) for seed in seeds), Counter())
    kills = [f"{who} kill at {point}" for who in ("rank", "shard") for point in [*POINTS, "write", "retire"]]
    wanted = [*kills, *EVENTS, "shard kill at commit", "takeover", "load from outside"]
    assert [event for event in wanted if not seen[event]] == []


def without_attempt_lists(monkeypatch):
    offer = Rounds._offer

    def anonymous(rounds):
        commit = offer(rounds)
        del commit.attempts[:]
        return commit

    monkeypatch.setattr(Rounds, "_offer", anonymous)


def without_fencing(monkeypatch):
    def anyone(rounds, identity):
        return pb.Member()

    monkeypatch.setattr(Rounds, "check_member", anyone)


def without_finishing_first(monkeypatch):
    monkeypatch.setattr(Member, "_finish_decided", lambda member, answers: False)


def without_conditional_withdrawal(monkeypatch):
    check = Rounds.check_withdraw

    def forced(rounds, withdraw):
        withdraw.force = True
        return check(rounds, withdraw)

    monkeypatch.setattr(Rounds, "check_withdraw", forced)


def without_write_numbers(monkeypatch):
    get = Writers.get

    def forgetful(writers, key, now):
        writer = get(writers, key, now)
        writer.last = 0
        return writer

    monkeypatch.setattr(Writers, "get", forgetful)


def without_catching_up_before_a_pull(monkeypatch):
    handle = simulator.handle

    def hasty(core, request, payload, now):
        return dispatch.peek(core, request, payload) or handle(core, request, payload, now)

    monkeypatch.setattr(simulator, "handle", hasty)


def without_logging_writes(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "write", dataclasses.replace(OPERATIONS["write"], logged=False))


RULES = {
    without_attempt_lists: (scenarios.contention, Invariant.FINAL),
    without_fencing: (scenarios.contention, Invariant.FINAL),
    without_finishing_first: (scenarios.contention, Invariant.FINAL),
    without_conditional_withdrawal: (scenarios.contention, Invariant.FINAL),
    without_write_numbers: (scenarios.asynchronous, Invariant.ONCE),
    without_catching_up_before_a_pull: (scenarios.asynchronous, Invariant.FRESH),
    without_logging_writes: (scenarios.asynchronous, Invariant.DURABLE),
}


def first_seed_that_breaks(invariant, scenario, folders):
    """A schedule that fails in any other way proves nothing about this invariant."""
    for seed in range(2000):
        try:
            simulate(seed, folders, scenario)
        except Violation as violation:
            if violation.invariant is invariant:
                return seed
        except PServerError:
            pass
    pytest.fail(f"no schedule breaks {invariant.value!r}")


@pytest.mark.parametrize("remove_rule", RULES)
def test_a_schedule_breaks_an_invariant_without_the_rule_and_passes_with_it(
    folders, monkeypatch, remove_rule
):
    scenario, invariant = RULES[remove_rule]
    with monkeypatch.context() as patch:
        remove_rule(patch)
        seed = first_seed_that_breaks(invariant, scenario, folders)
    simulate(seed, folders, scenario)
