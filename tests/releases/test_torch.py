"""A release's PyTorch pages and examples run on today's code. This file is part of `make test-torch`."""

import pytest

from .installs import TODAY
from .manual import example_scripts, page_programs

TORCHRUN = [TODAY.python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def _one_thread_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("program", page_programs(needing="torch"))
def test_a_page_runs(program, tmp_path):
    (tmp_path / "page.py").write_text(program)
    TODAY.run("page.py", cwd=tmp_path)


@pytest.mark.parametrize("script", example_scripts(needing="torch"))
def test_an_example_trains_and_saves(script, tmp_path):
    example = [script, "--checkpoint", tmp_path, "--steps=10"]
    assert "step 10:" in TODAY.pserver("launch", "--shards=2", "--", *TORCHRUN, *ON_LOOPBACK, *example)
    assert (tmp_path / "manifest.json").exists()
