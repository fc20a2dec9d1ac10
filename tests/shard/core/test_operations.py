"""The table of operations, and the path that every entry takes."""

import numpy as np
import pytest

import pserver
from pserver.shard.core.dispatch import handle
from pserver.shard.core.operations import OPERATIONS
from pserver.shard.core.shard import ShardBroken
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from tests.direct import connect, contents, new_cores
from tests.support import column, plain_table


class ListJournal(list):
    def is_full(self):
        return False

    def append(self, record, payload, *, essential):
        super().append(record)

    def room(self):
        return 2**60


def test_the_table_has_one_entry_for_each_operation_of_the_wire():
    on_the_wire = {field.name for field in pb.Request.DESCRIPTOR.oneofs_by_name["operation"].fields}
    assert OPERATIONS.keys() == on_the_wire | {"commit", "round"}
    assert all(bool(operation.check) == bool(operation.apply) for operation in OPERATIONS.values())


def test_a_reader_can_ask_for_nothing_that_is_logged():
    for_readers = [operation for operation in OPERATIONS.values() if operation.for_readers]
    assert for_readers and not any(operation.check and operation.logged for operation in for_readers)


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
@pytest.mark.parametrize("bug", [TypeError, ValueError])
def test_a_bug_in_a_check_is_neither_a_refusal_nor_a_veto(monkeypatch, job, bug):
    (core,) = cores = new_cores(1)
    client = connect(cores, job)
    table = plain_table(client, height=2)
    table.push([0], [[1]])
    assert column(table) == [-1, 0]
    core.journal, before = ListJournal(), contents(core)

    def broken(_):
        raise bug("a bug of ours")

    with monkeypatch.context() as patch, pytest.raises(bug, match="a bug of ours") as caught:
        patch.setattr(core.catalog.get("t").store, "stage", broken)
        table.push([1], [[1]])
    assert not isinstance(caught.value, pserver.StepRefused)
    assert core.journal == [] and contents(core) == before
    # Nothing has made the failure final, so the client's next write finishes this one first.
    table.push([0], [[1]])
    assert column(table) == [-2, -1]


def test_a_bug_in_the_client_is_no_veto_either(monkeypatch):
    (core,) = cores = new_cores(1)
    client = connect(cores, "job")
    table = plain_table(client)
    monkeypatch.setattr("pserver_trainer.batches.pushes.put_ids", lambda: None)
    with pytest.raises(TypeError, match="positional arguments") as caught:
        table.push([0], [[1]])
    assert not isinstance(caught.value, pserver.StepRefused)
    assert client.step == 0 and not core.rounds.parts


def test_a_change_that_cannot_be_applied_is_no_refusal(monkeypatch):
    (core,) = new_cores(1)
    monkeypatch.setattr(core.writers, "register", lambda *_: np.zeros(2) + np.zeros(3))
    with pytest.raises(ShardBroken, match="ValueError"):
        handle(core, pb.Request(register=pb.Register(writer=1)), EMPTY, 0.0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": {"kind": "SGD", "numbers": {"speed": 1}}}, "SGD has no argument 'speed'"),
        ({"optimizer": {"kind": "Adam", "numbers": {"betas": 1}}}, "expected two numbers"),
        ({"init": {"kind": "Zeros", "seed": 1}}, "Zeros has no argument 'seed'"),
        ({"dtype": "(-1,)f4"}, "dtype is"),
    ],
)
def test_a_spec_that_python_would_reject_is_a_refusal(fields, message):
    spec = {"name": "t", "dim": 1, "optimizer": {"kind": "SGD"}, "init": {"kind": "Zeros"}} | fields
    reply, _ = handle(new_cores(1)[0], pb.Request(create_table={"spec": spec}), EMPTY, 0.0)
    assert reply.failure.code == pb.Failure.INVALID and message in reply.failure.message
