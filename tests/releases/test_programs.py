"""What a release's manual shows, and what its surface.txt pins, still holds for today's code."""

import shlex

import pytest

from pserver.cli import build_parser
from tests.api.test_surface import facts

from .installs import TODAY
from .manual import commands, example_scripts, page_programs, pages


@pytest.mark.parametrize("program", page_programs())
def test_a_page_runs(program, tmp_path):
    (tmp_path / "page.py").write_text(program)
    TODAY.run("page.py", cwd=tmp_path)


@pytest.mark.parametrize("script", example_scripts())
def test_an_example_runs_alone_and_under_the_launcher(script, tmp_path):
    assert TODAY.run(script, cwd=tmp_path)
    assert TODAY.pserver("launch", "--shards=2", "--trainers=2", "--", TODAY.python, script, cwd=tmp_path)


def test_the_commands_parse(release):
    found = [command for page in pages(release) for command in commands(page)]
    assert found
    for command in found:
        try:
            build_parser().parse_args(shlex.split(command, comments=True))
        except SystemExit:
            pytest.fail(f"today's command line refuses: pserver {command}")


def test_the_surface_is_kept(release):
    old, new = (facts((each.source / "tests/api/surface.txt").read_text()) for each in (release, TODAY))
    removed = old - new
    newly_required = {fact for fact in new - old if fact[-1].endswith(", required") and fact[:-1] in old}
    assert old and not removed and not newly_required
