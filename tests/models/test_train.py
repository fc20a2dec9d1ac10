"""`pserver train` and `pserver demo`, run as a user runs them."""

import contextlib
import gzip
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import psutil
import pytest

import pserver
from pserver.models.kge.toy_graph import write_toy_graph

PSERVER = [sys.executable, "-m", "pserver"]


def run(*words):
    return subprocess.run([*PSERVER, *map(str, words)], capture_output=True, text=True)


def metrics(*words):
    result = run("train", *words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def refusal(*words):
    result = run("train", *words)
    assert result.returncode != 0
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def real_data(name):
    path = Path(os.environ.get("PSERVER_DATA", ""), name)
    if "PSERVER_DATA" not in os.environ or not path.is_dir():
        pytest.skip(f"PSERVER_DATA holds no {name}")
    return path


@pytest.fixture(scope="module")
def towns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a graph's folder")
    write_toy_graph(folder)
    return folder


def write_clicks(path, rows, seed):
    """A click follows exactly when two features agree, which no linear model can learn."""
    pairs = np.random.default_rng(seed).integers(2, size=(rows, 2))
    path.write_bytes(gzip.compress("".join(f"{int(a == b)}\t{a}\t{b}\n" for a, b in pairs).encode()))
    return path


@pytest.mark.slow
def test_the_demo_learns_and_survives_its_kill():
    result = run("demo")
    assert result.returncode == 0, result.stderr
    before, after, *again = map(float, re.findall(r"MRR (\S+)", result.stdout))
    assert before < 0.1 and after > 0.9 and again == [before, after]
    killed, restarted = re.findall(r"shard 1 \(pid (\d+)\)", result.stdout)
    first, second = re.findall(r"SHA-256 +(\w{64})", result.stdout)
    assert killed != restarted and first == second


@pytest.mark.slow
def test_rotate_gives_the_same_result_through_kills_and_a_rerun_on_other_shards(towns, tmp_path):
    words = ["kge", "--data", str(towns), "--model", "rotate", "--rank", "16", "--trainers", "2"]
    expected = metrics(*words, "--epochs", 9)
    assert expected["mrr"] > 0.3

    words += ["--shards", "2", "--data-dir", str(tmp_path)]
    command = [*PSERVER, "train", *words, "--epochs", "8", "--max-restarts", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("epoch 1/"))
        children = psutil.Process(job.pid).children()
        shard = next(child for child in children if "--shard=1" in child.cmdline())
        rank = next(child for child in children if child.environ().get("RANK") == "0")
        rank.send_signal(signal.SIGKILL)
        shard.send_signal(signal.SIGKILL)
        out, err = job.communicate()
    assert job.returncode == 0, err
    assert "restart 2 of 2" in err and "resuming after step" in out
    assert metrics(*words, "--epochs", 9) == expected
    assert "other data or settings" in refusal(*words, "--seed", 1)


@pytest.mark.slow
def test_a_factorization_machine_learns_a_pair_and_resumes_on_running_shards(tmp_path):
    train, test = write_clicks(tmp_path / "train.gz", 1001, 0), write_clicks(tmp_path / "test.gz", 200, 1)
    words = ["ctr", "--train", train, "--test", test, "--model", "fm", "--lr", 0.5, "--batch-size", 50]
    result = run("launch", "--trainers", 2, "--", *PSERVER, "train", *words, "--epochs", 3, "--json")
    expected = json.loads(result.stdout.splitlines()[-1].removeprefix("[rank 0] "))
    assert (expected["auc"], expected["steps"]) == (1, 63)
    with pserver.LocalCluster(1) as cluster:
        words += ["--trainers", 2, "--addresses", cluster.addresses[0]]
        assert metrics(*words, "--epochs", 1)["log_loss"] > expected["log_loss"]
        assert metrics(*words, "--epochs", 3) == expected


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(towns):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [*PSERVER, "train", "kge", "--data", towns, "--rank", "4", "--epochs", "10"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as job,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while chunk := screen.read(4096):
                shown += chunk
        assert b"\r" not in job.stdout.read()
    assert re.search(rb"\d+/190 .*loss \d.* examples/s", shown)


@pytest.mark.slow
def test_a_bad_row_that_every_rank_meets_is_told_once(tmp_path):
    (tmp_path / "clicks").write_text(f"1,{'a' * 1000}\n" * 2000 + "maybe,b\n")
    words = ["--train", tmp_path / "clicks", "--test", tmp_path / "clicks", "--trainers", 2]
    assert "clicks, line 2001: the label is 'maybe'" in refusal("ctr", *words)


def test_mistakes_are_told_before_any_process_starts(towns, tmp_path):
    assert "found no train.txt" in refusal("kge", "--data", tmp_path)
    assert "leave out --shards" in refusal(
        "kge", "--data", towns, "--addresses", "127.0.0.1:1", "--shards", 2
    )
    script = "import sys, pserver.cli; sys.modules['pyarrow'] = None; sys.exit(pserver.cli.main())"
    command = [sys.executable, "-c", script, "train", "ctr", "--train", "a", "--test", "b"]
    assert "pip install pyarrow" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_logistic_regression_reaches_its_mark_on_criteo():
    data = real_data("criteo-20k")
    found = metrics(
        "ctr", "--train", data / "train.csv", "--test", data / "test.csv", "--shards", 2, "--trainers", 2
    )
    assert found["log_loss"] <= 0.475 and found["auc"] >= 0.735


@pytest.mark.slow
def test_complex_reaches_its_mark_on_umls():
    assert metrics("kge", "--data", real_data("umls"), "--shards", 2, "--trainers", 2)["mrr"] >= 0.93
