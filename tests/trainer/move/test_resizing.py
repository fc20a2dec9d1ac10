"""A job that changes its world size before, during or after a move of its cluster."""

import itertools

import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ShardUnavailable
from tests.support import column, plain_table

from .network import Network


def push_until(client, step):
    table = plain_table(client)
    table.assign([0], [[100]])
    for _ in range(client.step, step):
        table.push([0, 11], [[1], [1]])
    return table


def check_goes_on(network, addresses, old_table, **seat):
    """The next rank skips the assign, repeats no step, and fences out the first."""
    client = network.connect(addresses, "sync", **seat)
    assert client.step == 2
    assert column(push_until(client, 3)) == [97, *[0] * 10, -3]
    with pytest.raises(pserver.JobConflict):
        old_table.push([0], [[1]])


@pytest.mark.slow
def test_two_resizes_do_not_show_a_move_that_comes_before_or_after_any_one_of_their_messages():
    for place in itertools.count():
        network = Network()
        old, new = network.add(2), network.add(3)
        table = push_until(network.connect(old, "sync"), 2)
        outcomes = network.move_at(place, old, new)
        network.connect(old, "sync", world_size=2, resize=True)
        network.connect(old, "sync", resize=True)
        if not outcomes:
            break
        assert outcomes == ["moved"]
        check_goes_on(network, new, table)
    assert place > 40


@pytest.mark.parametrize("resize", [False, True])
@pytest.mark.parametrize("retired", [[0], [1], [0, 1]], ids=str)
def test_a_resize_that_was_cut_off_is_mended_on_the_new_shards(retired, resize):
    network = Network()
    old, new, plain = network.add(2), network.add(3), network.around
    table = push_until(network.connect(old, "sync"), 2)

    def cut_off(core, request, deliver):
        if request.HasField("retire"):
            for shard in retired:
                network.deliver(network.cores[old[shard]], pb.Request(retire=request.retire))
            raise ShardUnavailable("the process is killed")
        return deliver()

    network.around = cut_off
    with pytest.raises(ShardUnavailable):
        network.connect(old, "sync", world_size=2, resize=True)
    network.around = plain
    network.move(old, new)
    assert all(network.cores[address].rounds.job.resizing for address in new)
    check_goes_on(network, old, table, resize=resize)
