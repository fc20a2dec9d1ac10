"""Shard processes on this machine."""

import os
from collections.abc import Sequence
from typing import Self

from pserver.launch.local_shard import LocalShard
from pserver.launch.shard_process import shard_options, stop_shards


class LocalCluster:
    """Real shard processes on free loopback ports. They end with `close`, or when this process does.

    With `data_dir`, shard I keeps its state in `data_dir/shard-I`. `serve_args` are further flags
    of `pserver serve`. The constructor returns once every shard is serving.

    With `standbys`, each shard has a second process, whose folder is `data_dir/shard-I-standby`, and the
    constructor waits until that is in step.
    """

    def __init__(
        self,
        shards: int,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        serve_args: Sequence[str] = (),
        standbys: bool = False,
    ) -> None:
        options = shard_options("LocalCluster", shards, data_dir, device, serve_args)
        self._owner = os.getpid()
        self._closed = False
        self._has_standbys = standbys
        self._shards: list[LocalShard] = []
        try:
            for each in options:
                self._shards.append(LocalShard(each))
            steps = [LocalShard.add_standby, LocalShard.wait_until_serving, LocalShard.wait_until_in_step]
            for step in [LocalShard.wait_until_serving, *(steps if standbys else [])]:
                for shard in self._shards:
                    step(shard)
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[str]:
        """`HOST:PORT` of each shard, in order, or both its copies with `|` between: the first argument of `connect`."""
        return ["|".join(shard.addresses) for shard in self._shards]

    @property
    def pids(self) -> list[int]:
        """The process id of each shard, or of its present primary; a restart changes it."""
        return [shard.processes[shard.primary].process.pid for shard in self._shards]

    @property
    def standby_pids(self) -> list[int]:
        """The process id of each shard's present standby. Without `standbys` the list is empty."""
        return [
            shard.processes[1 - shard.primary].process.pid for shard in self._shards if self._has_standbys
        ]

    def restart(self, i: int) -> None:
        """Stop shard `i` if it is alive, start it on the same port, and wait until it is serving.

        Of two copies, this restarts the one that has ended, or else the primary.
        """
        self._shard(i, "restart").restart()

    def promote(self, i: int) -> None:
        """End shard `i`'s primary, promote its standby, and wait until a new, empty one on the old port is in step.

        If one of the two copies has ended already, that is the one that is replaced.
        """
        if not self._has_standbys:
            raise ValueError("LocalCluster: there is no standby to promote; pass standbys=True")
        self._shard(i, "promote").promote()

    def _shard(self, i: int, action: str) -> LocalShard:
        if self._closed or os.getpid() != self._owner:
            raise ValueError(
                f"LocalCluster: only the process that made it can {action} a shard, before close"
            )
        if not 0 <= i < len(self._shards):
            raise ValueError(f"LocalCluster: shard {i} is outside [0, {len(self._shards)})")
        return self._shards[i]

    def close(self) -> None:
        """Stop the shards and wait for them. In a forked child this does nothing."""
        if os.getpid() == self._owner:
            self._closed = True
            stop_shards([process for shard in self._shards for process in shard.processes])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ended_shards(cluster: LocalCluster) -> dict[int, int]:
    """Return the exit status of each shard that has ended."""
    statuses = [shard.processes[shard.primary].process.poll() for shard in cluster._shards]
    return {i: status for i, status in enumerate(statuses) if status is not None}
