import dataclasses
import itertools
from collections import Counter

import numpy as np
import pytest

from pserver.shard.core import dispatch, frozen_view, views
from pserver.shard.core.operations import OPERATIONS
from pserver.shard.core.rounds import Rounds
from pserver.shard.core.writers import Writers
from pserver.shard.tables import history, slot_maps, table
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_trainer.protocol.member import Member
from pserver_trainer.protocol.shards import Shards

from . import scenarios, simulator
from .copying import copying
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
    "early rows patched",
    "history lost",
    "delete",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"))


@pytest.fixture(scope="module")
def disk_folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"), on_disk=True)


LONG_RUNS = [
    pytest.param(range(start, start + 550), marks=pytest.mark.slow if start < 1100 else pytest.mark.soak)
    for start in range(0, 3300, 550)
]


def test_a_few_schedules_keep_the_promises(folders, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders) for seed in range(80)), Counter())
    wanted = [
        "lost",
        "repeat",
        "rank kill at push",
        "shard kill at push",
        "early rows patched",
        "history lost",
        "delete",
    ]
    assert [event for event in wanted if not seen[event]] == []


@pytest.mark.parametrize("seeds", LONG_RUNS, ids=str)
def test_every_schedule_keeps_the_promises(folders, seeds, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders) for seed in seeds), Counter())
    kills = [f"{who} kill at {point}" for who in ("rank", "shard") for point in [*POINTS, "write", "retire"]]
    wanted = [*kills, *EVENTS, "shard kill at commit", "takeover", "load from outside"]
    assert [event for event in wanted if not seen[event]] == []


COPYING_RUNS = [
    range(12),
    pytest.param(range(12, 100), marks=pytest.mark.slow),
    pytest.param(range(100, 1000), marks=pytest.mark.soak),
]


@pytest.mark.parametrize("seeds", COPYING_RUNS, ids=str)
def test_every_checkpoint_of_a_series_and_every_copy_is_one_decided_step(folders, seeds, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders, copying) for seed in seeds), Counter())
    wanted = ["lost", "repeat at freeze", "repeat at read_view", "shard kill at read_view", "view lost"]
    wanted += ["increment mid-job", "increment with removals", "step during a save", "changes mid-job"]
    wanted += ["cursor lost to a restart"]
    if seeds.start:
        wanted += ["shard kill at freeze", "cursor lost to removals"]
    assert [event for event in wanted if not seen[event]] == []


DISK_RUNS = [
    range(18),
    pytest.param(range(18, 120), marks=pytest.mark.slow),
    pytest.param(range(120, 2000), marks=pytest.mark.soak),
]


@pytest.mark.parametrize("seeds", DISK_RUNS, ids=str)
def test_tables_of_16_bits_on_the_disk_tier_keep_the_promises(disk_folders, seeds, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, disk_folders) for seed in seeds), Counter())
    seen += sum((simulate(seed, disk_folders, copying) for seed in seeds[::6]), Counter())
    wanted = ["cache miss", "cache overflow", "snapshot of changes", "snapshot of removals", "delete"]
    wanted += ["shard kill at push", "rank kill at push", "kill before apply", "increment mid-job"]
    if seeds.start:
        wanted += ["shard kill at restore", "shard kill at write", "full disk", "snapshot mid-round"]
        wanted += ["early rows patched", "changes mid-job", "view lost", "checkpoint mid-job"]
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


def without_the_veto_of_a_leaving_loader(monkeypatch):
    monkeypatch.setattr(Rounds, "deserts_load", lambda rounds, part: False)


def without_stamping_written_rows(monkeypatch):
    monkeypatch.setattr(history, "stamp", lambda *_: None)


def without_sending_rows_that_may_have_expired(monkeypatch):
    stamped_after = history.stamped_after

    def present_only(block_table, slots, time, _, places):
        return stamped_after(block_table, slots, time, False, places)

    monkeypatch.setattr(history, "stamped_after", present_only)


def without_a_new_history_after_a_restart(monkeypatch):
    monkeypatch.setattr(history.History, "knows", lambda _, version: bool(version.history))


def without_sending_rows_that_may_have_been_deleted(monkeypatch):
    monkeypatch.setattr(history.History, "note_removal", lambda *_: None)


def without_skipping_a_repeated_delete(monkeypatch):
    monkeypatch.setattr(Member, "earlier", lambda member, fingerprint: None)


def without_copying_a_row_before_it_changes(monkeypatch):
    monkeypatch.setattr(views.ClientView, "guard", lambda *_: None)


def without_hiding_rows_that_are_newer_than_a_view(monkeypatch):
    """Snapshots keep the rule, so that the shards themselves stay sound."""
    skip = frozen_view._Section.skip

    def for_snapshots(section, slots):
        if not isinstance(section._view, views.ClientView):
            skip(section, slots)

    monkeypatch.setattr(frozen_view._Section, "skip", for_snapshots)


def without_noting_removals(monkeypatch):
    monkeypatch.setattr(history.History, "removed_since", lambda *_: np.empty(0, np.int64))


def without_looking_for_expired_rows(monkeypatch):
    monkeypatch.setattr(slot_maps, "Expiry", lambda *_: None)


def without_refusing_a_cursor_whose_removals_are_forgotten(monkeypatch):
    monkeypatch.setattr(history.History, "knows_removals", lambda *_: True)


def without_keeping_the_last_piece(monkeypatch):
    monkeypatch.setattr(views.ClientView, "piece", lambda view, number: view.take())


def without_freezing_again_until_the_rounds_agree(monkeypatch):
    monkeypatch.setattr(Shards, "read", Shards.ask)


RULES = {
    without_attempt_lists: (scenarios.contention, Invariant.FINAL),
    without_fencing: (scenarios.contention, Invariant.FINAL),
    without_finishing_first: (scenarios.contention, Invariant.FINAL),
    without_conditional_withdrawal: (scenarios.contention, Invariant.FINAL),
    without_write_numbers: (scenarios.asynchronous, Invariant.ONCE),
    without_catching_up_before_a_pull: (scenarios.asynchronous, Invariant.FRESH),
    without_logging_writes: (scenarios.asynchronous, Invariant.DURABLE),
    without_the_veto_of_a_leaving_loader: (scenarios.deserting, Invariant.FRESH),
    without_stamping_written_rows: (scenarios.looking_ahead, Invariant.FRESH),
    without_sending_rows_that_may_have_expired: (scenarios.looking_ahead, Invariant.FRESH),
    without_a_new_history_after_a_restart: (scenarios.looking_ahead, Invariant.FRESH),
    without_sending_rows_that_may_have_been_deleted: (scenarios.deleting, Invariant.FRESH),
    without_skipping_a_repeated_delete: (scenarios.deleting, Invariant.ONCE),
    without_copying_a_row_before_it_changes: (copying, Invariant.WHOLE),
    without_hiding_rows_that_are_newer_than_a_view: (copying, Invariant.WHOLE),
    without_noting_removals: (copying, Invariant.WHOLE),
    without_looking_for_expired_rows: (copying, Invariant.WHOLE),
    without_refusing_a_cursor_whose_removals_are_forgotten: (copying, Invariant.WHOLE),
    without_keeping_the_last_piece: (copying, Invariant.WHOLE),
    without_freezing_again_until_the_rounds_agree: (copying, Invariant.WHOLE),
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


RARELY_NEEDED = {
    without_hiding_rows_that_are_newer_than_a_view,
    without_looking_for_expired_rows,
    without_refusing_a_cursor_whose_removals_are_forgotten,
}


@pytest.mark.parametrize(
    "remove_rule", [pytest.param(rule, marks=[pytest.mark.slow] * (rule in RARELY_NEEDED)) for rule in RULES]
)
def test_a_schedule_breaks_an_invariant_without_the_rule_and_passes_with_it(
    folders, monkeypatch, remove_rule
):
    scenario, invariant = RULES[remove_rule]
    with monkeypatch.context() as patch:
        remove_rule(patch)
        seed = first_seed_that_breaks(invariant, scenario, folders)
    simulate(seed, folders, scenario)


def without_removals_in_snapshots(monkeypatch):
    monkeypatch.setattr(table.Table, "forget", lambda *_: None)


def without_repeatable_rounding(monkeypatch):
    seeds, calls = table.rounding_seeds, itertools.count()
    monkeypatch.setattr(table, "rounding_seeds", lambda name, ids, step: seeds(name, ids, next(calls)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remove_rule", "scenario"),
    [(without_removals_in_snapshots, copying), (without_repeatable_rounding, scenarios.looking_ahead)],
)
def test_a_restart_on_the_disk_tier_changes_rows_without_the_rule(
    disk_folders, monkeypatch, remove_rule, scenario
):
    with monkeypatch.context() as patch:
        remove_rule(patch)
        seed = first_seed_that_breaks(Invariant.DURABLE, scenario, disk_folders)
    simulate(seed, disk_folders, scenario)
