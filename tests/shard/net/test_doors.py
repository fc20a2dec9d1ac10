"""The direct port and the Unix socket: who gets in, and what those who do not can make a shard hold."""

import contextlib
import socket
import time
from pathlib import Path

import psutil
import pytest

from pserver.shard.net.doors import MAX_STRANGERS
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from pserver_proto.wire.socket_frames import pieces
from tests.paths import DIRECT, SHARED_MEMORY, RawClient, WatchedShard, is_hung_up_on
from tests.support import column, command, plain_table, wait_until

each_door = pytest.mark.parametrize("door", [SHARED_MEMORY, DIRECT], ids=["unix", "direct"])


@pytest.fixture(scope="module")
def shard():
    with WatchedShard() as started:
        yield started


@pytest.fixture
def raw(shard):
    wait_until(lambda: not (shard.metric("streams") or shard.metric("sockets")))
    with RawClient(shard.address) as client:
        yield client


def is_turned_away(connected, knock):
    with connected:
        connected.sendall(knock)
        return is_hung_up_on(connected)


@each_door
def test_no_request_is_taken_without_a_valid_ticket(shard, raw, door):
    def counts():
        taken = shard.metric("operation_seconds_count", operation="register")
        return taken, shard.metric("refusals_total", reason="unauthenticated")

    (request,), knock = pieces(pb.Request(register=pb.Register(writer=1)), EMPTY), raw.ticket.knock
    wrong = [request * 4, bytes(len(knock)), knock[:-1] + bytes([knock[-1] ^ 1]), raw.ticket.answer]
    taken, refused = counts()
    assert all(is_turned_away(raw.dial(door), attempt + request) for attempt in wrong)
    assert counts() == (taken, refused + len(wrong))
    raw.take(door).socket.sendall(request)
    assert not raw.receive().HasField("failure")
    assert counts() == (taken + 1, refused + len(wrong))


@each_door
def test_a_ticket_works_once(shard, raw, door):
    raw.take(door)
    assert is_turned_away(raw.dial(DIRECT), raw.ticket.knock)
    raw.send(pb.Request())
    assert raw.receive().HasField("round") and shard.metric("sockets") == 1
    raw.socket.close()
    wait_until(lambda: not shard.metric("sockets"))
    assert is_turned_away(raw.dial(door), raw.ticket.knock)


def test_a_stream_has_one_ticket_or_socket_at_a_time(raw):
    unused = raw.ticket.knock
    raw.ask_for_ticket()
    assert is_turned_away(raw.dial(), unused)
    raw.take(DIRECT).ask_for_ticket()
    assert is_hung_up_on(raw.socket)


def test_an_unused_ticket_ends_with_its_stream(shard, raw):
    raw.end_stream()
    wait_until(lambda: not shard.metric("streams"))
    assert is_turned_away(raw.dial(), raw.ticket.knock)


@each_door
def test_a_socket_ends_with_its_stream(raw, door):
    raw.take(door).end_stream()
    assert is_hung_up_on(raw.socket)


def test_a_socket_is_given_no_ticket_and_no_shared_memory(raw):
    raw.take(DIRECT).send(pb.Request(want_ticket=True, want_lane=True))
    assert not {"ticket", "lane"} & {field.name for field, _ in raw.receive().ListFields()}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\x01\x00\x00\x00\xff", "not a valid Request"), (b"\xff\xff\xff\xff", "over the limit, 64 MiB")],
)
def test_bytes_that_make_no_sense_are_refused_and_end_the_socket(raw, data, message):
    raw.take(DIRECT).socket.sendall(data)
    assert message in raw.receive().failure.message and is_hung_up_on(raw.socket)


def test_strangers_are_bounded_in_number_and_time_and_starve_no_client(shard, raw):
    process, refused = psutil.Process(shard.pids[0]), shard.metric("refusals_total", reason="unauthenticated")
    before, count = process.num_fds(), 2 * MAX_STRANGERS
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(raw.dial()) for _ in range(count)]
        strangers[-1].sendall(raw.ticket.knock[:-1])
        raw.take(DIRECT)  # Connections are accepted in order, so the shard has now seen every stranger.
        assert process.num_fds() <= before + MAX_STRANGERS + 5
        with DIRECT.connect(shard.address) as client:
            plain_table(client).push([0], [[1]])
            assert column(client.table("t"))[0] == -1 and DIRECT.is_used_by(client)
        assert all(map(is_hung_up_on, strangers))
    assert shard.metric("refusals_total", reason="unauthenticated") == refused + count
    wait_until(lambda: process.num_fds() <= before + 5)


def test_a_direct_port_in_use_is_refused_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        done = command("serve", "--listen=127.0.0.1:0", f"--direct-port={port}")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot listen on --direct-port {port}: Address already in use" in done.stderr


def test_a_shard_whose_client_has_gone_quiet_sleeps(shard, path):
    def look():
        time.sleep(0.02)
        lines = Path(f"/proc/{pid}/task/{pid}/status").read_text().splitlines()
        return tuple(line for line in lines if line.startswith("State") or "ctxt_switches" in line)

    def sleeps_through_ten_looks():
        first, *others = (look() for _ in range(10))
        return "sleeping" in first[0] and set(others) == {first}

    (pid,) = shard.pids
    with path.connect(shard.address) as client:
        table = plain_table(client)
        for _ in range(200):  # Requests in quick succession make the shard poll for the next.
            table.pull([0])
        wait_until(sleeps_through_ten_looks)
        assert path.is_used_by(client) and shard.metric("streams") == 1
