import io
import math
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pserver

from .helpers import close

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "ngram_lm.py"
ROWS = 5000
BRIEFLY = ["--steps=10", "--save-every=4", "--batch=2", f"--rows={ROWS}"]


@pytest.fixture(scope="module")
def example():
    return types.SimpleNamespace(**runpy.run_path(EXAMPLE))


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text").write_bytes(Path(io.__file__).with_name("heapq.py").read_bytes()[:8000])
    return path


@pytest.fixture
def main(example, shared_cluster, monkeypatch, capsys):
    """Runs the example in this process, on clean shards, and returns what it has printed."""
    monkeypatch.setenv("PSERVER_ADDRESSES", ",".join(shared_cluster(2)))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *BRIEFLY, *map(str, arguments)])
        try:
            example.main()
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        return capsys.readouterr().out

    return run


def torchrun(*arguments, **env):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, *loopback, *arguments, *BRIEFLY],
        # In a store that outlives a restart, gloo may find a dead rank's address.
        env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | env,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def saved_in(checkpoint, client):
    _, step, weights, dense = torch.load(io.BytesIO(client.load(checkpoint)), weights_only=True)
    table = client.table("ngrams")
    assert (step, table.steps(), table.storage_dtype) == (10, 10, "bfloat16") and table.to_dense().any()
    return weights, dense["state"], table.to_dense().view(np.int32), table.state(np.arange(ROWS))


def held_out_loss(output):
    return float(re.search(r"held-out loss (\S+)", output)[1])


@pytest.mark.timeout(600)
def test_a_run_that_is_killed_twice_ends_with_the_bits_of_an_undisturbed_one(shared_cluster, tmp_path, text):
    calm = torchrun(EXAMPLE, text, "--checkpoint", tmp_path / "calm")
    # These shards outlive the ranks, so each restart has to rewind them.
    stormy = torchrun(
        *(HERE / "dying_ngram_lm.py", EXAMPLE, text, "--checkpoint", tmp_path / "stormy"),
        PSERVER_ADDRESSES=",".join(shared_cluster(2)),
    )
    assert re.findall(r"(?:killed in|resuming at) step (\d+)", stormy) == ["3", "0", "7", "4"]
    assert "resuming" not in calm and held_out_loss(stormy) == held_out_loss(calm) < 0.8 * math.log(256)
    with pserver.connect(shared_cluster(2)) as client:
        close(saved_in(tmp_path / "stormy", client), saved_in(tmp_path / "calm", client), tolerance=0)


@pytest.mark.parametrize("flags", [[], ["--no-table"]])
def test_one_process_resumes_on_empty_shards(main, shared_cluster, tmp_path, text, flags):
    whole = main(text, *flags)
    shared_cluster(2)
    main(text, *flags, "--checkpoint", tmp_path / "run", "--steps=5")
    shared_cluster(2)
    resumed = main(text, *flags, "--checkpoint", tmp_path / "run")
    assert "resuming at step 5" in resumed and held_out_loss(resumed) == held_out_loss(whole)


def test_its_own_shard_gives_the_same_bits_on_the_disk_tier(main, monkeypatch, tmp_path, text):
    main(text, "--checkpoint", tmp_path / "memory")
    monkeypatch.delenv("PSERVER_ADDRESSES")
    main(text, "--checkpoint", tmp_path / "disk", "--tier=disk", "--disk-dir", tmp_path / "rows")
    tables = []
    for tier in ("memory", "disk"):
        with pserver.open_checkpoint(tmp_path / tier) as checkpoint:
            tables.append(checkpoint.table("ngrams"))
        assert tables[-1].tier == tier
    assert tables[0].to_dense().tobytes() == tables[1].to_dense().tobytes()


def test_what_another_run_has_left_is_refused(main, tmp_path, text):
    main(text, "--checkpoint", tmp_path / "run", "--steps=1")
    with pytest.raises(SystemExit, match="is of a run with batch=2, not 3; name another --checkpoint"):
        main(text, "--checkpoint", tmp_path / "run", "--batch=3")
    with pytest.raises(SystemExit, match="an earlier run has trained"):
        main(text)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (None, "cannot read .*: No such file"),
        (0, "has 0 bytes"),
        (649, "has 649 bytes, expected at least 650"),
    ],
)
def test_a_file_that_is_missing_or_too_short_is_refused(main, tmp_path, size, message):
    if size is not None:
        (tmp_path / "text").write_bytes(bytes(size))
    with pytest.raises(SystemExit, match=message):
        main(tmp_path / "text")


def test_the_held_out_end_of_the_shortest_file_is_not_trained_on(main, tmp_path):
    trained = []
    for end in (b"x", b"y"):
        (path := tmp_path / "text").write_bytes(b"abc" * 195 + end * 65)
        trained.append(main(path, "--no-table", "--batch=16", "--steps=4"))
    assert trained[0].splitlines()[0] == trained[1].splitlines()[0]
    assert held_out_loss(trained[0]) != held_out_loss(trained[1])


def test_an_id_depends_on_its_ngram_and_on_no_other_byte(example):
    text, start = np.arange(example.WINDOW, dtype=np.uint8), np.array([0])
    before = example.batch_at(text, start, 2**40)
    assert before.targets[0, 19] == text[20] and len(before.ngrams.unique()) == before.ngrams.numel()
    text[20] = 255
    changed = (example.batch_at(text, start, 2**40).ngrams != before.ngrams)[0]
    for column, order in enumerate(example.ORDERS):
        assert changed[:, column].nonzero().flatten().tolist() == list(range(20, 20 + order))


def test_no_prediction_depends_on_a_later_byte(example, client):
    table = client.table("t", height=ROWS, dim=32, init=pserver.Normal(1))
    model, text, logits = example.Model(table), np.arange(example.WINDOW, dtype=np.uint8), []
    model.head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
    for byte in (20, 255):
        text[20] = byte
        example.held_out_loss(model, text, ROWS)
    assert (logits[0] != logits[1]).any(dim=1).tolist() == [False] * 20 + [True] * 44
