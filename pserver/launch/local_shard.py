"""One shard of a LocalCluster: a process, or a primary and its standby."""

import argparse
import contextlib
import shutil
import time

from pserver.launch.shard_process import START_SECONDS, ShardOptions, ShardProcess, stop_shards
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError, ShardUnavailable
from pserver_proto.wire.tokens import find_token
from pserver_trainer.standings import promote, standing_of
from pserver_trainer.transport.credentials import Credentials

_ANY_PORT = "127.0.0.1:0"
_LOOK_SECONDS, _PROMOTE_SECONDS = 1.0, 30.0
_PROBLEM_SECONDS = 30.0
"""A standby that reports a problem for this long is not going to get in step."""


def _credentials(flags: list[str]) -> Credentials:
    """Those with which the copies reach each other."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--token-file")
    parser.add_argument("--tls-cert")
    given, _ = parser.parse_known_args(flags)
    return Credentials.resolve(
        given.token_file and find_token(given.token_file, ""), bool(given.tls_cert) or None
    )


class LocalShard:
    """The copies keep their ports and folders, whichever of them is the primary."""

    def __init__(self, options: ShardOptions) -> None:
        self._options = [options]
        self.processes = [ShardProcess(options, _ANY_PORT)]
        self.addresses: list[str] = []
        self._primary = 0

    def wait_until_serving(self) -> None:
        self.addresses.append(self.processes[-1].wait_until_serving())

    def add_standby(self) -> None:
        shard, flags, folder = self._options[0]
        folder = folder and folder.with_name(f"{folder.name}-standby")
        self._options.append(ShardOptions(shard, [*flags, *[f"--data-dir={folder}"] * bool(folder)], folder))
        self.processes.append(self._start(1, _ANY_PORT))

    def _start(self, copy: int, address: str) -> ShardProcess:
        options = self._options[copy]
        if len(self._options) > 1:
            options = options._replace(flags=[*options.flags, f"--standby-of={self.addresses[1 - copy]}"])
        return ShardProcess(options, address)

    def _standing(self, copy: int, timeout: float = _LOOK_SECONDS) -> pb.Standing | None:
        with contextlib.suppress(ShardUnavailable):
            if self.processes[copy].process.poll() is None:
                return standing_of(self.addresses[copy], _credentials(self._options[0].flags), timeout)
        return None

    @property
    def primary(self) -> int:
        """With an arbiter, the other copy may have taken over by itself."""
        other = self._standing(1 - self._primary) if len(self.processes) > 1 else None
        if other and other.serves:
            self._primary = 1 - self._primary
        return self._primary

    def _copy_to_replace(self) -> int:
        ended = [copy for copy, each in enumerate(self.processes) if each.process.poll() is not None]
        return ended[0] if len(ended) == 1 else self.primary

    def restart(self) -> None:
        copy = self._copy_to_replace()
        stop_shards([self.processes[copy]])
        self._start_again(copy)

    def _start_again(self, copy: int) -> None:
        self.processes[copy] = self._start(copy, self.addresses[copy])
        self.processes[copy].wait_until_serving()

    def promote(self) -> None:
        old = self._copy_to_replace()
        heir = self._standing(1 - old, _PROMOTE_SECONDS)
        if not heir or heir.role == pb.Standing.JOINING:
            raise PServerError(
                f"shard {self._options[0].shard} has no standby in step, so it is left as it is"
            )
        self.processes[old].reap()
        promote(self.addresses[1 - old], _credentials(self._options[0].flags), _PROMOTE_SECONDS)
        self._primary = 1 - old
        if folder := self._options[old].folder:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
        self._start_again(old)
        self.wait_until_in_step()

    def wait_until_in_step(self) -> None:
        started = well_at = time.monotonic()
        while True:
            standings = [self._standing(copy) for copy in (0, 1)]
            if all(each and each.in_step for each in standings):
                return
            now, problems = (
                time.monotonic(),
                [each.problem if each else "it does not answer" for each in standings],
            )
            well_at = well_at if any(problems) else now
            if now > min(started + START_SECONDS, well_at + _PROBLEM_SECONDS):
                causes = "".join(
                    f"; {each}: {why}" for each, why in zip(self.addresses, problems, strict=True) if why
                )
                raise ShardUnavailable(f"shard {self._options[0].shard} has no standby in step{causes}")
            time.sleep(0.05)
