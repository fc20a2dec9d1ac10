import os

import pytest
import torch

torch.set_num_threads(1)
# The libraries under test must not reach for any server. They read these when they are imported.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def _seeded_and_on_loopback(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
