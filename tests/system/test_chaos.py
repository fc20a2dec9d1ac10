"""Kills and pauses real shards and trainers at random moments. `make chaos` is the long run."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import pserver
from pserver.shard.storage.log_format import StorageError
from pserver_trainer.connection import connection_of
from pserver_trainer.survey import reports
from tests.direct import files_of_snapshot
from tests.paths import PATHS
from tests.support import free_address

from . import chaos_processes
from .chaos_processes import KEYS, RANKS, run_shard, run_trainer

SHARDS = 2
PROCESSES = [*(("shard", i) for i in range(SHARDS)), *(("trainer", i) for i in range(RANKS))]
KILLS, SEED = int(os.environ.get("CHAOS_KILLS", 12)), int(os.environ.get("CHAOS_SEED", 0))


class Job:
    """Its processes are forked from one that has done the imports, which would take most of a restart."""

    def __init__(self, folder):
        self._folder, self._last_step = folder, folder / "last-step"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", chaos_processes.__name__])
        self.addresses, self.processes = [free_address() for _ in range(SHARDS)], {}
        self.series = pserver.Checkpoints(folder / "series", keep=20)
        self._lives = Counter()
        self.has_made_increments = False
        self.end_at(10**9)
        for name in PROCESSES:
            self.start(name)
        self._watcher = pserver.connect(self.addresses, mode="read", timeout=200)

    def start(self, name):
        kind, i = name
        target, more = (run_shard, ()) if kind == "shard" else (run_trainer, (self._lives[name],))
        self._lives[name] += 1
        self.processes[name] = self._context.Process(
            target=target, args=(self.addresses, i, self._folder, *more), daemon=True
        )
        self.processes[name].start()

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].join()
        assert self.processes[name].exitcode == -signal.SIGKILL, f"{name} had ended by itself"

    @contextlib.contextmanager
    def paused(self, name):
        os.kill(self.processes[name].pid, signal.SIGSTOP)
        yield
        os.kill(self.processes[name].pid, signal.SIGCONT)

    def end_at(self, step):
        self._last_step.with_suffix(".new").write_text(str(step))
        self._last_step.with_suffix(".new").replace(self._last_step)

    def step(self):
        """Asks without finishing a round, so that recovery is left to the trainers."""
        shards = connection_of(self._watcher).shards
        return connection_of(self._watcher).read(shards.ask(shards.each([0])))[0].reply.round.step

    def wait_for_steps(self, count):
        goal, deadline = self.step() + count, time.monotonic() + 200
        while self.step() < goal:
            assert all(process.is_alive() for process in self.processes.values()), "a process has ended"
            assert time.monotonic() < deadline, f"training is stuck below step {goal}"
            time.sleep(0.02)

    def save(self):
        """The trainers go on meanwhile. The second checkpoint is an increment."""
        for _ in range(2):
            self.series.save(self._watcher)

    def look_for_increments(self):
        """Written whole, a table of this size is one file."""
        for path in self._folder.glob("shard-*/snapshot-*[0-9]"):
            with contextlib.suppress(StorageError, FileNotFoundError):  # The next one has replaced it.
                self.has_made_increments |= sum(file.table == "large" for file in files_of_snapshot(path)) > 1

    def has_used_every_path(self):
        return all((self._folder / path.name).exists() for path in PATHS)

    def finish(self):
        with self.paused(("trainer", 0)):
            self.end_at(last := self.step() + 20)
        for rank in range(RANKS):
            self.processes["trainer", rank].join(200)
            assert self.processes["trainer", rank].exitcode == 0
        assert self.step() == last
        return last

    def close(self):
        self._watcher.close()
        for process in self.processes.values():
            process.kill()
            process.join()


def disturb(job, rng):
    """Returns the kills, each with the step that the job had reached."""
    kills = []
    while (
        len(kills) < KILLS or {name for name, _ in kills} != set(PROCESSES) or not job.has_used_every_path()
    ):
        job.wait_for_steps(3)
        job.save()
        job.look_for_increments()
        with job.paused(rng.choice(PROCESSES)):
            # Now and then for longer than a keepalive takes to give up on a peer.
            time.sleep(11 if len(kills) > 100 and rng.random() < 0.05 else rng.uniform(0, 0.2))
        step = job.step()
        # The later kills of a burst land while processes are still recovering from the earlier ones.
        for victim in rng.choices(PROCESSES, k=rng.choice([1, 1, 2, 3, 4])):
            time.sleep(rng.uniform(0, rng.choice([0.01, 0.4])))
            job.kill(victim)
            job.start(victim)
            kills.append((victim, step))
    job.wait_for_steps(3)
    job.look_for_increments()
    return kills


def values(table):
    return (table.to_dense() if table.height else table.pull(KEYS)).tobytes()


def result(addresses, tier):
    with pserver.connect(addresses, mode="read") as client:
        return {each.name: (values(each), each.count()) for each in chaos_processes.open_tables(client, tier)}


def saved_result(path, names):
    with pserver.open_checkpoint(path) as checkpoint:
        tables = {name: checkpoint.table(name) for name in names}
    return {name: (values(each), each.height or each.contains(KEYS).sum()) for name, each in tables.items()}


@pytest.mark.timeout(300 + 20 * KILLS)
def test_kills_and_pauses_end_in_the_bits_of_an_undisturbed_run(shared_cluster, tmp_path):
    """The undisturbed run has all its tables in memory."""
    with contextlib.closing(Job(tmp_path)) as job:
        kills = disturb(job, random.Random(SEED))
        last, disturbed = job.finish(), result(job.addresses, "disk")
        uses = [table["disk"] for table in next(reports(job.addresses, 60))["tables"] if table["disk"]]
        assert len(uses) == 2 and all(use["misses"] > use["hits"] for use in uses)
        assert len(list((tmp_path / "rows").iterdir())) == 2 * SHARDS, "the killed shards' files are gone"
    assert job.has_made_increments
    assert all(0 < step < last - 20 for _, step in kills), "every kill has landed in the middle of training"
    snapshots = [int(max(tmp_path.glob(f"shard-{i}/snapshot-*[0-9]")).name[-8:]) for i in range(SHARDS)]
    assert min(snapshots) > 1
    calm = shared_cluster(3)
    saved, steps = (
        {step: saved_result(job.series.path(step), disturbed) for step in job.series.steps()},
        itertools.count(),
    )
    assert len(saved) > 2

    def compare_between_steps():
        if (step := next(steps)) in saved:
            same[step] = saved[step] == result(calm, "memory")
        return last

    same, last_steps = {}, [compare_between_steps, *[lambda: last] * (RANKS - 1)]
    with ThreadPoolExecutor(RANKS) as pool:
        list(
            pool.map(lambda rank: chaos_processes.train(calm, rank, last_steps[rank], "memory"), range(RANKS))
        )
    assert same == dict.fromkeys(saved, True)
    assert disturbed == result(calm, "memory")
    print(
        f"\nkills: {dict(Counter(kind for (kind, _), _ in kills))}, steps: {last}, snapshots begun: {snapshots}"
    )
