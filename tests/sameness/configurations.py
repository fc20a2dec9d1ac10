"""The ways to set up a cluster and its clients. No program may be able to tell them apart."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Configuration:
    """One way to set up a cluster and its clients."""

    name: str
    shards: int
    durable: bool = False
    """Whether the shards have a data directory."""
    serve_args: list[str] = field(default_factory=list)
    """Further flags of `pserver serve`."""
    connect_args: dict = field(default_factory=dict)
    """Further arguments of `pserver.connect`."""
    evidence: Callable = lambda runner: True
    """Whether the feature has really been at work. It must come true before each kill, and at the end."""
    quick: bool = False
    """Whether `make test` runs it too, at the cost of a start of each shard and a restart of one."""


def every_shard_has_a_snapshot(runner):
    folders = [runner.data_dir / f"shard-{shard}" for shard in range(runner.configuration.shards)]
    # An unfinished snapshot's name ends in ".tmp".
    return all(any(folder.glob("snapshot-*[0-9]")) for folder in folders)


NO_SHARED_MEMORY = {"connect_args": {"shared_memory": False}}
LOG = {"durable": True}
FSYNC = {"durable": True, "serve_args": ["--fsync"]}
SNAPSHOTS = {"durable": True, "serve_args": ["--log-limit=8K"], "evidence": every_shard_has_a_snapshot}

CONFIGURATIONS = [
    Configuration("1-memory", shards=1, quick=True),
    Configuration("1-fsync", shards=1, **FSYNC),
    Configuration("2-memory-grpc", shards=2, **NO_SHARED_MEMORY),
    Configuration("2-log", shards=2, **LOG),
    Configuration("3-snapshots-grpc", shards=3, **SNAPSHOTS, **NO_SHARED_MEMORY, quick=True),
]
