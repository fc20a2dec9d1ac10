"""Shard processes on this machine."""

import os
from collections.abc import Sequence
from typing import Self

from pserver.launch.shard_process import ShardProcess, shard_options, stop_shards


class LocalCluster:
    """Real shard processes on free loopback ports. They end with `close`, or when this process does.

    With `data_dir`, shard I keeps its state in `data_dir/shard-I`. `serve_args` are further flags
    of `pserver serve`. The constructor returns once every shard is serving.
    """

    def __init__(
        self,
        shards: int,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        serve_args: Sequence[str] = (),
    ) -> None:
        self._options = shard_options("LocalCluster", shards, data_dir, device, serve_args)
        self._owner = os.getpid()
        self._closed = False
        self._shards: list[ShardProcess] = []
        try:
            for options in self._options:
                self._shards.append(ShardProcess(options, "127.0.0.1:0"))
            self._addresses = [shard.wait_until_serving() for shard in self._shards]
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[str]:
        """`HOST:PORT` of each shard, in order: the first argument of `connect`."""
        return list(self._addresses)

    @property
    def pids(self) -> list[int]:
        """The process id of each shard; a restart changes it."""
        return [shard.process.pid for shard in self._shards]

    def restart(self, i: int) -> None:
        """Stop shard `i` if it is alive, start it on the same port, and wait until it is serving."""
        if self._closed or os.getpid() != self._owner:
            raise ValueError("LocalCluster: only the process that made it can restart a shard, before close")
        if not 0 <= i < len(self._shards):
            raise ValueError(f"LocalCluster: shard {i} is outside [0, {len(self._shards)})")
        stop_shards([self._shards[i]])
        self._shards[i] = ShardProcess(self._options[i], self._addresses[i])
        self._shards[i].wait_until_serving()

    def close(self) -> None:
        """Stop the shards and wait for them. In a forked child this does nothing."""
        if os.getpid() == self._owner:
            self._closed = True
            stop_shards(self._shards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ended_shards(cluster: LocalCluster) -> dict[int, int]:
    """Return the exit status of each shard that has ended."""
    statuses = [shard.process.poll() for shard in cluster._shards]
    return {i: status for i, status in enumerate(statuses) if status is not None}
