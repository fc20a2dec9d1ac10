"""The shards' checkpoint roots, as a client sees them: which places lie below them all, and whether they truly do."""

import logging
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.formats.root_paths import is_in_rows_folder

from ..protocol.shards import Answer, Message, Op, Shards
from .places import Remote

logger = logging.getLogger("pserver")

_warned: weakref.WeakSet[Shards] = weakref.WeakSet()
"""A client that saves every few minutes is told only once."""


class Roots:
    """Every shard's root. It is empty for a shard that has none or is too old, and for a read-only token."""

    def __init__(self, shards: Shards, infos: Sequence[pb.ShardInfo]) -> None:
        self.shards = shards
        self._roots = [info.checkpoint_root for info in infos]
        self._folders: dict[str, list[str]] = {}

    def paths(self, folder: Path | Remote, file: str) -> list[str]:
        """Each shard's path for a file of the checkpoint in `folder`. It is empty unless all have one."""
        if not all(self._roots):
            return []
        if str(folder) not in self._folders:
            found = {root: _below(root, folder) for root in set(self._roots)}
            starts = [start for root in self._roots if (start := found[root]) is not None]
            self._folders[str(folder)] = starts if len(starts) == len(self._roots) else []
        paths = [start + file for start in self._folders[str(folder)]]
        return paths if all(map(is_in_rows_folder, set(paths))) else []

    def find(self, paths: Sequence[str], checksum: str) -> Op[str]:
        """Have every shard look for a file, since one path may be another disk on another host. Gives any problem."""
        finds = [pb.FindFile(file=pb.ListedFile(path=path, checksum=checksum)) for path in paths]
        answers = yield from self.shards.ask(
            {s: Message(pb.Request(find_file=f)) for s, f in enumerate(finds)}
        )
        problems = (self.reports(shard, answers[shard], 1)[0].problem for shard in sorted(answers))
        return next(filter(None, problems), "")

    def reports(self, shard: int, answer: Answer, files: int) -> Sequence[pb.FileReport]:
        """A shard's report on each file. A problem starts with the shard's name."""
        reports = answer.reply.reports
        if len(reports) != files:
            raise PServerError(
                f"{self.shards.name(shard)} has been replaced by one that is too old; try again"
            )
        for report in reports:
            if report.problem:
                report.problem = f"{self.shards.name(shard)}: {report.problem}"
        return reports

    def warn(self, problem: str) -> None:
        if self.shards not in _warned:
            _warned.add(self.shards)
            logger.warning(
                "rows pass through this client, since a shard does not see below its --checkpoint-root "
                "what the client sees there (%s)",
                problem,
            )


def _below(root: str, folder: Path | Remote) -> str | None:
    """The way from a root to a folder, with a slash after each name. A shard's root is compared, and never opened."""
    if isinstance(folder, Remote):
        start, path = root, folder.url
    elif os.path.isabs(root):
        # A shard follows no link below its root, so it is given the path that the links lead to.
        start, path = os.path.realpath(root), os.path.realpath(folder)
    else:
        return None
    start, path = start.removesuffix("/") + "/", path.removesuffix("/") + "/"
    return path.removeprefix(start) if path.startswith(start) else None
