import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import pserver

ROOT = Path(__file__).parents[2]
SOURCE_ROOTS = {
    "pserver": ".",
    "pserver_trainer": "trainer",
    "pserver_kernels": "kernels",
    "pserver_proto": "proto",
}


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_made_from_the_sdist(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    release = f"pserver-{pserver.__version__}"
    with tarfile.open(tmp_path / f"{release}.tar.gz") as sdist:
        shipped = {name.removeprefix(f"{release}/") for name in sdist.getnames()}
    assert {"LICENSE", "Makefile", "README.md", "docs/api.md", "tests/api/surface.txt"} <= shipped
    assert not [
        name for name in shipped if name.startswith((".venv", "build/")) or "cache" in name.split("/")[0]
    ]

    wheel = tmp_path / f"{release}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sources = {
        str(path.relative_to(ROOT / root))
        for package, root in SOURCE_ROOTS.items()
        for path in (ROOT / root / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert f"{release}.dist-info/licenses/LICENSE" in names

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", wheel)
    assert "MRR" in run("env/bin/pserver", "demo")
    shutil.rmtree(tmp_path / "env")
