from collections import Counter

import pytest

from pserver.shard.core.rounds import Rounds
from pserver.shard.core.writers import Writers
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_trainer.protocol.member import Member

from . import scenarios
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
    "snapshot mid-round",
    "checkpoint mid-job",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"))


LONG_RUNS = [
    pytest.param(range(start, start + 750), marks=pytest.mark.slow if start == 300 else pytest.mark.soak)
    for start in range(300, 3300, 750)
]


@pytest.mark.parametrize("seeds", [range(300), *LONG_RUNS], ids=str)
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
    def anyone(rounds, claim):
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


RULES = {
    without_attempt_lists: scenarios.contention,
    without_fencing: scenarios.contention,
    without_finishing_first: scenarios.contention,
    without_conditional_withdrawal: scenarios.contention,
    without_write_numbers: scenarios.asynchronous,
}


@pytest.mark.parametrize("remove_rule", RULES)
def test_a_schedule_fails_without_the_rule_and_passes_with_it(folders, monkeypatch, remove_rule):
    with monkeypatch.context() as patch, pytest.raises((AssertionError, PServerError)):
        remove_rule(patch)
        for seed in range(2000):
            simulate(seed, folders, RULES[remove_rule])
    simulate(seed, folders, RULES[remove_rule])
