import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pserver
from tests.support import column, free_address, wait_until

WORKER = Path(__file__).with_name("elastic_rank.py")


@contextlib.contextmanager
def node(addresses, endpoint, folder, *, is_host):
    """A torchrun with one worker, in a job of one or two such nodes."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1"]
    loopback = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    settings = ["--rdzv-id=elastic", f"--rdzv-conf=is_host={is_host},last_call_timeout=3", "--max-restarts=2"]
    # In a store that outlives a restart, gloo may find a dead rank's address.
    env = {"PSERVER_ADDRESSES": ",".join(addresses), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen([*torchrun, *loopback, *settings, WORKER, folder], env=os.environ | env) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this lets it stop its worker.


@pytest.mark.timeout(600)
def test_a_job_goes_on_when_torchrun_restarts_it_with_another_node(shared_cluster, tmp_path):
    place = shared_cluster(2), free_address(), tmp_path
    with node(*place, is_host=True) as first:
        wait_until(lambda: any(tmp_path.iterdir()) or first.poll() is not None, 240)
        assert first.poll() is None
        with node(*place, is_host=False) as second:
            assert [second.wait(240), first.wait(60)] == [0, 0]
    starts = {path.name for path in tmp_path.iterdir()}
    assert starts >= {"rank 0 of 1 from step 0", "rank 0 of 2 from step 3", "rank 1 of 2 from step 3"}
    with pserver.connect(place[0], mode="read") as client:
        # Three steps of rank 0's gradient, and two of the mean of both ranks'.
        assert column(client.table(*client.tables())) == [100 - 3 - 2 * 1.5, 100 - 3 - 2 * 0.5, 100 - 2, 7]
