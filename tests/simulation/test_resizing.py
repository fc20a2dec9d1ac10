from collections import Counter

import pytest

from pserver.shard.core.rounds import Rounds
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError, ShardUnavailable
from pserver_trainer.protocol import resizing as rules
from pserver_trainer.protocol.member import Member
from tests.direct import connect, new_cores

from .invariants import Invariant, Violation, require
from .resizing import resizing, resizing_in_a_load
from .scenarios import Folders, simulate


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("simulation"))


RUNS = [
    range(2),
    pytest.param(range(2, 200), marks=pytest.mark.slow),
    pytest.param(range(200, 3000), marks=pytest.mark.soak),
]


@pytest.mark.parametrize("seeds", RUNS, ids=str)
def test_resized_jobs_keep_the_promises(folders, seeds, caplog):
    caplog.set_level("ERROR", "pserver")
    seen = sum((simulate(seed, folders, resizing) for seed in seeds), Counter())
    seen += sum((simulate(seed, folders, resizing_in_a_load) for seed in seeds[::3]), Counter())
    wanted = ["steps of two sizes", "fenced by a straggler", "resize in a load", "start when over"]
    wanted += ["start after a retirement", "start after half a join", "start with ranks gone"]
    wanted += [f"{who} kill at {point}" for who in ("rank", "shard") for point in ("retire", "join")]
    assert not seeds.start or [event for event in wanted if not seen[event]] == []


def without_carrying(field):
    def remove_rule(monkeypatch):
        continuation = rules.continuation

        def forgetful(*arguments):
            job = yield from continuation(*arguments)
            job.ClearField(field)
            return job

        monkeypatch.setattr(rules, "continuation", forgetful)

    remove_rule.__name__ = f"without_carrying_{field}"
    return remove_rule


def without_knowing_assigns_by_their_table(monkeypatch):
    monkeypatch.setattr(rules, "_loosen", lambda job, had_several: None)


def without_setting_up_an_untrained_job_again(monkeypatch):
    monkeypatch.setattr(rules, "_lasting_setup", lambda job: job.setup)


def without_finishing_the_decided_round(monkeypatch):
    def unsettled(shards):
        return (yield from shards.describe())[0].job

    monkeypatch.setattr(rules, "_last_state", unsettled)


def without_noting_why_the_run_is_retired(monkeypatch):
    retire = Rounds.retire
    monkeypatch.setattr(Rounds, "retire", lambda rounds, message: retire(rounds, pb.Retire(run=message.run)))


def without_retiring_before_the_last_look(monkeypatch):
    continuation, last_state, early = rules.continuation, rules._last_state, {}

    def looking_first(shards, *arguments):
        early[shards] = yield from last_state(shards)
        return (yield from continuation(shards, *arguments))

    def stale(shards):
        yield from shards.settle()
        return early[shards]

    monkeypatch.setattr(rules, "continuation", looking_first)
    monkeypatch.setattr(rules, "_last_state", stale)


def without_refusing_the_retired_ranks(monkeypatch):
    check_member = Rounds.check_member

    def lenient(rounds, identity):
        retired, rounds.job.retired = rounds.job.retired, False
        try:
            return check_member(rounds, identity)
        finally:
            rounds.job.retired = retired

    monkeypatch.setattr(Rounds, "check_member", lenient)


def without_mending_a_resize_that_was_cut_off(monkeypatch):
    monkeypatch.setattr(rules, "needs_new_run", lambda jobs, same, resize: resize and not same)


RULES = {
    without_retiring_before_the_last_look: (resizing, Invariant.ONCE),
    without_refusing_the_retired_ranks: (resizing, Invariant.ONCE),
    without_mending_a_resize_that_was_cut_off: (resizing, Invariant.ONCE),
    without_carrying("step"): (resizing, Invariant.ONCE),
    without_carrying("setup"): (resizing, Invariant.ONCE),
    without_carrying("recent"): (resizing, Invariant.ONCE),
    without_carrying("trained"): (resizing, Invariant.ONCE),
    without_carrying("loading"): (resizing_in_a_load, Invariant.ONCE),
    without_knowing_assigns_by_their_table: (resizing, Invariant.ONCE),
    without_setting_up_an_untrained_job_again: (resizing, Invariant.WHOLE),
    without_finishing_the_decided_round: (resizing, Invariant.ONCE),
    without_noting_why_the_run_is_retired: (resizing, Invariant.ONCE),
}


def breaks(invariant, seed, folders, scenario):
    """A schedule that fails in any other way proves nothing about this invariant."""
    try:
        simulate(seed, folders, scenario)
    except Violation as violation:
        return violation.invariant is invariant
    except PServerError:
        pass
    return False


@pytest.mark.slow
@pytest.mark.parametrize("remove_rule", RULES)
def test_a_schedule_breaks_an_invariant_without_the_rule_and_passes_with_it(
    folders, monkeypatch, remove_rule
):
    scenario, invariant = RULES[remove_rule]
    with monkeypatch.context() as patch:
        remove_rule(patch)
        seed = next((seed for seed in range(1000) if breaks(invariant, seed, folders, scenario)), None)
    assert seed is not None, f"no schedule breaks {invariant.value!r}"
    simulate(seed, folders, scenario)


# Chance seldom brings the next two schedules, so they are written out.


def job_at_step_1():
    cores = new_cores(2)
    connect(cores, "job").skip_step("it only counts the step")
    return cores


def die_at_join(cores, shard, **seat):
    def before(target, request):
        if target == shard and request.HasField("join"):
            raise ShardUnavailable("the process dies here")

    with pytest.raises(ShardUnavailable):
        connect(cores, "job", before=before, **seat)


def a_look_spans_two_resizes():
    """Shard 0 shows the oldest run, and shard 1 a newer one of which it has seen only the retirement."""
    cores, looks = job_at_step_1(), []

    def before(shard, request):
        if shard == 1 and request.HasField("describe"):
            looks.append(request)
            if len(looks) == 2:  # The first is that of `Shards.open`.
                die_at_join(cores, 1, world_size=2, resize=True)
                die_at_join(cores, 0, world_size=3, resize=True)
                assert not cores[1].rounds.job.members

    step = connect(cores, "job", resize=True, before=before).step
    require(step == 1, Invariant.ONCE, f"the job goes on at step {step}")


def a_takeover_races_a_resize():
    """Both start one run, at different steps, and each is the first at one shard."""
    cores, joins = job_at_step_1(), []

    def before(shard, request):
        if request.HasField("join") and not joins:
            joins.append(request)
            die_at_join(cores, 1, rank=1, world_size=2, takeover=True)

    connect(cores, "job", world_size=2, resize=True, before=before)
    steps = {core.rounds.job.step for core in cores}
    require(len(steps) == 1, Invariant.WHOLE, f"the shards are at steps {steps}")


def without_looking_again(monkeypatch):
    monkeypatch.setattr(rules, "check_whole", lambda job: None)


def without_taking_the_run_from_shard_0(monkeypatch):
    join = Member._join_first_shard

    def stubborn(member):
        chosen = member.job
        yield from join(member)
        member.job = chosen

    monkeypatch.setattr(Member, "_join_first_shard", stubborn)


@pytest.mark.parametrize(
    ("schedule", "remove_rule"),
    [
        (a_look_spans_two_resizes, without_looking_again),
        (a_takeover_races_a_resize, without_taking_the_run_from_shard_0),
    ],
)
def test_a_rare_schedule_passes_only_with_its_rule(monkeypatch, schedule, remove_rule):
    schedule()
    remove_rule(monkeypatch)
    with pytest.raises(Violation):
        schedule()
