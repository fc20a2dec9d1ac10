import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "wheel", "--no-deps", Path(__file__).parents[2])
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pserver/py.typed", "pserver_trainer/py.typed", "pserver_proto/shard.proto"} <= set(names)
    assert any(name.endswith(".cu") for name in names)
    run("env/bin/pip", "install", wheel)
    assert "MRR" in run("env/bin/pserver", "demo")
    shutil.rmtree(tmp_path / "env")
