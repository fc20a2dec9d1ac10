"""Starting, stopping and reaching shards."""

import contextlib
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import pserver
from pserver.launch.processes import PSERVER
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.grpc_options import PING_SECONDS
from pserver_proto.wire.shared_memory import HALF_BYTES, find_shared_memory
from pserver_trainer.connection import connection_of
from pserver_trainer.transport import streams
from tests.paths import GRPC, SERVE, WatchedShard
from tests.reference import same_bits
from tests.support import column, command, free_address, plain_table, raw_rows, stub, wait_until


def mappings_of(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:pserver-" in line]


def program(code, path):
    """A command that runs `code` with `path` at hand."""
    start = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})"
    return [sys.executable, "-c", f"{start}\nfrom tests.paths import Path\npath = {path}\n{code}"]


def run(code, path):
    return subprocess.run(program(code, path), capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def freezable():
    with pserver.LocalCluster(2, serve_args=SERVE) as cluster:
        yield cluster


def test_a_trainer_may_start_first_and_a_shard_stops_cleanly_on_sigterm():
    address = free_address()
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(pserver.connect, address, timeout=200)
        time.sleep(0.3)
        assert not connecting.done()
        environment = os.environ | {"PSERVER_LISTEN": address}
        with subprocess.Popen(
            [*PSERVER, "serve"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as shard:
            try:
                client = connecting.result()
                assert plain_table(client).count() == 12
            finally:
                shard.terminate()
            output, errors = shard.communicate(timeout=60)
    client.close()
    assert (shard.returncode, output.decode(), errors) == (0, f"shard 0 of 1 listening on {address}\n", b"")


def test_a_port_in_use_is_refused_in_one_line(shared_cluster):
    address = shared_cluster(1)[0]
    done = command("serve", "--listen", address)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_a_wrong_shard_list_is_refused(shared_cluster):
    one, two = shared_cluster(2)
    for addresses in ([two, one], [one], [one, one], [one, two, two]):
        with pytest.raises(pserver.ClusterMismatch, match=r"is shard \d of 2, but is listed as shard"):
            pserver.connect(addresses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"addresses": None}, "PSERVER_ADDRESSES"),
        ({"addresses": "localhost"}, "expected HOST:PORT"),
        ({"mode": "both"}, "mode is 'both'"),
        ({"rank": 1}, "need mode='sync'"),
        ({"job": "mine"}, "need mode='sync'"),
        ({"mode": "sync", "world_size": 2}, "there is no rank"),
        ({"mode": "sync", "rank": 2, "world_size": 2}, "rank is 2"),
        ({"mode": "sync", "job": "a\nb"}, "printable"),
        ({"timeout": 0}, "timeout is 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pserver.connect(**{"addresses": "127.0.0.1:1"} | options)


def test_defaults_come_from_the_environment(shared_cluster, monkeypatch):
    given = {
        "PSERVER_ADDRESSES": ", ".join(shared_cluster(2)),
        "PSERVER_MODE": "sync",
        "RANK": "1",
        "WORLD_SIZE": "3",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pserver.connect() as client:
        assert (client.mode, client.rank, client.world_size) == ("sync", 1, 3)


def test_an_absent_shard_is_named():
    address = free_address()
    with pytest.raises(pserver.ShardUnavailable, match=rf"shard 0 \({address}\) has not answered for 0.3 s"):
        pserver.connect(address, timeout=0.3)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_push_to_a_frozen_shard_has_an_unknown_outcome_and_is_then_applied_once(freezable, path, mode):
    with path.connect(freezable.addresses, mode=mode, timeout=2) as client:
        table = plain_table(client, f"{path.name} {mode}")
        table.push([0, 11], [[1], [1]])
        assert path.is_used_by(client)
        with (
            frozen(freezable.pids[1]),
            pytest.raises(pserver.OutcomeUnknown, match=r"shard 1 \(.*\) has not answered for 2 s"),
        ):
            table.push([0, 11], [[10], [10]])
        table.pull([1, 10])
        table.push([0, 11], [[100], [100]])
        assert (table.pull([0, 11])[:, 0].tolist(), client.step) == ([-111, -111], 3)
        path.reach(client)


def test_a_frozen_shard_is_given_up_on_while_signals_keep_coming(freezable, path):
    def keep_signalling():
        for count in range(3000):
            if given_up.wait(0.01):
                return count
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    given_up, usual = threading.Event(), signal.signal(signal.SIGUSR1, lambda *_: None)
    with path.connect(freezable.addresses, mode="read", timeout=2) as client, ThreadPoolExecutor(1) as pool:
        signalling = pool.submit(keep_signalling)
        with frozen(freezable.pids[1]), pytest.raises(pserver.ShardUnavailable, match=r"is it running\?$"):
            client.tables()
        given_up.set()
    signal.signal(signal.SIGUSR1, usual)
    assert signalling.result(), "the wait ended only once the signals had"


@pytest.mark.slow
def test_pings_find_a_frozen_shard_before_the_timeout_and_spare_a_quiet_one(freezable, path):
    with path.connect(freezable.addresses, timeout=200) as client, ThreadPoolExecutor(1) as pool:
        table = plain_table(client, f"{path.name} pinged")
        links = connection_of(client).transport._links
        before = [link._carrier for link in links]
        with frozen(freezable.pids[1]):
            pushing = pool.submit(table.push, [11], [[1]])
            wait_until(lambda: links[1]._carrier is not before[1])
            time.sleep(PING_SECONDS)
        pushing.result()
        assert table.pull([0, 11]).tolist() == [[0], [-1]] and links[0]._carrier is before[0]
        path.reach(client)


@pytest.mark.slow
def test_pings_find_a_frozen_client_which_goes_on_when_it_wakes(path):
    with WatchedShard() as shard:
        code = f"""
client = path.connect({shard.addresses})
print(flush=True)
input()
print(len(client.tables()))
path.reach(client)
"""
        with subprocess.Popen(program(code, path), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            assert trainer.stdout.readline()
            with frozen(trainer.pid):
                assert (shard.metric("streams"), shard.metric("sockets")) == (1, path != GRPC)
                wait_until(lambda: not (shard.metric("streams") or shard.metric("sockets")))
                wait_until(lambda: not mappings_of(shard.pids[0]))
            assert (trainer.communicate(b"\n")[0], trainer.returncode) == (b"0\n", 0)


def test_ctrl_c_in_a_wait_leaves_the_client_usable(shared_cluster, path):
    addresses = shared_cluster(2, *SERVE)
    code = f"""
import os, signal, threading, pserver
from tests.support import pb, plain_table, stub, wait_until
signal.signal(signal.SIGINT, signal.default_int_handler)
client = path.connect({addresses}, mode="sync", rank=0, world_size=2)
table = plain_table(client)
def interrupt():
    wait_until(lambda: stub({addresses[1]!r}).Call(pb.Request()).round.waiting_for)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    table.push([11], [[1]])
except KeyboardInterrupt:
    pserver.connect({addresses}, mode="sync", rank=1, world_size=2).close()
    table.push([11], [[2]])
    print(table.pull([11]).item())
    path.reach(client)
"""
    done = run(code, path)
    assert (done.stdout, done.returncode) == ("-3.0\n", 0), done.stderr


def test_interrupts_at_any_moment_neither_hang_nor_tear_a_push(shared_cluster, path):
    code = f"""
import random, signal, pserver
from tests.support import plain_table
signal.signal(signal.SIGALRM, signal.default_int_handler)
client, rng = path.connect({shared_cluster(2, *SERVE)}), random.Random(0)
table = plain_table(client)
for number in range(100):
    table.push([0, 11], [[1], [1]])
    if number % 2:  # The others may be interrupted while they dial.
        path.reach(client)
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.005))
        for _ in range(1000):
            table.pull([0, 11])
            table.push([0, 11], [[1], [1]])
    except KeyboardInterrupt:
        pass
table.push([0, 11], [[1], [1]])
print(*-table.pull([0, 11])[:, 0])
client.close()
"""
    done = run(code, path)
    assert done.returncode == 0, done.stderr
    one, other = map(float, done.stdout.split())
    assert one == other > 100


def test_the_inner_stream_is_used_and_the_public_one_can_stand_in(shared_cluster, monkeypatch, caplog):
    addresses = shared_cluster(2)
    for kind in (streams.InnerStream, streams.PublicStream):
        with pserver.connect(addresses, shared_memory=False) as client:
            table = plain_table(client, kind.__name__, height=4000, dim=500)
            table.push(range(4000), np.ones((4000, 500)))
            assert (table.pull(range(4000)) == -1).all()
            assert {type(link._carrier.stream) for link in connection_of(client).transport._links} == {kind}
            assert caplog.text.count("has changed its inner layer") == (kind is streams.PublicStream)
        with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(pserver.ShardUnavailable):
            pserver.connect(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.2)
        monkeypatch.setattr(streams, "InnerStream", None)


def test_closing_ends_an_operation_that_another_thread_is_waiting_in(shared_cluster, path):
    addresses = shared_cluster(2, *SERVE)
    with ThreadPoolExecutor(1) as pool:
        with (
            pytest.raises(RuntimeError),
            path.connect(addresses, mode="sync", rank=0, world_size=2) as client,
        ):
            pushing = pool.submit(plain_table(client).push, [0], [[1]])
            wait_until(lambda: stub(addresses[0]).Call(pb.Request()).round.waiting_for)
            assert path.is_used_by(client)
            raise RuntimeError
        with pytest.raises(pserver.PServerError, match="closed"):
            pushing.result(60)


def test_proxy_variables_are_ignored(shared_cluster, monkeypatch):
    addresses = shared_cluster(2)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pserver.connect(addresses, timeout=10) as client:
            plain_table(client).push([0], [[1]])
            assert column(client.table("t"))[0] == -1
        assert select.select([proxy], [], [], 0)[0] == []


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(shared_cluster, path):
    code = f"""
import os, pserver
from tests.support import plain_table
addresses = {shared_cluster(2, *SERVE)}
client = path.connect(addresses)
table = plain_table(client)
table.push([0], [[1]])
if not (pid := os.fork()):
    try:
        table.pull([0])
    except pserver.PServerError as error:
        print(error, flush=True)
    client.close()
    with path.connect(addresses, mode="read") as own:
        print(own.table("t").pull([0]).item(), flush=True)
    os._exit(0)
os.waitpid(pid, 0)
table.push([0], [[1]])
assert path.is_used_by(client), "the child has left its parent's path open"
print(table.pull([0]).item())
"""
    done = run(code, path)
    assert "forked from; connect again" in done.stdout and done.stdout.endswith("-1.0\n-2.0\n"), done.stderr


def test_shared_memory_is_used_is_private_and_goes_with_a_killed_client():
    with pserver.LocalCluster(1) as cluster:
        (pid,), shared = cluster.pids, set(os.listdir("/dev/shm"))
        with pserver.connect(cluster.addresses, shared_memory=False) as client:
            plain_table(client, height=10_000, dim=256)
            assert not mappings_of(pid)
        code = f"""
import pserver, psutil, sys
table = pserver.connect({cluster.addresses}).table("t")
table.push(range(10_000), table.pull(range(10_000)) + 1)
print(psutil.Process().memory_info().shared, flush=True)
sys.stdin.read()
"""
        with subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as trainer:
            assert trainer.stdout.readline()
            status = dict(
                line.split(":") for line in Path(f"/proc/{trainer.pid}/status").read_text().splitlines()
            )
            assert int(status["RssShmem"].split()[0]) >= 20_000, (
                "both the pull and the push went through shared memory"
            )
            files = [path for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd:" in os.readlink(path)]
            assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
            trainer.kill()
        wait_until(lambda: not mappings_of(pid))
        assert not {name for name in set(os.listdir("/dev/shm")) - shared if "pserver" in name}


def test_shared_memory_that_cannot_be_found_falls_back_to_tcp(shared_cluster, monkeypatch):
    offers = []

    def elsewhere(offer):
        offers.append(offer)
        return find_shared_memory(pb.Lane(pid=os.getpid(), descriptor=1, name=offer.name))

    monkeypatch.setattr("pserver_trainer.transport.link.find_shared_memory", elsewhere)
    with pserver.connect(shared_cluster(2)) as client:
        plain_table(client).push([0, 11], [[1], [2]])
        assert client.table("t").pull([0, 11])[:, 0].tolist() == [-1, -2]
        assert offers and not any(link._shared for link in connection_of(client).transport._links)


def test_what_a_shard_has_checked_cannot_be_changed_or_shrunk_under_it(shared_cluster):
    (address,), ready = shared_cluster(1), threading.Semaphore(0)
    with pserver.connect(address, mode="sync", rank=0, world_size=1) as client:
        table, member = plain_table(client), connection_of(client).session.member
        rows, payload = raw_rows([3], [[1.0]])
        identity = {
            "run": member.job.run,
            "round": member.round,
            "client": member._client,
            "attempt": member._attempt,
        }

        def requests():
            yield pb.Request(want_lane=True)
            for size in (len(payload), HALF_BYTES + 1):
                ready.acquire()
                yield pb.Request(in_lane=True, payload_size=size, part=pb.Part(rows=[rows], **identity))

        replies = stub(address).Exchange(requests())
        offer = next(replies).lane
        shared = find_shared_memory(offer)
        shared.requests[: len(payload)] = np.frombuffer(payload, np.uint8)
        ready.release()
        assert next(replies).round.HasField("ready")
        shared.requests[: len(payload)] = 0xFF
        with pytest.raises(PermissionError):
            os.truncate(f"/proc/{offer.pid}/fd/{offer.descriptor}", 0)
        ready.release()
        assert "none so large" in next(replies).failure.message
        assert column(table) == [0, 0, 0, -1] + [0] * 8


def test_threads_give_the_same_bits():
    found, rng = [], np.random.default_rng(0)
    ids, values = rng.integers(40_000, size=60_000), rng.standard_normal((60_000, 100), "f4")
    for threads in (1, 3):
        with (
            pserver.LocalCluster(1, serve_args=[f"--threads={threads}"]) as cluster,
            pserver.connect(cluster.addresses) as client,
        ):
            table = plain_table(
                client, height=40_000, dim=100, optimizer=pserver.Adam(), init=pserver.Normal(1, 1)
            )
            table.push(ids, values)
            found.append(table.to_dense())
    assert same_bits(*found)


@pytest.mark.parametrize(
    ("steps", "reconnects"),
    [pytest.param(1500, 30, marks=pytest.mark.slow), pytest.param(50_000, 200, marks=pytest.mark.soak)],
)
def test_memory_threads_and_descriptors_stay_flat(path, steps, reconnects):
    ids, values = np.arange(64), np.ones((64, 16), "f4")
    with pserver.LocalCluster(1, serve_args=SERVE) as cluster:
        processes = [psutil.Process(), psutil.Process(cluster.pids[0])]

        def run(count):
            for _ in range(count):
                with path.connect(cluster.addresses) as client:
                    table = plain_table(client, height=None, dim=16)
                    for _ in range(steps // reconnects):
                        table.push(ids, table.pull(ids) * 0 + values)

        def usage():
            return np.array([(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in processes])

        run(reconnects // 5)
        warm = usage()
        run(reconnects)
        wait_until(lambda: (usage() - warm <= [8, 4, 4]).all(), 10)


def test_clients_that_close_at_any_stage_of_dialling_leave_no_descriptor(freezable, path):
    def descriptors():
        return np.array([psutil.Process(pid).num_fds() for pid in (os.getpid(), *freezable.pids)])

    path.connect(freezable.addresses).close()
    before = descriptors()
    for _ in range(10):
        path.connect(freezable.addresses).close()
        pserver.connect(freezable.addresses, **path.options).close()
    wait_until(lambda: (descriptors() - before < 5).all(), 10)


def test_importing_pserver_loads_nothing_heavy():
    code = "import sys, pserver; print(*sys.modules)"
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert "pserver" in loaded
    assert not loaded & {"pserver.shard", "numba", "grpc", "torch", "cupy", "ray", "pyarrow"}


def test_a_call_that_fails_before_it_sends_anything_keeps_no_link(client):
    for call in (client.save, client.load, lambda path: client.export("t", path)):
        with pytest.raises(TypeError):
            call(None)
    assert len(connection_of(client).transport._links) == 2, "one for each shard"
