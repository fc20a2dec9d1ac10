"""Whatever a release has made public must work in every later one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.surface import INDENT, ROOT

PINNED = Path(__file__).with_name("surface.txt")


def facts(outline):
    """Each line, together with the lines that it stands under."""
    found, path = set(), ()
    for line in outline.splitlines():
        if line and not line.startswith("#"):
            path = (*path[: (len(line) - len(line.lstrip())) // len(INDENT)], line.strip())
            found.add(path)
    return found


def complaint(pinned, current):
    old, new = facts(pinned), facts(current)
    demanded = {path for path in new - old if path[-1].endswith(", required") and path[:-1] in old}
    broken = "This breaks the promise to users; restore it, and add the new beside the old."
    return "\n\n".join(
        "\n".join([title, *(INDENT + " > ".join(path) for path in sorted(paths))])
        for title, paths in [
            (f"Removed or changed. {broken}", old - new),
            ("Newly required. This breaks the promise to users; give it a default.", demanded),
            ("Added. If users need it, and it can be kept for ever, run `make api`.", new - old - demanded),
        ]
        if paths
    )


def test_the_public_surface_is_the_pinned_one():
    current = subprocess.check_output([sys.executable, "-m", "tests.api.surface"], cwd=ROOT, text=True)
    if text := complaint(PINNED.read_text(), current):
        pytest.fail(f"The public surface differs from {PINNED.relative_to(ROOT)}.\n\n{text}", pytrace=False)


@pytest.mark.parametrize(
    ("current", "verdicts"),
    [
        ("def f\n    1: x = 0\ndef g", []),
        ("def g\ndef f\n    1: x = 0", []),
        ("def f\n    1: x = 0\n    y = 1\ndef g", ["Added"]),
        ("def f\n    1: x = 0\ndef g\ndef h\n    1: y, required", ["Added"]),
        ("def f\n    1: x = 0\n    y, required\ndef g", ["Newly required"]),
        ("def f\n    1: x = 0", ["Removed or changed"]),
        ("def f\n    1: x = 1\ndef g", ["Removed or changed", "Added"]),
        ("def f\ndef g\n    1: x = 0", ["Removed or changed", "Added"]),
    ],
)
def test_an_addition_is_told_from_a_break(current, verdicts):
    text = complaint("def f\n    1: x = 0\ndef g", current)
    assert [part.partition(".")[0] for part in text.split("\n\n") if part] == verdicts
