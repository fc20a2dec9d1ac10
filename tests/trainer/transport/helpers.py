"""Child processes that use a path, and what a process has mapped."""

import subprocess
import sys
from pathlib import Path


def mappings_of(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:pserver-" in line]


def program(code, path):
    """A command that runs `code` with `path` at hand."""
    start = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})"
    return [sys.executable, "-c", f"{start}\nfrom tests.paths import Path\npath = {path}\n{code}"]


def run(code, path):
    return subprocess.run(program(code, path), capture_output=True, text=True, timeout=120)
