"""Runs the manual's examples, a page at a time, parses its commands, and follows its links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pserver.cli import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
# The suites that install torch and Ray run these.
ELSEWHERE = {"torch.md", "torch-modules.md", "migrating.md", "deployment.md"}


def examples(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def commands(page):
    return re.findall(r"^pserver ([^&|>\n]*)", examples(page, "sh").replace("\\\n", " "), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in ELSEWHERE], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_the_commands_parse(page):
    for command in commands(page):
        assert build_parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                anchor
            )


def test_the_readme_groups_every_page_as_the_index_does():
    def pages(text, folder):
        return [(folder / path).resolve() for path in re.findall(r"\]\((.*?\.md)\)", text)]

    readme, index = (ROOT / "README.md").resolve(), (ROOT / "docs/index.md").resolve()
    rows = dict(re.findall(r"^\| (\w+) \| (\[.*)", readme.read_text(), re.MULTILINE))
    groups = dict(re.findall(r"^## (\w+)\n([^#]*)", index.read_text(), re.MULTILINE))
    listed = {name: [p for p in pages(text, index.parent) if p != readme] for name, text in groups.items()}
    assert {name: pages(text, ROOT) for name, text in rows.items()} == listed
    assert {readme, index}.union(*listed.values()) >= {page.resolve() for page in PAGES}


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    """All but those that make and enter an environment, since this test is in one already."""
    script = re.sub(r"^(make |\. \.venv/).*", "", examples(ROOT / "README.md", "sh"), flags=re.MULTILINE)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "00:15" in done.stdout.splitlines()[-10]


def test_nothing_installs_pserver_by_name():
    """The name on PyPI is not ours."""
    sources = [
        path for root in ("pserver", "trainer", "kernels", "proto") for path in (ROOT / root).rglob("*.py")
    ]
    assert not [
        path for path in PAGES + sources if re.search(r"pip install ['\"]?pserver\b", path.read_text())
    ]
