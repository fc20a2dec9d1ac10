"""Today's code and each release, as installs that can be told to run something."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Install:
    """One version of pserver: the interpreter that imports it, and its source tree."""

    name: str
    python: Path
    source: Path

    def start(self, *arguments, **options):
        # -P keeps the working directory off the module path, where today's `pserver` folder would win.
        command = [self.python, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment(), stdout=subprocess.PIPE, text=True, **options)

    def environment(self):
        return dict(os.environ)

    def attempt(self, *arguments, **options):
        """Run Python to its end, which may be a failure."""
        with killed_afterwards(self.start(*arguments, stderr=subprocess.PIPE, **options)) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *arguments, **options):
        """Run Python, which must succeed, and return what it printed."""
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def pserver(self, *arguments, **options):
        return self.run("-m", "pserver", *arguments, **options)


class Release(Install):
    """An earlier version, as releases.mk has installed it."""

    def environment(self):
        return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    @contextlib.contextmanager
    def shards(self, addresses, data_dir, *flags):
        """Serve with `LocalCluster`'s layout of `data_dir`. The block's end kills the shards with SIGKILL."""
        with contextlib.ExitStack() as stack:
            processes = []
            for i, address in enumerate(addresses):
                place = [f"--shard={i}", f"--shards={len(addresses)}", f"--listen={address}"]
                shard = self.start(
                    "-m", "pserver", "serve", *place, f"--data-dir={data_dir}/shard-{i}", *flags
                )
                processes.append(stack.enter_context(killed_afterwards(shard)))
            for process in processes:
                assert process.stdout.readline(), f"a shard of {self.name} did not start"
            yield

    @contextlib.contextmanager
    def trainer(self, addresses, **options):
        """A `Trainer` on this release's client. The block's end kills it with SIGKILL."""
        program = self.start(HERE / "trainer.py", json.dumps([addresses, options]), stdin=subprocess.PIPE)
        with killed_afterwards(program) as process:
            trainer = RemoteTrainer(process)
            imported_from = Path(trainer.answer())
            assert imported_from.is_relative_to(self.python.parents[1] / "lib")
            yield trainer


class RemoteTrainer:
    """Stands in for a `Trainer` in another process, and passes each call on to it."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        def call(*arguments):
            self.begin(method, *arguments)
            return self.answer()

        return call

    def begin(self, method, *arguments):
        """Make a call without waiting for its end."""
        print(json.dumps([method, arguments], default=str), file=self._process.stdin, flush=True)

    def answer(self):
        line = self._process.stdout.readline()
        assert line, "the release's trainer has failed; its traceback is in the captured stderr"
        return json.loads(line)


@contextlib.contextmanager
def killed_afterwards(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def listed_releases():
    for line in (HERE / "releases.txt").read_text().splitlines():
        if line[:1].isdigit():
            name = f"release-{line.split()[0]}"
            yield Release(name, ROOT / f".venv-{name}/bin/python", ROOT / f".venv-{name}/source")


TODAY = Install("today", Path(sys.executable), ROOT)
RELEASES = list(listed_releases())
