"""Follows docs/tutorial.md in one shell, in an empty folder, with pserver installed from a wheel."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import free_address

ROOT = Path(__file__).parents[2]
END_OF_BLOCK = "=== end of block"


def install_wheel(folder):
    """Make an environment that has the wheel and this one's libraries, and return its `bin` folder."""
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", *folder.glob("*.whl")], check=True)
    # Python does not read the .pth files of a folder that is added this way, so the checkout stays out of reach.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    # Compiling would take most of this test's time, and tests/system/test_wheel.py covers it.
    compiled = Path("pserver_kernels/cpu/__pycache__")
    (packages / compiled).mkdir()
    for file in (ROOT / "kernels" / compiled).glob("*.nb[ci]"):
        shutil.copy(file, packages / compiled)
    return folder / "bin"


def run_in_one_shell(blocks, folder, programs):
    """Return each block's standard output. A command that fails ends the test, and no process outlives it."""
    script = "".join(f"{block}echo '{END_OF_BLOCK}'\n" for block in blocks)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PSERVER_", "PYTHONPATH"))}
    environment["PATH"] = f"{programs}:{os.environ['PATH']}"
    log = folder / "stdout"
    with log.open("w") as stdout:
        shell = subprocess.Popen(
            ["bash", "-evc", script], cwd=folder, env=environment, stdout=stdout, start_new_session=True
        )
    try:
        assert shell.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        print(log.read_text())
    return log.read_text().split(END_OF_BLOCK)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorial_works_from_a_wheel(tmp_path):
    programs = install_wheel(tmp_path / "env")
    folder = tmp_path / "tutorial"
    folder.mkdir()

    page = (ROOT / "docs/tutorial.md").read_text()
    ports = {port: free_address().split(":")[1] for port in ("7100", "7101")}
    page = re.sub(r"(?<=:)710[01]\b", lambda found: ports[found[0]], page)
    blocks, shown = ['python -c "import pserver; print(pserver.__file__)"\n'], {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "py":
            (folder / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
        elif language == "sh":
            blocks.append(text)
        elif language == "text":
            shown[len(blocks) - 1] = text

    outputs = run_in_one_shell(blocks, folder, programs)

    assert outputs[0].startswith(str(tmp_path / "env"))
    for number, text in shown.items():
        for line in text.splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}", outputs[number], re.MULTILINE), (line, outputs[number])
    output = "".join(outputs)
    killed_at = int(re.search(r"job 'tutorial': 2 ranks, step (\d+)", output)[1])
    assert 100 <= killed_at < 500
    _, undisturbed, after_the_kill, trained_on = re.findall(r"hash of the tables: (\w+)", output)
    assert undisturbed == after_the_kill != trained_on
