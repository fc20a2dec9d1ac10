"""A path that is out of reach or lost: the client goes on over gRPC, says so once, and tries again later."""

import contextlib
import socket
from types import SimpleNamespace

import numpy as np
import pytest

import pserver
from pserver_proto.wire.socket_frames import TICKET_BYTES
from pserver_trainer.background import in_background
from pserver_trainer.connection import connection_of
from pserver_trainer.transport import offers
from tests.paths import DIRECT, GRPC, SERVE, SHARED_MEMORY, RawClient
from tests.support import plain_table, wait_until
from tests.system.relay import PlainRelay, SocketRelay

ELSEWHERE = "127.0.0.2"
"""A client that reaches a shard through a relay at this address looks for the direct port there too."""


@pytest.fixture
def clock(monkeypatch):
    """Pauses between tries last until the test moves this."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(offers, "time", clock)
    monkeypatch.setattr(offers, "REACH_SECONDS", 30.0)
    return clock


@pytest.fixture
def dials(monkeypatch):
    places, dial = [], offers._dial
    monkeypatch.setattr(offers, "_dial", lambda place, ticket: places.append(place) or dial(place, ticket))
    return places


@pytest.fixture
def relayed(shared_cluster):
    """The address of a shard behind a relay that passes only gRPC, and its direct port."""
    (address,) = shared_cluster(1, *SERVE)
    with RawClient(address) as raw, contextlib.closing(PlainRelay(address, (ELSEWHERE, 0))) as relay:
        yield relay.address, raw.ticket.port


def offers_of(client):
    return connection_of(client).transport._links[0]._offers


def test_an_unreachable_port_gives_one_warning_and_is_tried_again_later(relayed, clock, dials, caplog):
    address, port = relayed
    with pserver.connect(address, shared_memory=False) as client:
        table = plain_table(client)

        def tries():
            for _ in range(5):
                table.pull([0])
            return len(dials)

        assert tries() == 1
        clock.now += offers.FIRST_PAUSE_SECONDS
        wait_until(lambda: tries() == 2 and not offers_of(client).dialling)
        clock.now += offers.FIRST_PAUSE_SECONDS
        assert tries() == 2 and not offers_of(client).dialling, "the second pause is longer"
        table.push([0], [[1]])
        assert GRPC.is_used_by(client)
        with contextlib.closing(PlainRelay(f"127.0.0.1:{port}", (ELSEWHERE, port))):
            clock.now += offers.FIRST_PAUSE_SECONDS
            assert DIRECT.reach(client).table("t").pull([0]) == -1
    (warning,) = caplog.messages
    assert f"reached over gRPC, which is slower, since its direct port, {port}, cannot be reached" in warning


def test_something_else_at_the_port_is_sent_the_knock_and_no_request(relayed, clock, caplog):
    def answer_wrongly():
        with impostor.accept()[0] as accepted, accepted.makefile("rb") as heard:
            accepted.sendall(bytes(TICKET_BYTES))
            return heard.read()

    address, port = relayed
    with socket.create_server((ELSEWHERE, port)) as impostor:
        heard = in_background(answer_wrongly, "impostor")
        with pserver.connect(address, shared_memory=False) as client:
            assert plain_table(client).count() == 12 and GRPC.is_used_by(client)
        assert len(heard.result(60)) == TICKET_BYTES
    (warning,) = caplog.messages
    assert "something else answers there" in warning


def test_a_port_that_never_answers_is_given_up_on(relayed, monkeypatch, caplog):
    monkeypatch.setattr(offers, "REACH_SECONDS", 0.05)
    address, port = relayed
    with socket.create_server((ELSEWHERE, port)), pserver.connect(address, shared_memory=False) as client:
        table = plain_table(client)
        wait_until(lambda: table.count() == 12 and caplog.messages)
        assert GRPC.is_used_by(client) and "timed out" in caplog.text


def test_nothing_is_dialled_if_the_client_declines_or_the_shard_has_no_port(
    shared_cluster, clock, dials, caplog
):
    cases = (shared_cluster(1, *SERVE), False), (shared_cluster(1), True)
    dials.clear()
    for addresses, direct in cases:
        with pserver.connect(addresses, shared_memory=False, direct=direct) as client:
            assert plain_table(client).count() == 12 and GRPC.is_used_by(client)
    assert not dials and not caplog.messages


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize(("path", "passed"), [(SHARED_MEMORY, 0), (DIRECT, 1 << 20)], ids=["unix", "direct"])
def test_a_socket_cut_in_mid_push_applies_it_once_with_one_warning_and_is_dialled_again(
    shared_cluster, monkeypatch, clock, caplog, path, passed, mode
):
    (address,), ids = shared_cluster(1, *SERVE), np.arange(1024)
    with (
        contextlib.closing(SocketRelay(address, monkeypatch)) as relay,
        path.connect(address, mode=mode) as client,
    ):
        table = plain_table(client, height=1024, dim=1024)
        for step in (1, 2):
            relay.cut_requests_after(passed)
            table.push(ids, np.ones((1024, 1024), "f4"))
            assert (table.pull(ids) == -step).all()
            assert relay.dropped == client.step == step and not path.is_used_by(client)
            clock.now += offers.LAST_PAUSE_SECONDS
            path.reach(client)
    (warning,) = caplog.messages
    assert "reached over gRPC, which is slower, since its socket was lost" in warning


def test_a_socket_that_is_lost_after_long_use_is_replaced_at_once_without_a_warning(
    shared_cluster, monkeypatch, clock, caplog
):
    (address,) = shared_cluster(1, *SERVE)
    with contextlib.closing(SocketRelay(address, monkeypatch)) as relay, DIRECT.connect(address) as client:
        clock.now += 2 * offers.LAST_PAUSE_SECONDS
        relay.drop_next_reply()
        assert plain_table(client).count() == 12 and relay.dropped == 1
        assert DIRECT.is_used_by(client) and not caplog.messages
