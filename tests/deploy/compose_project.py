"""deploy/compose.yaml as a project with a name of its own, and the faults that can be done to it."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess

from .images import ROOT, add_etcd, choose_base, download_wheels, run
from .pacing import Pace, wait_until

SHARDS = ["shard-0", "shard-1", "shard-2"]
TRAINERS = ["trainer-0", "trainer-1"]
SERVING = ["serving-0", "serving-1", "follower"]
SECOND_COPIES = [f"{shard}-b" for shard in SHARDS]
_SERVING_FILES = ["deploy/compose.serving.yaml", "tests/deploy/compose.serving.offline.yaml"]
_STANDBY_FILES = ["deploy/compose.standbys.yaml", "tests/deploy/compose.standbys.offline.yaml"]

# Ends whatever job the last test left, and drops its tables.
_CLEAR = """
import sys, pserver
with pserver.connect(sys.argv[1], mode="sync", job="clear", takeover=True, timeout=240) as client:
    client.drop_table("users"), client.drop_table("items")
"""


def compose_command():
    if os.environ.get("COMPOSE"):
        return os.environ["COMPOSE"].split()
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    assert shutil.which("docker-compose"), "these tests need `docker compose` or `docker-compose`"
    return ["docker-compose"]


class Project:
    def __init__(self, folder):
        self.name = f"pserver-test-{secrets.token_hex(4)}"
        self.network, self.pace = f"{self.name}_default", Pace(folder)
        self._command, self._extras = compose_command(), []
        self._before, self._build_log = set(), ""
        self.with_serving = self.with_standbys = False
        self.env = {**os.environ, "PSERVER_IMAGE": self.name, "PACE": str(folder), "BASE": ""}
        self.env |= {"ETCD_IMAGE": f"{self.name}-etcd", "ETCD_BASE": f"{self.name}-etcd-base"}
        self.configure()
        folder.chmod(0o777)

    def configure(self, *, shards=3, steps=0, timeout=240):
        address = "{0}:7100|{0}-b:7100" if self.with_standbys else "{0}:7100"
        self.env |= {
            "SHARDS": str(shards),
            "ADDRESSES": ",".join(map(address.format, SHARDS[:shards])),
            "JOB": secrets.token_hex(4),
            "STEPS": str(steps),
            "TIMEOUT": str(timeout),
        }

    def compose(self, *arguments, overlay="tests/deploy/compose.paced.yaml"):
        extras = _SERVING_FILES * self.with_serving + _STANDBY_FILES * self.with_standbys
        files = filter(None, ["deploy/compose.yaml", "tests/deploy/compose.offline.yaml", *extras, overlay])
        flags = [f"--project-name={self.name}", *(f"--file={ROOT / file}" for file in files)]
        return run(*self._command, *flags, *arguments, env=self.env)

    def build(self):
        base = self.env["BASE"] = choose_base(f"{self.name}-base")
        download_wheels(base)
        self._before = set(run("docker", "images", "--all", "--quiet").split())
        self._build_log = self.compose("build", "--no-cache", "--force-rm")

    def build_etcd(self):
        self._build_log += "\n" + add_etcd(self.env["BASE"], self.env["ETCD_BASE"])
        self._build_log += "\n" + self.compose("build", "--no-cache", "--force-rm", "etcd")

    def _layers(self):
        """The unnamed images that this build made, newest first. BuildKit makes none."""
        made = re.findall(r"---> ([0-9a-f]{12})$", self._build_log, re.MULTILINE)
        return [layer for layer in reversed(made) if layer not in self._before]

    def down(self):
        """Remove the containers, networks and volumes of every overlay."""
        self.remove_extras()
        self.with_serving = self.with_standbys = True
        try:
            self.compose("down", "--volumes", "--timeout=1")
        finally:
            self.with_serving = self.with_standbys = False

    def remove(self):
        try:
            self.down()
        finally:
            images = [self.name, self.env["ETCD_IMAGE"], self.env["ETCD_BASE"]]
            run("docker", "rmi", *images, *self._layers(), f"{self.name}-base", check=False)

    def leftovers(self):
        listings = [["ps", "--all"], ["network", "ls"], ["volume", "ls"], ["images", "--all"]]
        lines = [line for kind in listings for line in run("docker", *kind).splitlines()]
        return [line for line in lines if any(name in line for name in [self.name, *self._layers()])]

    def container(self, service):
        labels = [f"project={self.name}", f"service={service}", "oneoff=False"]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return run("docker", "ps", "--all", "--quiet", *filters)

    def inspect(self, service):
        return json.loads(run("docker", "inspect", self.container(service)))[0]

    def logs(self, service):
        return run("docker", "logs", self.container(service))

    def address(self, service):
        return self._networks(service)[self.network]["IPAddress"]

    def _networks(self, service):
        return self.inspect(service)["NetworkSettings"]["Networks"]

    def start(self, *services):
        self.compose("up", "--detach", "--no-build", "--no-deps", *services)

    def discard(self, *services):
        if containers := list(filter(None, map(self.container, services))):
            run("docker", "rm", "--force", *containers)

    def clear(self):
        run("docker", "exec", self.container("shard-0"), "python", "-c", _CLEAR, self.env["ADDRESSES"])

    def last_lines(self):
        """Let the trainers run to their end, which must be a success."""
        self.pace.release()
        for trainer in TRAINERS:
            wait_until(lambda name=trainer: self.inspect(name)["State"]["Status"] == "exited", trainer)
            assert self.inspect(trainer)["State"]["ExitCode"] == 0, self.logs(trainer)
        return [self.logs(trainer).splitlines()[-1] for trainer in TRAINERS]

    def crash(self, service):
        """Kill the main process from inside, as `docker kill` would switch the restart policy off."""
        before = self.inspect(service)["RestartCount"]
        kill = "kill -9 $(cat /proc/1/task/1/children)"
        run("docker", "exec", self.container(service), "sh", "-c", kill, check=False)
        wait_until(lambda: self.inspect(service)["RestartCount"] == before + 1, f"{service} to restart")

    def cut_off(self, service):
        run("docker", "network", "disconnect", self.network, self.container(service))

    def heal(self, service):
        run("docker", "network", "connect", f"--alias={service}", self.network, self.container(service))

    @contextlib.contextmanager
    def parted(self, service, others):
        """Lose all that `service` sends to `others`, on every network. The rest still reach it."""
        addresses = [network["IPAddress"] for other in others for network in self._networks(other).values()]
        flags = [f"--network=container:{self.container(service)}", "--user=0", "--cap-add=NET_ADMIN"]
        flags += ["--rm", f"--volume={ROOT / 'tests' / 'deploy'}:/tests:ro"]
        blackhole = ["docker", "run", *flags, self.name, "python", "/tests/blackhole.py"]
        run(*blackhole, "add", *addresses)
        try:
            yield
        finally:
            run(*blackhole, "delete", *addresses)

    @contextlib.contextmanager
    def paused(self, service):
        run("docker", "pause", self.container(service))
        try:
            yield
        finally:
            run("docker", "unpause", self.container(service))

    def occupy(self, address):
        """Start idle containers until one has this free address. Docker hands out the lowest first."""
        for _ in range(8):
            name = f"{self.name}-idle-{len(self._extras)}"
            self._extras.append(name)
            run(
                "docker", "run", "-d", f"--name={name}", f"--network={self.network}", self.name, "sleep", "1h"
            )
            template = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
            if run("docker", "inspect", f"--format={template}", name) == address:
                return

    def remove_extras(self):
        while self._extras:
            run("docker", "rm", "--force", self._extras.pop(), check=False)
