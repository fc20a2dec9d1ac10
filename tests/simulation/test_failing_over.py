"""Shards with standbys keep every promise under any schedule, and break one without any of their rules."""

from collections import Counter

import pytest

from pserver.shard.core import feed, pair
from pserver.shard.standby import copy, flusher, greeter, joiner, leader, succession
from pserver_proto.errors import PServerError

from . import copies, pairs
from .failing_over import churning, looking, simulate_pairs
from .invariants import Invariant, Violation
from .scenarios import Folders, contention

FAULTS = ["primary lost", "standby lost", "restart", "power cut", "blackout", "pause", "records lost"]
FAULTS += ["calls cut", "replies cut", "copies cut", "cut off", "call lost", "call repeated", "swap late"]
FAULTS += ["kill at record", "kill at pairing", "kill at swap", "standby's disk full"]
FAULTS += ["power cut with the standby ahead", "flush fails"]
PASSES = ["pass of changes", "pass with removals", "pass mid-round"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level("ERROR", "pserver")


def test_a_few_schedules_keep_the_promises(folders):
    seen = sum((simulate_pairs(seed, folders) for seed in range(7)), Counter())
    assert seen["primary lost"] and seen["upset"] and seen["call repeated"]


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(7, 200), marks=pytest.mark.slow),
        pytest.param(range(200, 5000), marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_every_schedule_keeps_the_promises(folders, seeds):
    seen = sum((simulate_pairs(seed, folders) for seed in seeds), Counter())
    assert [event for event in [*FAULTS, *PASSES] if not seen[event]] == []


@pytest.mark.slow
def test_the_disk_tier_keeps_them_too(tmp_path):
    on_disk = Folders(tmp_path, on_disk=True)
    seen = sum((simulate_pairs(seed, on_disk) for seed in range(42)), Counter())
    assert seen["primary lost"] and seen["pass of changes"]


async def _nothing(*_):
    return True


def without_waiting_for_the_standby(monkeypatch):
    monkeypatch.setattr(leader.Leader, "confirm", _nothing)


def without_waiting_when_there_is_no_record_to_send(monkeypatch):
    confirm = leader.Leader.confirm

    async def only_for_records(self, copy):
        return (self._pair.feed and self._pair.feed.is_empty) or await confirm(self, copy)

    monkeypatch.setattr(leader.Leader, "confirm", only_for_records)


def without_keeping_the_beat_for_the_last_batch(monkeypatch):
    next_records = feed.Feed.next_records
    monkeypatch.setattr(feed.Feed, "next_records", lambda self: (next_records(self)[0], 0))


def without_comparing_in_the_swap(monkeypatch):
    swap = pairs.Arbiter.swap
    monkeypatch.setattr(pairs.Arbiter, "swap", lambda self, _, text: swap(self, str(self.version), text))


def without_refusing_a_copy_that_is_behind(monkeypatch):
    monkeypatch.setattr(succession.Succession, "_may_go_alone", lambda *_: True)


def without_flushing_before_the_arbiter_hears_of_a_standby(monkeypatch):
    monkeypatch.setattr(copies.SimulatedCopy, "flush", _nothing)


def without_flushing_as_a_standby(monkeypatch):
    monkeypatch.setattr(flusher.Flusher, "is_done", True)


def without_syncing_before_acknowledging(monkeypatch):
    monkeypatch.setattr(copies.SimulatedCopy, "sync", _nothing)


def without_meeting_the_standby_after_a_restart(monkeypatch):
    take = pair.Pair.take

    def take_and_serve(self, pairing):
        take(self, pairing)
        self.meet_standby()

    monkeypatch.setattr(pair.Pair, "take", take_and_serve)


def without_asking_the_arbiter_when_empty(monkeypatch):
    monkeypatch.setattr(greeter.Greeter, "_make_way_for", lambda *_: None)
    take_first_role = copy.Copy._take_first_role

    def serve_at_once(self):
        take_first_role(self)
        if self._succession.may_claim:
            self._succession.may_claim = False
            self.pair.stand_down(False)

    monkeypatch.setattr(copy.Copy, "_take_first_role", serve_at_once)


def without_making_way_when_greeted(monkeypatch):
    monkeypatch.setattr(greeter.Greeter, "_make_way_for", lambda *_: None)


def without_removals_in_later_passes(monkeypatch):
    take_piece = joiner.take_piece
    monkeypatch.setattr(joiner, "take_piece", lambda *given: given[1].removed or take_piece(*given))


def without_the_open_round_in_a_pass(monkeypatch):
    monkeypatch.setattr(joiner.Joiner, "_finish", lambda *_: None)


RULES = {
    without_waiting_for_the_standby: (churning, Invariant.DURABLE),
    without_waiting_when_there_is_no_record_to_send: (looking, Invariant.ONE_PRIMARY),
    without_keeping_the_beat_for_the_last_batch: (churning, Invariant.DURABLE),
    without_comparing_in_the_swap: (looking, Invariant.ONE_PRIMARY),
    without_refusing_a_copy_that_is_behind: (looking, Invariant.ONE_PRIMARY),
    without_flushing_before_the_arbiter_hears_of_a_standby: (looking, Invariant.ONE_PRIMARY),
    without_flushing_as_a_standby: (looking, Invariant.PROGRESS),
    without_syncing_before_acknowledging: (churning, Invariant.DURABLE),
    without_meeting_the_standby_after_a_restart: (churning, Invariant.DURABLE),
    without_asking_the_arbiter_when_empty: (looking, Invariant.ONE_PRIMARY),
    without_making_way_when_greeted: (churning, Invariant.PROGRESS),
    without_removals_in_later_passes: (churning, Invariant.DURABLE),
    without_the_open_round_in_a_pass: (contention, Invariant.DURABLE),
}
FIRST_SEEDS = {
    without_flushing_before_the_arbiter_hears_of_a_standby: 149,
    without_meeting_the_standby_after_a_restart: 226,
}
"""A long search begins at a seed that is known to do, which only saves time."""


@pytest.mark.slow
@pytest.mark.parametrize("remove_rule", RULES)
def test_a_schedule_breaks_an_invariant_without_the_rule_and_passes_with_it(
    folders, monkeypatch, remove_rule
):
    scenario, invariant = RULES[remove_rule]

    def breaks(seed):
        try:
            simulate_pairs(seed, folders, scenario)
        except Violation as violation:
            return violation.invariant is invariant
        except PServerError:
            pass  # A schedule that fails in any other way proves nothing about this invariant.
        return False

    with monkeypatch.context() as patch:
        remove_rule(patch)
        first = FIRST_SEEDS.get(remove_rule, 0)
        seed = next(filter(breaks, range(first, first + 1000)), None)
    assert seed is not None, f"no schedule breaks {invariant.value!r}"
    simulate_pairs(seed, folders, scenario)
