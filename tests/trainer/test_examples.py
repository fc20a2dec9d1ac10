"""What can be checked without torch. tests/torch runs the DLRM."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest


def test_the_loop_without_a_framework_learns(shared_cluster, monkeypatch, capsys):
    monkeypatch.setenv("PSERVER_ADDRESSES", ",".join(shared_cluster(2)))
    runpy.run_path(Path(__file__).parents[2] / "examples" / "numpy_loop.py", run_name="__main__")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert errors[0] > 3 and errors[-1] < 0.01


def test_a_missing_torch_gives_the_remedy(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("pserver.torch", "pserver_trainer.torch"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        importlib.import_module("pserver.torch")
