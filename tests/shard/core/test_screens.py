"""Single requests that a shard must not accept, and records of release 1 that it must still replay."""

import numpy as np
import pytest

import pserver
from pserver.shard.core import screens
from pserver.shard.core.dispatch import handle, replay
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_COUNT
from pserver_proto.wire.payload import EMPTY
from tests.direct import connect, contents, new_cores, open_storage, take_snapshot
from tests.support import plain_table

HUGE = 2**64 - 1
PART = pb.Request(part={"run": 1, "client": 1, "attempt": 1})


def join(*, run=1, step=0, fence=1):
    return pb.Request(join={"job": {"run": run, "step": step, "members": [{}]}, "client": 1, "fence": fence})


def failure(core, request):
    return handle(core, request, EMPTY, 0.0)[0].failure.message


@pytest.mark.parametrize(
    "request_",
    [
        join(step=HUGE),
        join(run=HUGE),
        join(fence=HUGE),
        pb.Request(retire={"run": HUGE}),
        pb.Request(begin_load={"load": HUGE, "job": {"run": 1}}),
        pb.Request(begin_load={"load": 1, "job": {"run": 1}, "tables": [{"steps": HUGE}]}),
    ],
    ids=range(6),
)
def test_a_count_past_the_limit_is_refused(request_):
    (core,) = new_cores(1)
    before = contents(core)
    assert f"over the limit of {MAX_COUNT}" in failure(core, request_)
    assert contents(core) == before


def test_a_cluster_whose_counts_are_at_the_limit_still_trains(tmp_path):
    (core,) = cores = new_cores(1)
    assert not failure(core, pb.Request(begin_load={"load": MAX_COUNT, "job": {"run": 1}}))
    assert not failure(core, join(run=MAX_COUNT, step=MAX_COUNT, fence=MAX_COUNT))
    with connect(cores, "job", takeover=True) as client:
        table = plain_table(client)
        table.push([0], [[1]])
        client.save(tmp_path)
        client.load(tmp_path)
        assert table.pull([0]) == -1


@pytest.mark.parametrize("fields", [{"refusal": "x" * (40 << 20)}, {"step": HUGE}], ids=["refusal", "step"])
def test_a_commit_past_the_limits_is_refused_and_the_round_can_still_end(fields):
    (core,) = new_cores(1)
    assert not failure(core, join()) and not failure(core, PART)
    commit = {"run": 1, "attempts": [1], "step": 1}
    assert "over the limit" in failure(core, pb.Request(commit=commit | fields))
    assert not failure(core, pb.Request(commit=commit | {"seal": bytes(1 << 20)}))
    assert handle(core, pb.Request(describe={}), EMPTY, 0.0)[0].ByteSize() < 200


def test_a_log_that_release_1_could_not_replay_opens():
    (core,) = cores = new_cores(1)
    for record in (
        join(step=HUGE),
        PART,
        pb.Request(commit={"run": 1, "attempts": [1], "refusal": "x" * (40 << 20)}),
    ):
        replay(core, record, EMPTY, 0.0)
    assert handle(core, pb.Request(describe={}), EMPTY, 0.0)[0].ByteSize() < 10_000
    assert plain_table(connect(cores, "next", takeover=True)).count() == 12


def test_a_job_cannot_remember_more_assigns_than_it_can_describe(monkeypatch):
    monkeypatch.setattr(screens, "MAX_FINGERPRINT_BYTES", 200)
    table = plain_table(connect(new_cores(1), "job"))
    table.push([0], [[1]])
    with pytest.raises(pserver.StepRefused, match="assign more rows per call"):
        for _ in range(20):
            table.assign([1], [[1]])
    table.push([0], [[1]])
    table.assign([1], [[2]])


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
def test_settings_under_which_rows_must_diverge_are_refused(job):
    client = connect(new_cores(2), job)
    for optimizer in (pserver.SGD(lr=10, decay=1e38), pserver.Adam(lr=1, decay=3), pserver.SGD(momentum=1.5)):
        with pytest.raises(ValueError, match="expected at most"):
            plain_table(client, optimizer=optimizer)
    table = plain_table(client, optimizer=pserver.SGD(lr=1e-38, decay=1e38), init=pserver.Normal())
    with pytest.raises(pserver.StepRefused, match=r"lr \* decay is 1e\+39"):
        table.push([0], [[1]], lr=10)
    table.push([0], [[1]])
    assert np.isfinite(table.to_dense()).all()


def test_the_rate_is_still_screened_after_drops_loads_and_a_restart(tmp_path):
    def check(core, decaying):
        assert core.catalog.decaying == decaying
        with pytest.raises(pserver.StepRefused, match=r"lr \* decay"):
            connect([core]).table("t").push([0], [[1]], lr=10)

    storage = open_storage(tmp_path / "shard")
    client = connect([core := storage.core])
    for name, decay in (("t", 0.5), ("decaying", 0.5), ("plain", 0)):
        plain_table(client, name, optimizer=pserver.SGD(decay=decay))
    client.save(tmp_path / "saved")
    for name in ("plain", "decaying"):
        client.drop_table(name)
        check(core, 1 + (name == "plain"))
    client.load(tmp_path / "saved")
    check(core, 2)
    take_snapshot(storage)
    client.drop_table("decaying")
    storage.close()
    storage = open_storage(tmp_path / "shard")
    check(storage.core, 1)
    storage.close()
