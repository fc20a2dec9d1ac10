"""Standbys of real shards, with an operator in place of an arbiter. `tests/arbiters` has those with one."""

import json
import os
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import pserver
from pserver.cli import main
from pserver.launch.shard_process import ShardOptions, ShardProcess, stop_shards
from pserver_proto import shard_pb2 as pb
from pserver_trainer.standings import call_method, standing_of
from pserver_trainer.transport.credentials import Credentials
from tests.direct import make_tables, train
from tests.paths import SERVE
from tests.support import column, free_address, plain_table, wait_until

pytestmark = pytest.mark.slow


class Copies:
    """Starts processes of one shard at the addresses `a` and `b`."""

    def __init__(self):
        self.a, self.b, self.running = free_address(), free_address(), {}
        self.both = [f"{self.a}|{self.b}"]

    def start(self, address, *flags):
        self.running[address] = ShardProcess(ShardOptions(0, ["--failover-after=2", *flags], None), address)
        self.running[address].wait_until_serving()

    def signal(self, address, number):
        self.running[address].process.send_signal(number)

    def kill(self, address):
        self.running.pop(address).reap()

    def standing(self, address):
        return standing_of(address, Credentials.resolve(), 30)

    def wait_until_in_step(self):
        wait_until(lambda: self.standing(self.a).in_step and self.standing(self.b).in_step)


@pytest.fixture
def copies():
    yield (started := Copies())
    stop_shards(list(started.running.values()))


@pytest.fixture
def run(capsys):
    """Gives a command's exit status, and its output or else its error."""

    def run_command(*arguments):
        capsys.readouterr()
        status, (output, errors) = main(arguments), capsys.readouterr()
        return status, output or errors

    return run_command


def everything(client):
    found = {}
    for name in client.tables():
        table = client.table(name)
        ids = np.arange(table.height or 18)
        found[name] = (
            table.pull(ids).tobytes(),
            {key: each.tobytes() for key, each in table.state(ids).items()},
        )
    return found


def test_a_copy_joins_a_busy_shard_and_takes_over_with_its_optimizer_state_and_waiting_counts(
    copies, run, tmp_path, shared_cluster
):
    """Each step logs 4 MB, so records pile up behind the copy's first pass."""
    copies.start(copies.a)
    ids, stop = np.arange(0, 200_000, 25), threading.Event()

    def work(client, is_done):
        tables = make_tables(client)
        large = plain_table(client, "large", height=200_000, dim=128)
        while not is_done():
            train(client, tables, [client.step])
            client.push({large: (ids, np.ones((len(ids), 128), np.float32))})
        return tables

    with pserver.connect(copies.both, mode="sync") as client, ThreadPoolExecutor(1) as pool:
        working = pool.submit(work, client, stop.is_set)
        try:
            copies.start(copies.b, f"--standby-of={copies.a}", f"--data-dir={tmp_path}")
            copies.wait_until_in_step()
        finally:
            stop.set()
        tables, steps = working.result(), client.step
        copies.kill(copies.a)
        assert run("promote", copies.b) == (
            0,
            f"{copies.b} is the primary of shard 0 in epoch 1; it has no standby\n",
        )
        copies.kill(copies.b)
        copies.start(copies.b, f"--standby-of={copies.a}", f"--data-dir={tmp_path}")
        train(client, tables, range(5))
        with pserver.connect(shared_cluster(2), mode="sync") as calm:
            train(calm, work(calm, lambda: calm.step >= steps), range(5))
            assert steps > 4 and everything(client) == everything(calm)


def test_without_an_arbiter_errors_name_the_command_and_a_push_in_doubt_counts_once(copies, run):
    metrics = free_address()
    copies.start(copies.a, f"--metrics={metrics}")
    copies.start(copies.b, f"--standby-of={copies.a}")
    copies.wait_until_in_step()
    assert run("health", copies.b)[0] == 0
    # A standby learns its lag from the primary's next greeting.
    wait_until(lambda: run("health", copies.b) == (0, "serving: standby, epoch 0, lag 0\n"))
    assert run("promote", copies.a)[1].endswith(f"in epoch 0; its standby is {copies.b}\n")
    with pserver.connect(copies.both, timeout=5) as client:
        table = plain_table(client)
        table.push([1], [[1]])
        copies.signal(copies.b, signal.SIGSTOP)
        with pytest.raises(pserver.OutcomeUnknown, match=f"does not answer.*`pserver promote {copies.a}`"):
            table.push([0], [[1]])
        with pytest.raises(pserver.ShardUnavailable, match="pserver promote"):
            table.pull([0])
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}") as page:
            lines = page.read().decode().splitlines()
        shown = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        names = ['role{role="primary"}', "epoch", "in_step", "lag_records"]
        assert [float(shown[f"pserver_{name}"]) for name in names] == [1, 0, 0, 1]
        assert float(shown["pserver_lag_seconds"]) > 2
        assert run("health", copies.a)[0] == 1
        assert run("promote", copies.a)[0] == 0
        table.push([0], [[1]])
        status, text = run("status", "--json", "--timeout=3", "--addresses", *copies.both)
        roles = [(each["role"], each["epoch"]) for each in json.loads(text)["shards"][0]["copies"]]
        assert (status, roles) == (1, [("primary", 1), (None, None)])

        copies.signal(copies.b, signal.SIGCONT)
        copies.wait_until_in_step()
        assert run("status", "--addresses", *copies.both)[0] == 0
        copies.kill(copies.a)
        with pytest.raises(pserver.ShardUnavailable, match=f"`pserver promote {copies.b}`"):
            table.pull([0])
        # The empty process has no flag that names the other copy, and still does not pass for a new shard.
        copies.start(copies.a)
        wait_until(lambda: copies.standing(copies.a).role == pb.Standing.JOINING)
        wait_until(lambda: "has come back without its data" in copies.standing(copies.b).problem)
        assert "would lose steps" in run("promote", copies.a)[1]
        assert "still has the shard's data" in run("promote", "--empty", copies.a)[1]
        assert run("promote", copies.b)[0] == 0
        copies.wait_until_in_step()
        assert run("promote", copies.a)[0] == 0
        assert column(table)[0] == -2
        copies.wait_until_in_step()


def test_copies_that_name_each_other_never_pass_for_a_new_shard(copies, run):
    copies.start(copies.a, f"--standby-of={copies.b}")
    copies.start(copies.b, f"--standby-of={copies.a}")
    wait_until(lambda: f"`pserver promote --empty {copies.a}`" in copies.standing(copies.b).problem)
    assert run("promote", "--empty", copies.a)[0] == 0
    copies.wait_until_in_step()
    with pserver.connect(copies.both) as client:
        table = plain_table(client)
        table.push([0], [[1]])
        copies.signal(copies.b, signal.SIGSTOP)  # So it cannot greet the copy that comes back empty.
        copies.kill(copies.a)
        copies.start(copies.a, f"--standby-of={copies.b}")
        assert copies.standing(copies.a).role == pb.Standing.JOINING
        copies.signal(copies.b, signal.SIGCONT)
        assert run("promote", copies.b)[0] == 0
        copies.wait_until_in_step()
        assert column(table)[0] == -1


def test_a_copy_that_has_the_only_data_and_standby_of_says_how_to_serve_it(copies, run, tmp_path):
    copies.start(copies.a, data := f"--data-dir={tmp_path}")
    with pserver.connect(copies.a) as client:
        plain_table(client).push([0], [[1]])
    copies.kill(copies.a)
    copies.start(copies.a, data, f"--standby-of={copies.b}")
    copies.start(copies.b, f"--standby-of={copies.a}")
    for said in (copies.standing(copies.a).problem, run("promote", copies.a)[1]):
        assert "start it without the flag until the other copy has joined" in said
    for flags in ([], [f"--standby-of={copies.b}"]):
        copies.kill(copies.a)
        copies.start(copies.a, data, *flags)
        copies.wait_until_in_step()
    with pserver.connect(copies.both) as client:
        assert column(client.table("t"))[0] == -1


def test_copies_that_have_both_been_promoted_stop_serving_when_they_meet(copies, run, tmp_path):
    flags = {
        copies.a: [f"--data-dir={tmp_path}/a"],
        copies.b: [f"--data-dir={tmp_path}/b", f"--standby-of={copies.a}"],
    }
    for address, each in flags.items():
        copies.start(address, *each)
    copies.wait_until_in_step()
    copies.kill(copies.b)
    assert run("promote", copies.a)[0] == 0
    copies.kill(copies.a)
    copies.start(copies.b, *flags[copies.b])
    assert run("promote", copies.b)[0] == 0
    copies.start(copies.a, *flags[copies.a])
    wait_until(lambda: not any(copies.standing(address).serves for address in flags))
    with pytest.raises(pserver.ShardUnavailable, match="has been promoted too"):
        pserver.connect(copies.both, timeout=3)
    assert "has been promoted too" in run("promote", copies.a)[1]
    copies.kill(copies.b)
    wait_until(lambda: copies.standing(copies.a).serves)


def test_the_order_of_two_addresses_never_chooses_between_separate_shards(copies, run, monkeypatch):
    monkeypatch.setattr("pserver_trainer.standings._LOOK_SECONDS", 30)
    copies.start(copies.a)
    copies.start(copies.b)
    with pytest.raises(pserver.ClusterMismatch, match=r"both its copies are primaries.*--standby-of"):
        pserver.connect(copies.both)
    with pserver.connect(copies.b) as client:
        plain_table(client).push([0], [[1]])
    with pserver.connect([f"{copies.b}|{copies.b.replace('127.0.0.1', 'localhost')}"]) as client:
        assert column(client.table("t"))[0] == -1
    with pytest.raises(pserver.ClusterMismatch, match=f"are primaries; start {copies.a} with --standby-of"):
        pserver.connect(copies.both)
    status, text = run("status", "--addresses", *copies.both)
    assert status == 1 and "both its copies are primaries" in text
    with pserver.connect(copies.a) as client:
        plain_table(client)
    with pytest.raises(pserver.ClusterMismatch, match="its copies hold different data"):
        pserver.connect(copies.both)
    assert "its copies hold different data" in run("status", "--addresses", *copies.both)[1]


def test_mistakes_in_addresses_are_named(copies, run, monkeypatch, caplog):
    monkeypatch.setattr("pserver_trainer.standings._LOOK_SECONDS", 30)
    copies.start(copies.a)
    copies.start(copies.b, f"--standby-of={copies.a}", f"--advertise={(nowhere := free_address())}")
    copies.wait_until_in_step()
    with pytest.raises(pserver.ShardUnavailable, match=r"listed with its primary as A\|B"):
        pserver.connect(copies.b, timeout=3)
    assert "is not listed" in run("status", "--addresses", f"{copies.a}|{free_address()}")[1]
    assert "list both" in run("move", "--from", free_address(), "--to", copies.a)[1]
    assert run("move", "--timeout=1", "--from", free_address(), "--to", f"{copies.a}|{nowhere}")[0] == 1
    assert f"--to: {nowhere} does not answer" in caplog.text
    wait_until(lambda: f"--advertise, {nowhere}: connection refused" in copies.standing(copies.a).problem)
    assert run("status", "--addresses", *copies.both)[0] == 1


def test_restarts_of_either_copy_or_both_need_neither_an_operator_nor_a_new_copy(tmp_path):
    options = {"data_dir": tmp_path, "standbys": True, "serve_args": ["--fsync", *SERVE]}
    with pserver.LocalCluster(1, **options) as cluster, pserver.connect(cluster.addresses) as client:
        table, pushes, stop = plain_table(client), [], threading.Event()

        def push():
            while not stop.is_set():
                pushes.append(table.push([0], [[-1]]))

        with ThreadPoolExecutor(1) as pool:
            pushing = pool.submit(push)
            for pids in ("pids", "standby_pids"):
                os.kill(pid := getattr(cluster, pids)[0], signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
                cluster.restart(0)
                goal = len(pushes) + 20
                wait_until(lambda goal=goal: len(pushes) > goal or pushing.done())
            stop.set()
            pushing.result()
        assert standing_of(cluster.addresses[0].split("|")[0], Credentials(), 30).pairing.epoch == 0
        cluster.promote(0)
    with pserver.LocalCluster(1, **options) as cluster, pserver.connect(cluster.addresses) as client:
        assert column(client.table("t"))[0] == len(pushes)


def test_copies_use_tokens_and_mutual_tls_and_a_reader_cannot_change_a_role(tmp_path, monkeypatch, run):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key := tmp_path / "key")
    (tmp_path / "token").write_text("a-token-for-writing")
    for name, value in {"TLS_CA": tmp_path / "ca", "TLS_CLIENT_CERT": key, "TLS_CLIENT_KEY": key}.items():
        monkeypatch.setenv(f"PSERVER_{name}", str(value))
    monkeypatch.setenv("PSERVER_READ_TOKEN", "a-token-for-reading")
    files = {
        "tls-cert": key,
        "tls-key": key,
        "tls-client-ca": tmp_path / "ca",
        "token-file": tmp_path / "token",
    }
    with (
        pserver.LocalCluster(
            1, standbys=True, serve_args=[f"--{k}={v}" for k, v in files.items()]
        ) as cluster,
        pserver.connect(cluster.addresses, token="a-token-for-writing") as client,
    ):
        plain_table(client).push([0], [[1]])
        standby = cluster.addresses[0].split("|")[1]
        monkeypatch.setenv("PSERVER_TOKEN", "a-token-for-reading")
        assert "read-only" in run("promote", standby)[1]
        credentials = Credentials.resolve()
        claim = standing_of(standby, credentials, 30)
        claim.pairing.epoch += 1
        with credentials.channel(standby) as channel:
            reply = call_method(channel)(
                pb.Request(greet=pb.Greet(standing=claim)), metadata=credentials.metadata
            )
        assert reply.standing.role == pb.Standing.STANDBY
        monkeypatch.delenv("PSERVER_TOKEN")
        cluster.promote(0)
        assert column(client.table("t"))[0] == -1


def test_a_copy_that_cannot_join_says_why_and_keeps_its_own_data(copies, tmp_path):
    with pserver.LocalCluster(1, data_dir=tmp_path) as other, pserver.connect(other.addresses) as client:
        plain_table(client).push([0], [[5]])
    own_data = f"--data-dir={tmp_path / 'shard-0'}"
    copies.start(copies.a)
    with pserver.connect([copies.a]) as client:
        table = plain_table(client, height=1_000_000, dim=8)
        for flag, cause in {
            own_data: "holds the data of another shard",
            "--shards=2": "give both copies the same --shard and --shards",
            "--max-memory=8M": "of memory on this shard",
        }.items():
            copies.start(copies.b, f"--standby-of={copies.a}", flag)
            wait_until(lambda cause=cause: cause in copies.standing(copies.b).problem)
            table.push([0], np.ones((1, 8)))
            copies.kill(copies.b)
    copies.start(copies.b, own_data)
    with pserver.connect([copies.b]) as client:
        assert column(client.table("t"))[0] == -5


def test_a_scan_that_meets_a_failover_fails_rather_than_leave_out_rows(copies, run):
    """The standby has no gap where the primary has deleted rows, so the primary's cursor would skip as many."""
    copies.start(copies.a)
    with pserver.connect(copies.both) as client:
        table = plain_table(client, height=None, dim=1024)
        table.assign(np.arange(10_000), np.ones((10_000, 1024), np.float32))
        table.delete(np.arange(100))
        copies.start(copies.b, f"--standby-of={copies.a}")
        copies.wait_until_in_step()
        next(chunks := table.scan())
        copies.kill(copies.a)
        assert run("promote", copies.b)[0] == 0
        with pytest.raises(pserver.PServerError, match="reordered the rows during the scan"):
            next(chunks)
        sizes = [len(ids) for ids, _ in table.scan()]
        assert len(sizes) > 1 and sum(sizes) == 9900


def test_a_push_that_takes_most_of_max_pending_does_not_keep_its_own_record_from_the_standby(copies):
    copies.start(copies.a, "--max-pending=8M", "--failover-after=60")
    copies.start(copies.b, f"--standby-of={copies.a}")
    copies.wait_until_in_step()
    with pserver.connect(copies.both, timeout=20) as client:
        table = plain_table(client, height=10_000, dim=1024)
        table.push(np.arange(1500), np.ones((1500, 1024), np.float32))
        assert table.pull([0])[0, 0] == -1


def test_a_primary_goes_on_while_it_cannot_read_its_token_file_again(copies, tmp_path, monkeypatch):
    monkeypatch.setenv("PSERVER_TOKEN", "a-token")
    (file := tmp_path / "token").write_text("a-token")
    copies.start(copies.a, f"--token-file={file}")
    file.unlink()
    copies.start(copies.b, f"--standby-of={copies.a}")
    copies.wait_until_in_step()
    with pserver.connect(copies.both) as client:
        plain_table(client).push([0], [[1]])
