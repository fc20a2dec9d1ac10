"""`pserver move` on real processes, while a job trains and while they are killed."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import pserver
from pserver_trainer.move.progress import Progress
from pserver_trainer.move.running import move
from pserver_trainer.survey import reports
from pserver_trainer.transport.credentials import Credentials
from tests import direct
from tests.support import column, command, plain_table, wait_until

from . import faulty_mover

pytestmark = pytest.mark.slow
IDS = np.arange(40)


def make_tables(client):
    rows = {"height": None, "dim": 2, "init": pserver.Normal(std=1, seed=1), "storage_dtype": "bfloat16"}
    on_disk = client.table("disk", optimizer=pserver.RowwiseAdam(), tier="disk", admit_after=3, **rows)
    return [*direct.make_tables(client, height=40), on_disk]


def bits_of(client, tables, steps):
    """Further steps show the ages and the waiting counts, which no read does."""
    direct.train(client, tables, range(steps, steps + 3), count=12)
    arrays = [[table.pull(IDS), table.contains(IDS), *table.state(IDS).values()] for table in tables]
    return [[array.tobytes() for array in listed] for listed in arrays], [table.steps() for table in tables]


class Job:
    """A synchronous trainer in a thread, which goes on until it is told to stop."""

    def __init__(self, addresses, pool):
        self.client = pserver.connect(addresses, mode="sync", job="moving")
        self.tables, self.stopping = make_tables(self.client), threading.Event()
        self.running = pool.submit(self._train)

    def _train(self):
        while not self.stopping.wait(0.01):
            self.tables[0].pull(IDS)
            direct.train(self.client, self.tables, [self.client.step], count=12)

    def wait_for_steps(self):
        step = self.client.step
        wait_until(lambda: self.client.step > step + 1 or self.running.done())
        assert not self.running.done(), self.running.exception()

    def check_bits(self, folder):
        self.stopping.set()
        self.running.result()
        steps = self.client.step
        with direct.connect(direct.new_cores(1, folder), "calm") as calm:
            tables = make_tables(calm)
            direct.train(calm, tables, range(steps), count=12)
            assert bits_of(self.client, self.tables, steps) == bits_of(calm, tables, steps)


@contextlib.contextmanager
def training(folder, old_shards, new_shards, **options):
    def cluster(name, shards):
        flags = [f"--disk-dir={folder / name / 'rows'}", "--cache-memory=512"]
        return pserver.LocalCluster(shards, data_dir=folder / name / "data", serve_args=flags, **options)

    with cluster("old", old_shards) as old, cluster("new", new_shards) as new, ThreadPoolExecutor(1) as pool:
        job = Job(old.addresses, pool)
        try:
            job.wait_for_steps()
            yield old, new, job
            job.wait_for_steps()
            old.close()
            job.check_bits(folder / "calm")
        finally:
            job.stopping.set()
            job.client.__exit__(None, InterruptedError(), None)


def move_command(old, new, **options):
    return command("move", "--from", ",".join(old.addresses), "--to", ",".join(new.addresses), **options)


def test_a_mover_that_is_killed_at_each_phase_is_finished_by_the_same_command(tmp_path):
    with training(tmp_path, 2, 3) as (old, new, job):
        for phase in faulty_mover.PHASES:
            lists = [",".join(cluster.addresses) for cluster in (old, new)]
            ended = subprocess.run([sys.executable, faulty_mover.__file__, phase, *lists], timeout=100)
            assert ended.returncode == -signal.SIGKILL
            job.wait_for_steps()
            assert len(job.client.stats()["transports"]) == (3 if phase in ("left", "arrived") else 2)
        ended = move_command(old, new)
        assert (ended.returncode, ended.stderr) == (0, "") and "decided earlier" in ended.stdout
        assert "has moved to" in command("status", "--addresses", ",".join(old.addresses)).stdout
        with pserver.connect(new.addresses, mode="read") as reader:
            assert reader.tables() == ["dense", "disk", "sparse"]


@pytest.mark.parametrize("side", ["old", "new"])
def test_a_shard_that_is_killed_at_each_phase_comes_back_and_the_same_command_finishes(tmp_path, side):
    with training(tmp_path, 2, 1) as (old, new, job):
        cluster, failures = old if side == "old" else new, 0
        # An old shard 1 that is missing after `state` does not stop the decision, and shard 0 does.
        shards = [1, 0, 1, 0, 0, 1] if side == "old" else [0] * 6
        for phase, shard in zip(faulty_mover.PHASES, shards, strict=True):
            if (side, phase) == ("new", "left"):
                continue  # A new shard that dies after `state` is dead at that phase too.
            pid = cluster.pids[shard]
            with faulty_mover.killing(pid, phase) as killed:
                # On a busy machine, a live shard may miss the short timeout before the phase has come.
                for _ in range(3):
                    try:
                        move(old.addresses, new.addresses, Credentials.resolve(), 1.0, Progress())
                    except pserver.ShardUnavailable:
                        failures += bool(killed)
                    if killed:
                        break
            assert killed
            cluster.restart(shard)
            job.wait_for_steps()
        assert failures >= 4
        assert move_command(old, new).returncode == 0


def test_a_move_between_shards_with_standbys_outlasts_a_failover_on_each_side(tmp_path):
    """Each failover has a new standby join. So the last two hand over to copies that joined during the move."""
    with training(tmp_path, 1, 1, standbys=True) as (old, new, job):
        with (
            faulty_mover.doing(lambda: new.promote(0), "rows"),
            faulty_mover.doing(lambda: old.promote(0), "paused"),
        ):
            move(old.addresses, new.addresses, Credentials.resolve(), 60.0, Progress())
        job.wait_for_steps()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda cluster: cluster.promote(0), (old, new)))
        (left,) = next(reports(old.addresses, 30.0))["shards"]
        assert left["problem"] == f"its cluster has moved to {new.addresses[0]}"
        assert [copy["in_step"] for copy in left["copies"]] == [True, True]
        with pserver.connect(old.addresses, mode="read") as late:
            assert late.tables() == ["dense", "disk", "sparse"]


def test_clients_follow_with_their_tokens_and_tls_even_if_an_old_shard_has_gone(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    (tmp_path / "token").write_text("write-secret")
    (tmp_path / "read-token").write_text("read-secret")
    flags = [f"--{name}-file={tmp_path / name}" for name in ("token", "read-token")]
    flags += [f"--tls-{name}={tmp_path / name}" for name in ("cert", "key")]
    tls, environment = pserver.TLS(tmp_path / "ca"), os.environ | {"PSERVER_TLS_CA": str(tmp_path / "ca")}
    with (
        pserver.LocalCluster(2, serve_args=flags) as old,
        pserver.LocalCluster(1, serve_args=flags) as new,
        pserver.connect(old.addresses, token="write-secret", tls=tls) as writer,
        pserver.connect(old.addresses, token="read-secret", tls=tls, mode="read") as reader,
    ):
        table = plain_table(writer)
        table.push([0, 11], [[-1], [-1]])
        refused = move_command(old, new, env=environment | {"PSERVER_TOKEN": "read-secret"})
        assert refused.returncode == 1 and "read-only" in refused.stderr
        moved = move_command(old, new, env=environment | {"PSERVER_TOKEN": "write-secret"})
        assert moved.returncode == 0 and "pass 1: copied 12 rows" in moved.stdout
        os.kill(old.pids[1], signal.SIGKILL)
        table.push([0, 11], [[-1], [-1]])
        assert column(reader.table("t")) == [2, *[0] * 10, 2]
        with pserver.connect(old.addresses, token="read-secret", tls=tls, mode="read") as late:
            assert column(late.table("t")) == column(table)
