"""Numba's disk cache, for the kernels and for the graph models, which may not share their code."""

import errno
import importlib
import os
import runpy
import subprocess
import sys

import pytest
from numba.core import config

MODULES = ["pserver_kernels.cpu.jit", "pserver.models.kge.jit"]


def write_source(folder, module):
    decorator = "kernel" if "kge" in module else "kernel()"
    (folder / "one.py").write_text(f"from {module} import kernel\n@{decorator}\ndef one():\n    return 1\n")
    return str(folder / "one.py")


@pytest.mark.parametrize("module", MODULES)
def test_a_cache_that_cannot_be_written_or_read_costs_only_a_compilation(tmp_path, monkeypatch, module):
    importlib.import_module(module)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    source, refused = write_source(tmp_path, module), []

    def run():
        one = runpy.run_path(source, run_name="__main__")["one"]
        assert one() == 1
        return bool(one.stats.cache_hits)

    def disk_is_full(_, target):
        refused.append(target)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", disk_is_full)
        assert not run() and refused
    assert [run(), run()] == [False, True]
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert not run()


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_two_models_of_cpu_share_no_file(tmp_path, module):
    write_source(tmp_path, module)
    for model in ({}, {"NUMBA_CPU_NAME": "generic"}):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | model
        subprocess.run(
            [sys.executable, "-c", "import one; one.one()"], cwd=tmp_path, env=environment, check=True
        )
    assert len(list(tmp_path.rglob("one*.nbi"))) == 2
