"""What the Dockerfiles in deploy/ need in order to build with no registry and no network."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_USUAL_BASE = "python:3.12-slim"


def run(*command, check=True, **options):
    """Return the command's output, with its errors mixed in."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, **options
    )
    assert not (check and result.returncode), f"{command} exited with {result.returncode}:\n{result.stdout}"
    return result.stdout.strip()


def choose_base(name):
    """The image that BASE names, else the usual one if it is here, else a new one called `name`."""
    if os.environ.get("BASE"):
        return os.environ["BASE"]
    if run("docker", "images", "--quiet", _USUAL_BASE):
        return _USUAL_BASE
    run("docker", "import", _debian_with_python(), name)
    return name


def _debian_with_python():
    archive = ROOT / "build" / "base.tar"
    if not archive.exists():
        assert os.geteuid() == 0 and shutil.which("debootstrap"), (
            f"{_USUAL_BASE} is not here; run `make test-compose BASE={_USUAL_BASE}` to have Docker fetch it, "
            "or run as root with debootstrap installed to build a base"
        )
        archive.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
            system, partial = Path(folder, "system"), Path(folder, "base.tar")
            # In a namespace of its own, a debootstrap that is cut short leaves nothing mounted.
            debootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase"]
            run(*debootstrap, "--include=python3,python3-venv", "bookworm", system)
            skipped = ["var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"]
            run("tar", "-cf", partial, "-C", system, *(f"--exclude=./{path}" for path in skipped), ".")
            partial.rename(archive)
    return archive


def add_etcd(base, name):
    """Make `name`, which is the base with the etcd that `make test-compose` installs. Returns the build's log."""
    program = os.environ.get("ETCD") or ROOT / ".venv-etcd" / "bin" / "etcd"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(program, Path(folder, "etcd"))
        Path(folder, "Dockerfile").write_text(f"FROM {base}\nCOPY etcd /usr/bin/etcd\n")
        return run("docker", "build", "--no-cache", "--force-rm", "--network=none", f"--tag={name}", folder)


def download_wheels(base):
    """Fill build/wheels with all that pserver needs to build and run on the base's Python."""
    asked = "import platform; print(platform.python_version())"
    version = run("docker", "run", "--rm", "--network=none", base, "python3", "-c", asked).splitlines()[-1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    run(
        *(sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--python-version={version}"),
        f"--dest={ROOT / 'build' / 'wheels'}",
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
    )
