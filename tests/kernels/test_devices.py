"""A device that cannot be used is an error with a remedy, never the CPU in its place."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pserver
from pserver_kernels.cuda import open_device
from pserver_kernels.errors import DeviceError

STAND_IN = Path(__file__).parents[1] / "cuda" / "host"


def refusal(device):
    with pytest.raises(pserver.ShardUnavailable, match="shard 0 did not start") as caught:
        pserver.LocalCluster(1, device=device)
    return str(caught.value)


@pytest.mark.parametrize(
    ("failure", "found"),
    [
        ("ModuleNotFoundError(name='cupy')", "is not installed"),
        ("ImportError('no\\nlibcudart.so.12')", "does not load (no libcudart.so.12)"),
    ],
)
def test_without_cupy_the_error_names_the_extras(monkeypatch, tmp_path, failure, found):
    (tmp_path / "cupy.py").write_text(f"raise {failure}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert f"cuda:0 needs CuPy, which {found}; run pip install cupy-cuda12x" in refusal("cuda")


def test_a_cupy_that_cannot_make_its_cache_comes_with_the_remedy(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError(30, 'Read-only file system', '/.cupy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(DeviceError, match=r"Read-only file system: '/.cupy'.*point CUPY_CACHE_DIR"):
        open_device(0)


@pytest.mark.parametrize("version", ["13.6.0", "14.0.1"])
def test_a_cupy_whose_sort_can_be_wrong_is_refused(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__=version))
    with pytest.raises(DeviceError, match=f"needs CuPy 14.1 or later, but {version} is installed"):
        open_device(0)


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    last_stage = (Path(__file__).parents[2] / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in last_stage


def test_a_wrong_device_number_is_answered_with_the_right_ones(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    assert "cuda:2 does not exist: this process sees cuda:0, cuda:1" in refusal("cuda:2")


@pytest.mark.parametrize("device", ["gpu", "cuda:-1"])
def test_an_unknown_device_is_refused(device):
    assert f"device is {device!r}, expected 'cpu', 'cuda' or 'cuda:K'" in refusal(device)


def test_importing_pserver_does_not_load_cupy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    script = "import sys, pserver; assert 'cupy' not in sys.modules; import cupy"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
