"""The programs and commands in a release's manual and examples."""

import re

import pytest

from .installs import RELEASES

# Libraries that have an environment, and a make target, of their own.
LIBRARIES = ("torch", "ray")


def pages(release):
    assert release.source.is_dir(), f"{release.source} is missing; run `make release-sources`"
    return [*sorted(release.source.glob("*.md")), *sorted(release.source.glob("docs/*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def commands(page):
    """The arguments of each `pserver` in the page's `sh` blocks."""
    return re.findall(
        r"(?:^| )pserver ([a-z][^&|>\n]*)", blocks(page, "sh").replace("\\\n", " "), re.MULTILINE
    )


def library_of(program):
    return next((name for name in LIBRARIES if re.search(rf"^import {name}\b", program, re.MULTILINE)), None)


def page_programs(needing=None):
    """A test parameter for each page whose `python` blocks need that library, or need none: their text."""
    return [
        pytest.param(program, id=f"{release.name}-{page.name}")
        for release in RELEASES
        for page in pages(release)
        if (program := blocks(page, "python")) and library_of(program) == needing
    ]


def example_scripts(needing=None):
    """A test parameter for each script in examples/ that needs that library, or needs none: its path."""
    return [
        pytest.param(script, id=f"{release.name}-{script.name}")
        for release in RELEASES
        for script in sorted(release.source.glob("examples/*.py"))
        if library_of(script.read_text()) == needing
    ]
