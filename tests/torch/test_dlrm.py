import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pserver

from .helpers import close

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "dlrm.py"


def run(addresses, checkpoint, *script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # In a store that outlives a restart, gloo may find a dead rank's address.
    env = {"PSERVER_ADDRESSES": ",".join(addresses), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    done = subprocess.run(
        [*torchrun, *loopback, *script, "--checkpoint", checkpoint, "--steps=40", "--save-every=10"],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    with pserver.connect(addresses) as client:
        state = torch.load(io.BytesIO(client.load(checkpoint)), weights_only=True)
        ids, rows = map(np.concatenate, zip(*client.table("categories").scan(), strict=True))
    return done.stdout, [state["model"], state["dense"]["state"], np.sort(ids), rows[np.argsort(ids)]]


@pytest.mark.timeout(600)
def test_a_run_that_is_killed_twice_ends_with_the_bits_of_an_undisturbed_one(shared_cluster, tmp_path):
    calm, expected = run(shared_cluster(2), tmp_path / "calm", EXAMPLE)
    stormy, found = run(shared_cluster(2), tmp_path / "stormy", HERE / "dying_dlrm.py", EXAMPLE)
    assert re.findall(r"(?:killed in|resuming at) step (\d+)", stormy) == ["13", "10", "17", "10"]
    close(found, expected, tolerance=0)
    loss, baseline = map(float, re.findall(r"0\.\d+", calm.splitlines()[-1]))
    assert loss < 0.9 * baseline and "resuming" not in calm


@pytest.mark.parametrize("separator", ["\t", ","])
def test_the_example_reads_criteos_format(tmp_path, separator):
    lines = [["1", "", "-2", *"3" * 11, "", *["ab"] * 25], ["0", *"0" * 13, *["ab"] * 26]]
    (path := tmp_path / "day").write_text("".join(separator.join(line) + "\n" for line in lines))
    numbers, ids, labels = runpy.run_path(EXAMPLE)["read_criteo"](path)
    assert labels.tolist() == [1, 0] and numbers[0, :3].tolist() == pytest.approx([0, 0, np.log(4)])
    assert (ids[0] == ids[1]).tolist() == [False] + [True] * 25 and len(ids[1].unique()) == 26
