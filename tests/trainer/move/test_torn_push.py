"""The rest of a push that a move has cut in two counts once, and finds the ids that expire in that very step."""

import numpy as np
import pytest

import pserver
from pserver.shard.core import pairings
from pserver.shard.core.pair import Pair
from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_trainer.connection import connection_of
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


def is_write(request):
    return request.HasField("write") and not request.write.check_only


def before_next_write(network, address, action):
    plain = network.around

    def around(core, request, deliver):
        if core is network.cores[address] and is_write(request):
            network.around = plain
            action()
        return deliver()

    network.around = around


def cut_next_write(network, old, new, then):
    """Move once old shard 0 has the write and shard 1 has not, and call `then` before the rest goes on."""

    def move():
        network.move(old, new)
        assert network.cores[old[0]].move.record.torn
        then()

    before_next_write(network, old[1], move)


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
    table, ends = about_to_expire(network.connect(old)), []
    cut_next_write(network, old, [new], lambda: ends.append(meanwhile(network, new)))
    push(table, [*ROWS, *WAITING])
    assert network.rows(ends) == network.rows(calm)
    assert table.contains([*ROWS, *WAITING]).all()


def test_pushes_that_were_cut_on_different_shards_each_count_once():
    network = Network()
    old, new = network.add(2), network.add(1)
    table, other = about_to_expire(network.connect(old)), network.connect(old)
    plain = [other.table(name, height=2, dim=1, optimizer=pserver.SGD(lr=1)) for name in "uv"]
    steps, unwatched = table.steps(), network.around

    def push_the_others_to_shard_1_alone():
        def around(core, request, deliver):
            if not is_write(request):
                return deliver()
            network.around = unwatched
            network._ask(1, connection_of(other).session.writer.pending[1])
            network.move(old, new)
            assert len(core.move.record.torn) == 2
            return deliver()

        network.around = around
        other.push({each: ([0, 1], np.ones((2, 1))) for each in plain})

    before_next_write(network, old[1], push_the_others_to_shard_1_alone)
    push(table, [*ROWS, *WAITING])
    assert [each.steps() for each in (table, *plain)] == [steps + 1, 1, 1]
    assert table.contains([*ROWS, *WAITING]).all()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_table_that_is_made_or_loaded_after_the_move_takes_the_rest_as_a_new_step(tmp_path, is_loaded):
    network = Network()
    old, new = network.add(2), network.add(1)
    table = about_to_expire(client := network.connect(old))
    steps = table.steps()
    client.save(tmp_path / "saved")

    def start_again():
        other = network.connect(new)
        if is_loaded:
            other.load(tmp_path / "saved")
        else:
            other.drop_table("t")
            about_to_expire(other)

    cut_next_write(network, old, new, start_again)
    push(table, ROWS)
    assert table.steps() == steps + 1


def test_a_pull_beside_the_rest_shows_no_other_id_that_has_expired(monkeypatch):
    network = Network()
    old, new = network.add(2), network.add(1)
    table, seen = about_to_expire(network.connect(old)), []

    def look_during_the_update():
        held = network.cores[new[0]].catalog.get("t")
        monkeypatch.setattr(held.store, "update", lambda *_: seen.append(held.contains(ROWS).any()))

    cut_next_write(network, old, new, look_during_the_update)
    push(table, WAITING)
    assert seen == [False]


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
