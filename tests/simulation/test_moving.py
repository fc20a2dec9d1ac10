"""Moves under seeded schedules of faults, and a schedule that fails for each rule that is taken away."""

import dataclasses
import itertools
from collections import Counter

import pytest

from pserver.shard.core import move_stage, moves
from pserver.shard.core.frozen_view import FrozenView
from pserver.shard.core.operations import OPERATIONS
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_trainer.move import attempt, copier
from pserver_trainer.protocol.member import Member
from pserver_trainer.protocol.shards import Shards
from pserver_trainer.protocol.writer import Writer

from .invariants import Invariant, Violation
from .moving import moving_a_job, moving_half_way, moving_new_tables, moving_writers
from .scenarios import Folders, simulate

SCENARIOS = [moving_a_job, moving_writers, moving_a_job, moving_writers, moving_new_tables, moving_half_way]
STAGES = ["copying", "arriving", "carry_tables", "carry", "paused", "stayed", "left", "arrived"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("moving"))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level("ERROR", "pserver")


def simulate_each(seeds, folders):
    return sum((simulate(seed, folders, SCENARIOS[seed % len(SCENARIOS)]) for seed in seeds), Counter())


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(100), marks=pytest.mark.slow),
        pytest.param(range(100, 3000), marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_every_schedule_of_a_move_keeps_the_promises(folders, seeds):
    seen = simulate_each(seeds, folders)
    # The simulator calls the death of any client a rank's, so these are the mover's.
    wanted = [f"{who} kill at {stage}" for who in ("rank", "shard") for stage in STAGES]
    wanted += [
        "lost",
        "repeat at carry",
        "repeat at left",
        "push after a move",
        "torn write",
        "left mid-round",
    ]
    wanted += ["leaving part carried", "mover stalls", "setback", "two movers", "mover overtaken"]
    wanted += ["deserted once decided", "deserted undecided", "very late carry"]
    assert [event for event in wanted if not seen[event]] == []


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(6), marks=pytest.mark.slow), pytest.param(range(6, 500), marks=pytest.mark.soak)],
    ids=str,
)
def test_tables_of_16_bits_on_the_disk_tier_move_too(tmp_path, seeds):
    seen = simulate_each(seeds, Folders(tmp_path, on_disk=True))
    assert seen["cache overflow"] and seen["snapshot of changes"] and seen["push after a move"]


def without_the_pause(monkeypatch):
    refusal = move_stage.MoveStage.refusal
    monkeypatch.setattr(
        move_stage.MoveStage,
        "refusal",
        lambda stage, despite, now: refusal(stage, stage.record.number, now),
    )


def without_logging_the_handover(monkeypatch):
    check = moves.check_move

    def forgetful(shard, move, payload):
        change = check(shard, move, payload)
        if change and move.stage == pb.Move.LEFT:
            moves.apply_move(shard, move, None)
            return None
        return change

    monkeypatch.setitem(OPERATIONS, "move", dataclasses.replace(OPERATIONS["move"], check=forgetful))


def without_asking_shard_0(monkeypatch):
    outcome_of = Shards._outcome_of

    def trusting(shards, found):
        shards.despite_move = max(move.number for move in found.values())
        return outcome_of(shards, found)

    monkeypatch.setattr(Shards, "_outcome_of", trusting)


def without_pausing_shard_0_first(monkeypatch):
    def last(self, stage):
        rest = yield from self._take(self._old, range(1, self._old.count), stage)
        return rest | (yield from self._take(self._old, [0], stage))

    monkeypatch.setattr(attempt.Attempt, "_take_old_shards_to", last)


def without_refusing_to_leave_once_given_up(monkeypatch):
    monkeypatch.setitem(move_stage._NEXT, pb.Move.STAYED, (pb.Move.LEFT,))


def without_giving_up_on_a_silent_mover(monkeypatch):
    monkeypatch.setattr(move_stage.MoveStage, "is_abandoned", lambda *_: False)


def without_numbering_the_carries(monkeypatch):
    def always(shard, carry):
        return shard.move.record.number == carry.move

    monkeypatch.setitem(OPERATIONS, "carry", dataclasses.replace(OPERATIONS["carry"], is_new=always))


def without_emptying_a_table_that_comes_whole(monkeypatch):
    set_tables = copier.Copier._set_tables

    def over_the_old_rows(self, view):
        self._specs = {}
        return set_tables(self, view)

    monkeypatch.setattr(copier.Copier, "_set_tables", over_the_old_rows)


def without_finishing_the_decided_round(monkeypatch):
    copy_the_rest = attempt.Attempt._copy_the_rest

    def unsettled(self, paused):
        self._old.owe = lambda commit: None
        try:
            yield from copy_the_rest(self, paused)
        finally:
            del self._old.owe

    monkeypatch.setattr(attempt.Attempt, "_copy_the_rest", unsettled)


def without_carrying_leaving_parts(monkeypatch):
    merged_job = attempt.merged_job

    def bare(jobs):
        job = merged_job(jobs)
        for member in job.members:
            member.ClearField("holding")
        return job

    monkeypatch.setattr(attempt, "merged_job", bare)


def without_looking_whether_the_round_was_decided(monkeypatch):
    def again(member):
        yield from member._recover()
        return (yield from member._send(member.pending))

    monkeypatch.setattr(Member, "_resume", again)


def without_carrying_write_numbers(monkeypatch):
    give_state = copier.Copier.give_state

    def reset(self, state):
        state.writers.update(dict.fromkeys(state.writers, 0))
        return give_state(self, state)

    monkeypatch.setattr(copier.Copier, "give_state", reset)


def without_leaving_out_what_old_shards_have_applied(monkeypatch):
    monkeypatch.setattr(Writer, "_not_applied", lambda writer, move, number: writer.pending)


def without_counting_a_torn_push_once(monkeypatch):
    follow = Writer.follow

    def uncounted(writer, shards):
        yield from follow(writer, shards)
        for message in writer.pending.values():
            for rows in message.request.write.rows:
                rows.counted = False

    monkeypatch.setattr(Writer, "follow", uncounted)


def without_a_counter_for_each_table(monkeypatch):
    monkeypatch.setattr(attempt, "counters", lambda view: {})


def without_expired_ids_in_a_snapshot(monkeypatch):
    add = FrozenView.add
    monkeypatch.setattr(FrozenView, "add", lambda *given, with_expired=False: add(*given))


RULES = {
    without_the_pause: (moving_writers, Invariant.ONCE, 3),
    without_logging_the_handover: (moving_writers, Invariant.DURABLE, 0),
    without_asking_shard_0: (moving_writers, Invariant.ONCE, 11),
    without_pausing_shard_0_first: (moving_writers, Invariant.FRESH, 22),
    without_refusing_to_leave_once_given_up: (moving_writers, Invariant.ONCE, 5),
    without_giving_up_on_a_silent_mover: (moving_half_way, Invariant.PROGRESS, 0),
    without_numbering_the_carries: (moving_writers, Invariant.ONCE, 51),
    without_emptying_a_table_that_comes_whole: (moving_new_tables, Invariant.ONCE, 95),
    without_finishing_the_decided_round: (moving_a_job, Invariant.FRESH, 21),
    without_carrying_leaving_parts: (moving_a_job, Invariant.PROGRESS, 15),
    without_looking_whether_the_round_was_decided: (moving_a_job, Invariant.ONCE, 19),
    without_carrying_write_numbers: (moving_writers, Invariant.ONCE, 552),
    without_leaving_out_what_old_shards_have_applied: (moving_writers, Invariant.ONCE, 0),
    without_counting_a_torn_push_once: (moving_writers, Invariant.ONCE, 94),
    without_a_counter_for_each_table: (moving_writers, Invariant.ONCE, 0),
    without_expired_ids_in_a_snapshot: (moving_writers, Invariant.ONCE, 2131),
}
"""The search begins at a seed that is known to do, which only saves time."""


def first_seed_that_breaks(invariant, scenario, folders, first):
    for seed in itertools.islice(itertools.count(first), 1000):
        try:
            simulate(seed, folders, scenario)
        except Violation as violation:
            if violation.invariant is invariant:
                return seed
        except PServerError:
            pass
    pytest.fail(f"no schedule breaks {invariant.value!r}")


@pytest.mark.slow
@pytest.mark.parametrize("remove_rule", RULES)
def test_a_move_breaks_an_invariant_without_the_rule_and_not_with_it(folders, monkeypatch, remove_rule):
    scenario, invariant, first = RULES[remove_rule]
    with monkeypatch.context() as patch:
        remove_rule(patch)
        seed = first_seed_that_breaks(invariant, scenario, folders, first)
    simulate(seed, folders, scenario)
