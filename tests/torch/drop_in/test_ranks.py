import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..helpers import close
from . import ranks

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One job runs every case, since importing the libraries in each rank takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    launch = [sys.executable, "-m", "pserver", "launch", "--shards=2", "--"]
    command = [*launch, *TORCHRUN, *ON_LOOPBACK, "-m", ranks.__name__, folder]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=800)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", [case.__name__ for case in ranks.CASES])
def test_on_two_ranks(outcomes, case):
    for outcome in (rank[case] for rank in outcomes):
        assert not isinstance(outcome, str), outcome
        expected, found = outcome
        close(found, expected)
