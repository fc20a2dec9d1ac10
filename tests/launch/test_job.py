import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.launch.process_checks import listening, wait_until, wait_until_ended

# Each rank starts a child that ignores polite signals, and says who they both are.
PRELUDE = """
import json, os, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' INT TERM; echo; exec sleep 600"], stdout=subprocess.PIPE)
child.stdout.readline()
print(json.dumps({"pids": [os.getpid(), child.pid], "env": dict(os.environ)}))
rank = int(os.environ["RANK"])
"""


class Launch:
    def __init__(self, folder, script, *flags, env=None):
        self.out, self.err = folder / "out", folder / "err"
        clean = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        command = [sys.executable, "-m", "pserver", "launch", "--trainers", "2", *flags, "--"]
        with open(self.out, "w") as out, open(self.err, "w") as err:
            self.process = subprocess.Popen(
                [*command, sys.executable, "-c", PRELUDE + script],
                stdout=out,
                stderr=err,
                cwd=folder,
                env=clean | (env or {}),
            )

    def reports(self):
        return [json.loads(x) for x in re.findall(r"^\[rank \d\] (\{.*\})$", self.out.read_text(), re.M)]

    def shards(self):
        return re.findall(r"shard \d is pid (\d+) on (\S+)", self.err.read_text())

    def wait_for_ranks(self):
        wait_until(lambda: len(self.reports()) >= 2, "both ranks")

    def finish(self):
        """Return the exit status, having checked that nothing is left."""
        status = self.process.wait(200)
        assert self.shards() and self.reports(), self.err.read_text()
        wait_until_ended(
            [int(pid) for pid, _ in self.shards()] + [p for r in self.reports() for p in r["pids"]]
        )
        assert not any(listening(address) for _, address in self.shards())
        return status


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            job = Launch(tmp_path, *args, **options)
            stack.enter_context(job.process)
            stack.callback(job.process.kill)
            return job

        yield start


def test_trainers_that_finish_get_their_environment_and_a_prefix(launch):
    job = launch("sys.stderr.buffer.write(b'\\xff no newline')", "--shards", "2")
    assert job.finish() == 0
    envs = sorted((report["env"] for report in job.reports()), key=lambda env: env["RANK"])
    assert [(e["RANK"], e["WORLD_SIZE"], e["PSERVER_MODE"]) for e in envs] == [(r, "2", "sync") for r in "01"]
    assert envs[0]["PSERVER_ADDRESSES"].split(",") == [address for _, address in job.shards()]
    assert envs[0]["PSERVER_JOB"] == envs[1]["PSERVER_JOB"]
    assert 1 <= int(envs[0]["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)
    assert "[rank 1] \\xff no newline\n" in job.err.read_text()


def test_a_failed_trainer_stops_the_others_and_gives_the_status(launch, tmp_path):
    script = "while not (rank and os.path.exists('go')): time.sleep(0.02)\nsys.exit(7)"
    job = launch(script, "--max-restarts", "1", env={"PSERVER_MODE": "async", "OMP_NUM_THREADS": "5"})
    job.wait_for_ranks()
    (tmp_path / "go").touch()
    assert job.finish() == 7
    assert sorted(report["env"]["RANK"] for report in job.reports()) == ["0", "1", "1"]
    assert {(r["env"]["PSERVER_MODE"], r["env"]["OMP_NUM_THREADS"]) for r in job.reports()} == {
        ("async", "5")
    }


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow), (signal.SIGKILL, -9)],
)
def test_a_signal_to_the_launcher_ends_everything(launch, number, status):
    job = launch("time.sleep(600)")
    job.wait_for_ranks()
    job.process.send_signal(number)
    assert job.finish() == status


@pytest.mark.slow
def test_a_dead_shard_stops_a_job_that_has_no_restarts(launch):
    job = launch("time.sleep(600)")
    job.wait_for_ranks()
    os.kill(int(job.shards()[0][0]), signal.SIGKILL)
    assert job.finish() == 1
    assert "shard 0 was killed by signal 9" in job.err.read_text()


COUNTING = """
import pserver
with pserver.connect() as client:
    table = client.table("t", height=1, dim=1, optimizer=pserver.SGD(1), init=pserver.Zeros(), reduce="sum")
    print("from step", client.step)
    while client.step < int(os.environ["STEPS"]):
        if rank == 1 and client.step == 3 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(int(open("err").read().split("shard 0 is pid ")[1].split()[0]), 9)
            os.kill(os.getpid(), 9)
        table.push([0], [[1.0]])
    print("row", table.pull([0]).item())
"""


@pytest.mark.slow
def test_dead_shards_and_ranks_are_restarted_and_a_rerun_resumes(launch):
    first = launch(COUNTING, "--max-restarts", "2", "--data-dir", "state", env={"STEPS": "6"})
    assert first.finish() == 0
    assert "restart 2 of 2" in first.err.read_text()
    assert "[rank 1] from step 3" in first.out.read_text()
    assert first.out.read_text().count("row -12.0") == 2
    second = launch(COUNTING, "--data-dir", "state", env={"STEPS": "8"})
    assert second.finish() == 0
    assert second.out.read_text().count("from step 6") == second.out.read_text().count("row -16.0") == 2


@pytest.mark.parametrize(
    ("words", "message"), [([], "no command"), (["--", "./missing"], "'./missing' is not")]
)
def test_a_missing_command_is_one_line(words, message):
    result = subprocess.run(
        [sys.executable, "-m", "pserver", "launch", *words], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert message in result.stderr and result.stderr.count("\n") == 1
