"""Kills the copies of real shards and deletes their data, at random moments. `make chaos` is the long run."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_trainer.background import in_background
from pserver_trainer.standings import standing_of
from pserver_trainer.transport.credentials import Credentials
from tests.paths import PATHS
from tests.support import plain_table, wait_until
from tests.system import chaos_processes
from tests.system.chaos_processes import RANKS, run_shard, train
from tests.system.test_chaos import KILLS, SEED, SHARDS, free_address, result


class Pairs:
    """Two shards of two copies each, forked from a process that has done the imports."""

    def __init__(self, folder, arbiter):
        self._folder, self._arbiter = folder, arbiter
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", chaos_processes.__name__])
        self._copies = [[free_address(), free_address()] for _ in range(SHARDS)]
        self.addresses = ["|".join(copies) for copies in self._copies]
        self.processes, self.victims = {}, Counter()
        for name in np.ndindex(SHARDS, 2):
            self._start(*name)

    def _start(self, shard, copy):
        flags = {"listen": self._copies[shard][copy], "data-dir": self._folder / f"{shard}-{copy}"}
        flags |= {"arbiter": self._arbiter} | ({"standby-of": self._copies[shard][0]} if copy else {})
        arguments = self.addresses, shard, self._folder
        self.processes[shard, copy] = self._context.Process(target=run_shard, args=arguments, kwargs=flags)
        self.processes[shard, copy].start()

    def standing(self, shard, copy):
        assert self.processes[shard, copy].is_alive(), "a copy has ended by itself"
        with contextlib.suppress(pserver.ShardUnavailable):
            return standing_of(self._copies[shard][copy], Credentials(), 10)
        return pb.Standing(role=pb.Standing.JOINING)

    def wait_until_in_step(self, shard):
        wait_until(lambda: all(self.standing(shard, copy).in_step for copy in (0, 1)), 200)

    def lose(self, shard, copy):
        self.victims[pb.Standing.Role.Name(self.standing(shard, copy).role).lower()] += 1
        process = self.processes[shard, copy]
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        shutil.rmtree(self._folder / f"{shard}-{copy}", ignore_errors=True)
        self._start(shard, copy)

    def disturb(self, rng, progress):
        """`progress` gives a number that must rise between kills."""
        while self.victims.total() < KILLS or not (self.victims["primary"] and self.victims["standby"]):
            shards = rng.sample(range(SHARDS), rng.choice([1, 1, SHARDS]))
            paused = self.processes[rng.randrange(SHARDS), rng.randrange(2)].pid
            os.kill(paused, signal.SIGSTOP)
            # Now and then for so long that the other copy goes on alone.
            time.sleep(4 if KILLS > 50 and rng.random() < 0.1 else rng.uniform(0, 0.2))
            os.kill(paused, signal.SIGCONT)
            goal = progress() + 6
            wait_until(lambda goal=goal: progress() >= goal, 200)
            for shard in shards:
                self.wait_until_in_step(shard)
            for shard in shards:
                self.lose(shard, copy := rng.randrange(2))
            while rng.random() < 0.25:  # The new copy dies too, at some point of its joining.
                time.sleep(rng.uniform(0, 0.6))
                self.lose(shard, copy)
        for shard in range(SHARDS):
            self.wait_until_in_step(shard)
        epochs = [self.standing(shard, 0).pairing.epoch for shard in range(SHARDS)]
        assert sum(epochs) >= self.victims["primary"] + self.victims["standby"]
        print(f"\nkills: {dict(self.victims)}, epochs: {epochs}")

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()


@pytest.fixture
def pairs(etcd, name, tmp_path):
    with contextlib.closing(Pairs(tmp_path, etcd.url(name))) as started:
        yield started


def start(work, *arguments):
    """Unlike a pool's, this thread does not keep a failed test waiting."""
    return in_background(lambda: work(*arguments), "chaos")


@pytest.mark.timeout(300 + 20 * KILLS)
def test_a_synchronous_job_ends_in_the_bits_of_an_undisturbed_run(pairs, shared_cluster):
    steps, last = Counter(), [10**9]

    def next_step(rank):
        steps[rank] += 1
        return last[0]

    def progress():
        assert not any(each.done() and each.result() is None for each in ranks), "a rank has ended"
        return steps[0]

    ranks = [
        start(train, pairs.addresses, rank, lambda rank=rank: next_step(rank), "disk", PATHS[rank])
        for rank in range(RANKS)
    ]
    pairs.disturb(random.Random(SEED), progress)
    last[0] = steps[0] + 50
    for rank in ranks:
        rank.result(200)
    calm = shared_cluster(3)
    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(lambda rank: train(calm, rank, lambda: last[0], "memory"), range(RANKS)))
    assert result(pairs.addresses, "disk") == result(calm, "memory")
    print(f"steps: {last[0]}")


@pytest.mark.timeout(300 + 20 * KILLS)
def test_every_acknowledged_asynchronous_push_is_there_once(pairs):
    """Each writer counts in a column of its own, on every shard, and reads its count back after each push."""
    counts, stop, ids = [0] * len(PATHS), threading.Event(), np.arange(12)

    def write(me):
        with pserver.connect(pairs.addresses, timeout=200, **PATHS[me].options) as client:
            table = plain_table(client, dim=len(PATHS), dtype="float64")
            while not stop.is_set():
                table.push(ids, -np.eye(len(PATHS))[[me] * len(ids)])
                counts[me] += 1
                assert (table.pull(ids)[:, me] == counts[me]).all()

    def progress():
        assert not any(each.done() and each.result() is None for each in writers), "a writer has ended"
        return min(counts)

    writers = [start(write, me) for me in range(len(PATHS))]
    pairs.disturb(random.Random(SEED + 1), progress)
    stop.set()
    for writer in writers:
        writer.result(200)
    with pserver.connect(pairs.addresses, mode="read") as client:
        assert client.table("t").to_dense().tolist() == [counts] * len(ids)
    print(f"pushes: {counts}")
