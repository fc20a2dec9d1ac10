"""The saves of `pserver train`, which go on beside the training."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pserver
from pserver.models.history import History
from pserver.models.run_folder import RunFolder
from pserver.models.saver import Saver
from tests.background_saves import steered
from tests.support import plain_table


class Run:
    """A run that saves whenever it can. Its table's row 0 is minus the step."""

    def __init__(self, client, folder):
        self.client, self.folder, self.history = client, folder, History()
        self.table = plain_table(client)
        self.saver = Saver(client, RunFolder(folder), self.history, every=0)

    def step(self):
        self.table.push([0], [[1]])
        self.history.add_step(1, self.client.step, 1.0, 1)
        self.saver.after_step()


def saved_step(folder):
    """The step on which the checkpoint, its rows, its history and the metrics all agree."""
    metrics = json.loads((folder / "metrics.json").read_text())
    with pserver.open_checkpoint(folder / "checkpoint") as checkpoint:
        points = History.from_bytes(checkpoint.extra).points
        row = checkpoint.table("t").pull(0).item()
        assert checkpoint.step == -row == len(points) == metrics["steps"] == len(metrics["curve"])
        return checkpoint.step


def test_steps_go_on_during_a_save_and_the_metrics_are_of_its_step(client, tmp_path):
    run = Run(client, tmp_path)
    with steered(paused=True) as saves, run.saver.running():
        for _ in range(3):
            run.step()
        assert not (tmp_path / "metrics.json").exists()
        saves.go.set()
    assert (saved_step(tmp_path), saves.began) == (1, 1)


def test_a_shards_restart_is_a_warning_and_the_next_save_is_waited_for(tmp_path, capsys):
    with (
        pserver.LocalCluster(1, data_dir=tmp_path / "data") as cluster,
        pserver.connect(cluster.addresses, mode="sync") as client,
        steered(paused=True) as saves,
    ):
        run = Run(client, tmp_path)
        run.step()
        cluster.restart(0)
        run.step()
        saves.go.set()
        run.saver.save(wait=False)
        assert (saved_step(tmp_path), saves.began) == (2, 1)
        with run.saver.running():
            run.step()
        assert (saved_step(tmp_path), saves.began) == (3, 2)
    out = capsys.readouterr().out
    assert "warning: step 1 was not saved" in out and "the shard has restarted" in out


def test_a_full_disk_stops_the_run(client, tmp_path):
    run = Run(client, tmp_path)
    with steered(faults={1: "disk"}), pytest.raises(pserver.CheckpointError, match="No space left"):
        for _ in range(10_000):
            run.step()
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_ends_the_run_once_its_save_is_whole(number, shared_cluster, tmp_path):
    command = [sys.executable, "-m", __name__, *shared_cluster(2), tmp_path, str(number)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=100)
    assert (ended.returncode, saved_step(tmp_path)) == (-number, 1), ended.stderr


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pserver.connect(sys.argv[1:3], mode="sync") as connected, steered(paused=True) as paused:
        signalled = Run(connected, Path(sys.argv[3]))
        with signalled.saver.running():
            signalled.step()
            threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
            threading.Timer(0.4, paused.go.set).start()
            signal.raise_signal(int(sys.argv[4]))
            signalled.step()
