"""Each side of the other tests runs its own code, and so do the shards and trainers that it starts."""

import importlib
import re
from pathlib import Path

from .installs import ROOT, TODAY

PACKAGES = {"pserver", "pserver_trainer", "pserver_kernels", "pserver_proto"}
SOURCE_ROOTS = {ROOT, ROOT / "trainer", ROOT / "kernels", ROOT / "proto"}
# Verbose Python names each file that it loads, and the launcher puts the child's name before the line.
LOADED = re.compile(
    r"^(\[\w+ 0\] )?# (?:.* matches|code object from) (/.*)/(pserver\w*)/__init__\.py$", re.MULTILINE
)


def import_roots(install, monkeypatch):
    """The folders that a launcher, its shard and its trainer take pserver from, when started in the checkout."""
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    trainer = [install.python, "-P", "-c", "import pserver"]
    done = install.attempt("-m", "pserver", "launch", "--", *trainer, cwd=ROOT)
    assert done.returncode == 0
    processes, folders, packages = map(set, zip(*LOADED.findall(done.stderr), strict=True))
    assert processes == {"", "[shard 0] ", "[rank 0] "} and packages >= PACKAGES
    return {Path(folder).resolve() for folder in folders}


def test_today_runs_the_checkout(monkeypatch):
    in_this_process = {Path(importlib.import_module(name).__file__).resolve().parents[1] for name in PACKAGES}
    assert in_this_process == SOURCE_ROOTS
    assert import_roots(TODAY, monkeypatch) == SOURCE_ROOTS


def test_a_release_runs_the_files_of_its_commit(release, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, SOURCE_ROOTS)))
    (site_packages,) = import_roots(release, monkeypatch)
    assert site_packages.is_relative_to(release.source.parent)
    for package in PACKAGES:
        (archived,) = [*release.source.glob(package), *release.source.glob(f"*/{package}")]
        assert modules(site_packages / package) == modules(archived)


def modules(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}
