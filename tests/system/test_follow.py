"""`pserver follow` as a process between real clusters, with a trainer and a reader that go on throughout."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver.cli.follow import _source_credentials
from pserver.launch.processes import PSERVER, pserver_environment
from pserver_trainer.connection import connection_of
from pserver_trainer.transport.credentials import Credentials
from tests.support import free_address, plain_table, wait_until

IDS = np.arange(12)


class FollowerProcess:
    def __init__(self, folder, source, target, *flags, **variables):
        self.metrics = free_address()
        self._log = folder / f"follower-{os.urandom(4).hex()}.log"
        lists = [f"--from={','.join(source)}", f"--addresses={','.join(target)}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*PSERVER, "follow", *lists, f"--metrics={self.metrics}", "--interval=0.02", *flags],
                env=pserver_environment() | {"TMPDIR": str(folder)} | variables,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_following(self):
        wait_until(lambda: "following, at step" in self.log or self.process.poll() is not None, 200)
        assert self.process.poll() is None, self.log
        return self

    def metric(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics") as page:
            return float(re.search(rf"^pserver_follow_{name} (\S+)", page.read().decode(), re.MULTILINE)[1])

    def kill(self):
        self.process.kill()
        return self.process.wait()


@pytest.fixture
def start_follower(tmp_path):
    started = []

    def start(*arguments, **variables):
        started.append(FollowerProcess(tmp_path, *arguments, **variables))
        return started[-1]

    yield start
    for follower in started:
        follower.kill()
        print(follower.log)


@contextlib.contextmanager
def repeating(work):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.005):
            work()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            done.result()


class Counting:
    """Each step adds 1 to every row of two tables, so a pull that mixes steps shows two numbers."""

    def __init__(self, client):
        self.client = client
        self.tables = [plain_table(client, "dense"), plain_table(client, "sparse", height=None)]
        self.step()

    def step(self):
        self.client.push({table: (IDS, -np.ones((12, 1))) for table in self.tables})


def served_step(reader):
    rows = reader.pull({reader.table(name): IDS for name in ("dense", "sparse")})
    (step,) = np.unique(np.concatenate(list(rows.values())))
    return int(step)


def wait_for_more(counting, reader):
    wanted = counting.client.step + 3
    wait_until(lambda: served_step(reader) >= wanted)


@pytest.mark.slow
def test_readers_see_whole_steps_while_followers_are_killed_replaced_and_stopped(tmp_path, start_follower):
    for name in ("write", "read", "serving"):
        (tmp_path / name).write_text(f"the-{name}-token")
    flags = [f"--token-file={tmp_path / 'write'}", f"--read-token-file={tmp_path / 'read'}"]
    with (
        pserver.LocalCluster(1, serve_args=flags) as source,
        pserver.LocalCluster(2, serve_args=[f"--token-file={tmp_path / 'serving'}"]) as target,
        pserver.connect(source.addresses, mode="sync", token="the-write-token") as client,
        pserver.connect(target.addresses, mode="read", token="the-serving-token") as reader,
    ):

        def start(*flags, token="the-read-token"):
            tokens = {"PSERVER_FROM_TOKEN": token, "PSERVER_TOKEN": "the-serving-token"}
            return start_follower(source.addresses, target.addresses, *flags, **tokens)

        counting, seen = Counting(client), []
        first, refused = start(), start(token="wrong")
        first.wait_until_following()
        assert refused.process.wait(200) == 1
        assert re.fullmatch(r"pserver: --from: .*PSERVER_FROM_TOKEN\)\n", refused.log)
        with repeating(counting.step), repeating(lambda: seen.append(served_step(reader))):
            wait_for_more(counting, reader)
            assert first.kill() == -signal.SIGKILL
            second = start(f"--from-token-file={tmp_path / 'read'}", token="").wait_until_following()
            wait_for_more(counting, reader)
            assert (second.metric("comparisons_total"), second.metric("loads_total")) == (2, 0)
            third = start().wait_until_following()
            assert second.process.wait(60) == 1
            assert "another follower has taken over" in second.log.splitlines()[-1]
            wait_for_more(counting, reader)
        wait_until(lambda: third.metric("step") == client.step == served_step(reader))
        assert seen == sorted(seen)
        third.process.terminate()
        assert third.process.wait(20) == 0
        assert "Traceback" not in third.log
        assert not list(tmp_path.glob("pserver-follow-*"))


@pytest.mark.slow
@pytest.mark.parametrize("is_durable", [True, False])
def test_either_cluster_may_be_killed(tmp_path, start_follower, is_durable):
    def cluster(shards, name):
        return pserver.LocalCluster(shards, data_dir=tmp_path / name if is_durable else None)

    def served():
        with (
            contextlib.suppress(pserver.PServerError),
            pserver.connect(target.addresses, mode="read") as reader,
        ):
            return served_step(reader)

    def step_and_see_it():
        counting.step()
        wait_until(lambda: served() == client.step == follower.metric("step"))

    with (
        cluster(1, "source") as source,
        cluster(2, "target") as target,
        pserver.connect(source.addresses, mode="sync", job="job") as client,
    ):
        counting = Counting(client)
        follower = start_follower(source.addresses, target.addresses, "--timeout=1").wait_until_following()
        step_and_see_it()
        client.save(tmp_path / "saved")
        for cluster_hit in (target, source):
            before, failures = served(), follower.metric("failures_total")
            os.kill(cluster_hit.pids[-1], signal.SIGKILL)
            wait_until(lambda failures=failures: follower.metric("failures_total") >= failures + 2)
            assert follower.metric("lag_seconds") > 1
            cluster_hit.restart(len(cluster_hit.pids) - 1)
            if cluster_hit is source and not is_durable:
                wait_until(lambda: follower.metric("kept_tables") == 2)
                assert served() == before
                client.load(tmp_path / "saved")
                counting.step()
            step_and_see_it()
        assert follower.metric("loads_total") == (2 if is_durable else 4)
        assert follower.metric("comparisons_total") == 2
        assert follower.log.count("has not answered") <= 3


@pytest.mark.slow
def test_a_round_over_the_payload_limit_is_loaded_whatever_signal_comes(tmp_path, start_follower):
    height = 400_000

    def is_loading():
        return bool(connection_of(reader).describe()[0].tables[0].load)

    def change_and_wait_for_the_load(value):
        table.assign(np.arange(height), np.full((height, 64), value, np.float32))
        while not is_loading():
            time.sleep(0.001)

    def served():
        return {float(value) for _, values in reader.table("t").scan() for value in np.unique(values)}

    with (
        pserver.LocalCluster(1) as source,
        pserver.LocalCluster(1, serve_args=["--max-pending=20M"]) as target,
        pserver.connect(source.addresses) as client,
        pserver.connect(target.addresses, mode="read") as reader,
    ):
        table = plain_table(client, height=height, dim=64)
        first = start_follower(source.addresses, target.addresses).wait_until_following()
        change_and_wait_for_the_load(1)
        first.kill()
        assert is_loading()
        assert list(tmp_path.glob("pserver-follow-*"))
        second = start_follower(source.addresses, target.addresses).wait_until_following()
        assert served() == {1}
        change_and_wait_for_the_load(2)
        second.process.terminate()
        assert second.process.wait(60) == 0
        assert "over its limit" in second.log
        assert served() == {2}
        assert not list(tmp_path.glob("pserver-follow-*"))


def test_the_source_never_gets_the_serving_clusters_settings(monkeypatch):
    monkeypatch.setenv("PSERVER_TOKEN", "serving")
    monkeypatch.setenv("PSERVER_TLS_CA", "serving.pem")
    assert _source_credentials(None) == Credentials()
    monkeypatch.setenv("PSERVER_FROM_TOKEN", "training")
    monkeypatch.setenv("PSERVER_FROM_TLS_CA", "training.pem")
    assert _source_credentials(None) == Credentials.resolve("training", pserver.TLS(ca="training.pem"))
