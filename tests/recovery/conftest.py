import os

import pytest

from pserver.shard import log

from .disks import Disk


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Watches `tmp_path / "disk"`."""
    (tmp_path / "disk").mkdir()
    watched = Disk(tmp_path / "disk", monkeypatch)
    yield watched
    watched.watch = lambda name: None
    watched.close()


@pytest.fixture
def quick_storage(monkeypatch):
    """For tests that open thousands of data directories: a small reserve, and no waiting for the disk."""
    monkeypatch.setattr(log, "RESERVE_BYTES", 16)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
