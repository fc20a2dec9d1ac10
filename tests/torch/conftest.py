import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_on_loopback(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
