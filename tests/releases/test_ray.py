"""A release's Ray pages run on today's code. This file is part of `make test-ray`, which keeps Ray on loopback."""

import pytest

from tests.deploy.test_ray import nodes  # noqa: F401 (a fixture)

from .manual import page_programs


@pytest.mark.usefixtures("nodes")
@pytest.mark.parametrize("program", page_programs(needing="ray"))
def test_a_page_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program, {"__name__": "__main__"})
