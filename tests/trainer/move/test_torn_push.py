"""The rest of a push that a move has cut in two finds the ids that expire in that very step."""

import numpy as np
import pytest

import pserver
from pserver.shard.core import pairings
from pserver.shard.core.pair import Pair
from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from tests.direct import new_cores

from .network import Network

ROWS, WAITING = np.arange(10), np.arange(10, 20)
LIFETIME = 3


def about_to_expire(client):
    """A table whose rows and waiting counts expire in the next step, unless it names them."""
    table = client.table(
        "t", height=None, dim=1, optimizer=pserver.Adagrad(), admit_after=2, expire_after=LIFETIME
    )
    for ids in [ROWS, [*ROWS, *WAITING], *[[]] * (LIFETIME - 1)]:
        push(table, ids)
    return table


def push(table, ids):
    table.push(np.array(ids, np.int64), np.ones((len(ids), 1)))


def fill(core, state, view, kept=()):
    core.thaw(state, 0.0, kept)
    for piece in iter(view.take, None):
        for records in piece.batches:
            table = core.catalog.get(piece.table)
            table.forget(piece.content, records["ids"]) if piece.removed else table.restore(records)
    return core


def nothing(network, address):
    return address


def a_sweep(network, address):
    network.cores[address].catalog.get("t").sweep_all()
    return address


def a_restart_from_a_snapshot(network, address):
    frozen = network.cores[address].freeze()
    network.cores[address] = fill(*new_cores(1), frozen.state, frozen.view)
    return address


def a_failover_to_a_copy_that_has_just_joined(network, address):
    primary, reply = network.cores[address], pb.Reply()
    pairings.enlist(primary, pb.Enlist(copy=1), reply, aligned_bytes)
    standby = fill(*new_cores(1), reply.snapshot, primary.views.find(reply.view.key, 0.0))
    standby.pair = Pair(standby.lineage)
    network.cores[address] = standby
    return address


def another_move(network, address):
    network.move([address], last := network.add(1))
    return last[0]


@pytest.mark.parametrize(
    "meanwhile",
    [nothing, a_sweep, a_restart_from_a_snapshot, a_failover_to_a_copy_that_has_just_joined, another_move],
)
def test_whatever_befalls_the_new_shard_before_the_rest_arrives(meanwhile):
    network = Network()
    calm, old, (new,) = network.add(2), network.add(2), network.add(1)
    push(about_to_expire(network.connect(calm)), [*ROWS, *WAITING])
    table, plain, ends = about_to_expire(network.connect(old)), network.around, []

    def move_once_only_shard_0_has_it(core, request, deliver):
        if core is network.cores[old[1]] and request.HasField("write") and not request.write.check_only:
            network.around = plain
            network.move(old, [new])
            assert network.cores[old[0]].move.record.torn
            ends.append(meanwhile(network, new))
        return deliver()

    network.around = move_once_only_shard_0_has_it
    push(table, [*ROWS, *WAITING])
    assert network.rows(ends) == network.rows(calm)
    assert table.contains([*ROWS, *WAITING]).all()


@pytest.fixture
def moved():
    """A client, the core that its table has moved to, and the table, which is about to expire."""
    network = Network()
    old, new = network.add(2), network.add(1)
    table = about_to_expire(client := network.connect(old))
    network.move(old, new)
    return client, network.cores[new[0]], table


def test_a_snapshot_of_changes_keeps_an_expired_id_for_just_one_step(moved):
    _, core, table = moved
    (copy,), since = new_cores(1), None
    for expected in [len(ROWS), len(ROWS), 0]:
        frozen = core.freeze(since)
        assert bool(frozen.changes_only) == bool(since)
        since = {"t": core.catalog.get("t").track_changes()}
        held = fill(copy, frozen.state, frozen.view, frozen.changes_only).catalog.get("t")
        assert held.rows.stored == held.waiting.stored == expected
        push(table, [])


def test_no_reader_sees_an_id_that_is_kept_after_it_has_expired(moved, tmp_path):
    client, core, table = moved
    everything = table.changes()
    assert sum(len(ids) for ids, _, _ in everything) == len(ROWS)
    push(table, [])
    assert core.catalog.get("t").rows.stored == len(ROWS)
    assert table.count() == 0 and not table.contains(ROWS).any()
    removed = [ids for _, _, ids in table.changes(since=everything.cursor)]
    assert sorted(np.concatenate(removed)) == list(ROWS)
    client.save(tmp_path / "saved")
    client.load(tmp_path / "saved")
    assert core.catalog.get("t").rows.stored == 0
